// Loads and stores for each layout. layouts.py has their diagrams.
// Offsets are 32-bit: the host slices a batch so that no array passes 2 GiB.

template <int SLOT, int C, u32 WORDS, u32 ROWS, u32 PITCH, u32 TOP, u32 LEFT>
struct Haloed {
  static constexpr u32 PIXEL_WORDS = WORDS, ROW_WORDS = PITCH * WORDS;

  // `y` and `x` may lie in the halo.
  static INLINE char* address(const Call& call, u32 image, u32 y, u32 x, u32 byte = 0) {
    return call.pointers[SLOT] + (((image * ROWS + y + TOP) * PITCH + x + LEFT) * WORDS * 4 + byte);
  }

  static INLINE bool holds(u32 y, u32 x) { return true; }

  // Words come in groups, whose bytes are interleaved so that each lane's are neighbours.
  static constexpr u32 GROUP = WORDS % 4 == 0 ? 4 : WORDS % 2 == 0 ? 2 : 1;

  static INLINE char* byte_of(const Call& call, Site at, u32 channel) {
    const u32 word = channel / 32, lane = channel / 8 % 4;
    return address(call, at.image, at.y, at.x, word / GROUP * GROUP * 4 + lane * GROUP + word % GROUP);
  }

  static INLINE void load(const Call& call, Site at, Bits<8>& bits) {
    bits.word = *reinterpret_cast<unsigned char*>(byte_of(call, at, at.channel));
  }

  template <int V>
  static INLINE void store(const Call& call, Site at, Bits<V> bits) {
    constexpr int BYTES = V / 8 < GROUP ? V / 8 : GROUP;
    constexpr bool RAGGED = C % (4 * V) != 0;
    // Products count every set bit of a pixel, so those past the last channel must be clear.
    if constexpr (RAGGED)
      UNROLL for (int j = 0; j < V; j += 8)
        bits.word &= ~((0xFFu << max(0, min(8, C - int(at.channel_of(j)))) & 0xFF) << j);
    UNROLL for (int j = 0; j < V; j += 8 * BYTES) {
      if (!at.live || (RAGGED && at.channel_of(j) >= C)) return;
      char* to = byte_of(call, at, at.channel_of(j));
      if constexpr (BYTES == 1) *to = bits.word >> j;
      else if constexpr (BYTES == 2) *reinterpret_cast<unsigned short*>(to) = bits.word >> j;
      else *reinterpret_cast<u32*>(to) = bits.word;
    }
  }
};

template <int SLOT, u32 ROWS, u32 PITCH>
struct PictureWords {
  static constexpr u32 PIXEL_WORDS = 1, ROW_WORDS = PITCH;

  // `y` and `x` may be negative.
  static INLINE const char* address(const Call& call, u32 image, u32 y, u32 x, u32 byte) {
    return call.pointers[SLOT] + int(((image * ROWS + y) * PITCH + x) * 4 + byte);
  }

  static INLINE bool holds(u32 y, u32 x) { return y < ROWS && x < PITCH; }
};

template <int SLOT, class T, int C, u32 DEPTH, u32 H, u32 W>
struct Planes {
  static constexpr u32 PLANES = (C + 31) / 32, PLANE_BYTES = H * W * DEPTH * sizeof(T), WORDS = 2 * sizeof(T);

  static INLINE char* address(const Call& call, Site at, u32 channel) {
    const u32 pixel = ((at.image * PLANES + channel / 32) * H + at.y) * W + at.x;
    return call.pointers[SLOT] + (pixel * DEPTH + channel % 32) * u32(sizeof(T));
  }

  static INLINE T element(const Call& call, Site at, u32 channel) {
    return *reinterpret_cast<const T*>(address(call, at, channel));
  }

  template <int V>
  static INLINE void load(const Call& call, Site at, Stored<T, V>& values) {
    const char* from = address(call, at, at.channel);
    values = {};
    UNROLL for (int plane = 0; plane < V / 8; ++plane)
      if (at.channel_of(8 * plane) < C)
        load_words<WORDS, Load::WHOLE_LINE>(values.words + plane * WORDS, from + plane * PLANE_BYTES);
  }

  template <int V>
  static INLINE void prefetch(const Call& call, Site at) {
    UNROLL for (int plane = 0; plane < V / 8; ++plane)
      if (at.channel_of(8 * plane) < C) prefetch_to_l2(address(call, at, at.channel) + plane * PLANE_BYTES);
  }

  template <class Number, int V>
  static INLINE void store(const Call& call, Site at, const Numbers<Number, V>& values) {
    char* to = address(call, at, at.channel);
    UNROLL for (int plane = 0; plane < V / 8; ++plane) {
      Stored<T, 8> stored;
      UNROLL for (int j = 0; j < 8; ++j) stored.set(j, values[8 * plane + j]);
      if (at.live && (C % (4 * V) == 0 || at.channel_of(8 * plane) < C))
        store_words<WORDS>(to + plane * PLANE_BYTES, stored.words);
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

  static INLINE bool has_vectors(const Call& call) {
    return CHANNEL_STEP == 1 && C % 8 == 0 && reinterpret_cast<size_t>(call.pointers[SLOT]) % 16 == 0;
  }

  template <int V>
  static INLINE void load(const Call& call, Site at, Stored<T, V>& values) {
    if (V == 8 && has_vectors(call) && at.channel < C)
      return load_words<2 * sizeof(T)>(values.words, reinterpret_cast<char*>(&element(call, at, at.channel)));
    UNROLL for (int j = 0; j < V; ++j)
      values.set(j, at.channel_of(j) < C ? element(call, at, at.channel_of(j)) : T(0));
  }

  template <class Number, int V>
  static INLINE void store(const Call& call, Site at, const Numbers<Number, V>& values) {
    if (!at.live) return;
    if (has_vectors(call)) {
      Stored<T, V> stored;
      UNROLL for (int j = 0; j < V; ++j) stored.set(j, values[j]);
      UNROLL for (int j = 0; j < V; j += 8)
        if (at.channel_of(j) < C)
          store_words<8>(reinterpret_cast<char*>(&element(call, at, at.channel_of(j))), stored.words + j);
    } else {
      UNROLL for (int j = 0; j < V; ++j)
        if (at.channel_of(j) < C) element(call, at, at.channel_of(j)) = values[j];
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
    constexpr int WORDS = 2 * sizeof(T);
    const char* from = call.pointers[0] + OFFSET + (row * CHANNELS + at.channel) * u32(sizeof(T));
    UNROLL for (int i = 0; i < V / 8; ++i)
      load_words<WORDS, Load::CONSTANT>(values.words + i * WORDS, from + i * 32 * sizeof(T));
  }
};
