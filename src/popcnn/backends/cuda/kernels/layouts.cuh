// Loads and stores for each layout. layouts.py has their diagrams.
// Offsets are 32-bit: the host slices a batch so that no array passes 2 GiB.

template <int SLOT, int C, u32 WORDS, u32 ROWS, u32 PITCH, u32 TOP, u32 LEFT>
struct Haloed {
  static constexpr u32 PIXEL_WORDS = WORDS, ROW_WORDS = PITCH * WORDS;

  // `y` and `x` may lie in the halo.
  static INLINE char* address(const Call& call, u32 image, u32 y, u32 x, u32 byte = 0) {
    return call.pointers[SLOT] + (((image * ROWS + y + TOP) * PITCH + x + LEFT) * WORDS * 4 + byte);
  }

  template <int V>
  static INLINE void load(const Call& call, Site at, Bits<V>& bits) {
    static_assert(V == 8, "only element-wise stages load bits");
    bits.word = *reinterpret_cast<unsigned char*>(address(call, at.image, at.y, at.x, at.channel / 8));
  }

  template <int V>
  static INLINE void store(const Call& call, Site at, Bits<V> bits) {
    if (!at.live || (C % 128 && at.channel >= C)) return;
    // Products count every set bit of a pixel, so those past the last channel must be clear.
    if (C % V && at.channel + V > C) bits.word &= (1u << C % V) - 1;
    char* to = address(call, at.image, at.y, at.x, at.channel / 8);
    if constexpr (V == 8) *to = bits.word;
    else if constexpr (V == 16) *reinterpret_cast<unsigned short*>(to) = bits.word;
    else *reinterpret_cast<u32*>(to) = bits.word;
  }
};

template <int SLOT, class T, int C, u32 H, u32 W>
struct Planes {
  static constexpr u32 PLANES = (C + 7) / 8, PIXEL_BYTES = 8 * sizeof(T);

  static INLINE char* address(const Call& call, Site at, u32 channel) {
    return call.pointers[SLOT] + (((at.image * PLANES + channel / 8) * H + at.y) * W + at.x) * PIXEL_BYTES;
  }

  static INLINE T element(const Call& call, Site at, u32 channel) {
    return reinterpret_cast<const T*>(address(call, at, channel))[channel % 8];
  }

  template <int V>
  static INLINE void load(const Call& call, Site at, Stored<T, V>& values) {
    const char* from = address(call, at, at.channel);
    values = {};
    UNROLL for (int plane = 0; plane < V / 8; ++plane)
      if (at.channel + 8 * plane < C)
        load_words<PIXEL_BYTES / 4>(values.words + plane * PIXEL_BYTES / 4, from + plane * H * W * PIXEL_BYTES);
  }

  template <int V>
  static INLINE void prefetch(const Call& call, Site at) {
    UNROLL for (int plane = 0; plane < V / 8; ++plane)
      if (at.channel + 8 * plane < C) prefetch_to_l2(address(call, at, at.channel) + plane * H * W * PIXEL_BYTES);
  }

  template <class Number, int V>
  static INLINE void store(const Call& call, Site at, const Numbers<Number, V>& values) {
    char* to = address(call, at, at.channel);
    UNROLL for (int plane = 0; plane < V / 8; ++plane) {
      Stored<T, 8> stored;
      UNROLL for (int j = 0; j < 8; ++j) stored.set(j, values[8 * plane + j]);
      if (at.live && (C % 128 == 0 || at.channel + 8 * plane < C))
        store_words<PIXEL_BYTES / 4>(to + plane * H * W * PIXEL_BYTES, stored.words);
    }
  }
};

template <int SLOT, class T, int C, u32 H, u32 W, bool CHANNELS_LAST>
struct CallerArray {
  static constexpr u32 CHANNEL_STEP = CHANNELS_LAST ? 1 : H * W, PIXEL_STEP = CHANNELS_LAST ? C : 1;

  static INLINE T& element(const Call& call, Site at, u32 channel) {
    const u32 index = at.image * C * H * W + (at.y * W + at.x) * PIXEL_STEP + channel * CHANNEL_STEP;
    return reinterpret_cast<T*>(call.pointers[SLOT])[index];
  }

  static INLINE bool is_aligned(const Call& call) { return reinterpret_cast<size_t>(call.pointers[SLOT]) % 16 == 0; }

  static INLINE bool has_vectors(const Call& call) { return CHANNEL_STEP == 1 && C % 8 == 0 && is_aligned(call); }

  template <int V>
  static INLINE void load(const Call& call, Site at, Stored<T, V>& values) {
    if (V == 8 && has_vectors(call) && at.channel < C)
      return load_words<2 * sizeof(T)>(values.words, reinterpret_cast<char*>(&element(call, at, at.channel)));
    UNROLL for (int j = 0; j < V; ++j)
      values.set(j, at.channel + j < C ? element(call, at, at.channel + j) : T(0));
  }

  template <class Number, int V>
  static INLINE void store(const Call& call, Site at, const Numbers<Number, V>& values) {
    if (!at.live) return;
    T* to = &element(call, at, at.channel);
    if (has_vectors(call)) {
      Stored<T, V> stored;
      UNROLL for (int j = 0; j < V; ++j) stored.set(j, values[j]);
      UNROLL for (int j = 0; j < V; j += 8)
        if (at.channel + j < C) store_words<8>(reinterpret_cast<char*>(to + j), stored.words + j);
    } else {
      UNROLL for (int j = 0; j < V; ++j)
        if (at.channel + j < C) to[j * CHANNEL_STEP] = values[j];
    }
  }

  template <int V>
  static INLINE void store(const Call& call, Site at, Bits<V> bits) {
    Numbers<float, V> signs;
    UNROLL for (int j = 0; j < V; ++j) signs.at[j] = bits.word >> j & 1 ? 1.f : -1.f;
    store(call, at, signs);
  }
};

// Constants with a row of CHANNELS values for each border class, or one row for all pixels.
template <u32 OFFSET, u32 CHANNELS>
struct Table {
  template <class T, int V>
  static INLINE void load(const Call& call, Site at, u32 row, Stored<T, V>& values) {
    const u32 offset = (row * CHANNELS + at.channel) * sizeof(T);
    load_words<Stored<T, V>::WORDS, true>(values.words, call.pointers[0] + OFFSET + offset);
  }
};
