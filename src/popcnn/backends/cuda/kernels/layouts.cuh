// Tensors in registers and in memory, and the loads and stores between the two.

// ---- What a thread holds: V channels of one pixel, where V is 8, 16 or 32. Of every 32 channels, lane t
// of a quad has 8t to 8t + 7, so that a quad's loads and stores are contiguous.

enum class Operand { BINARY, UINT8, FLOAT32 };

// Every kernel's one argument.
struct Call {
  char* pointers[POINTERS];  // the constants, the barrier, the buffers, then the caller's arrays
  int batch;
};

struct Site {
  u32 image, y, x, channel;
  bool live;  // false in the rows that fill up the last tile: they compute, but never store
  bool repeated = false;  // a pool's tap outside the map, moved onto one inside
  u32 pair = 0;  // its number, where pixels are visited in `Pairs`

  INLINE u32 channel_of(int j) const { return channel + j / 8 * 32 + j % 8; }
};

template <class T, int V>
struct Fragment {
  T at[V];
  INLINE T operator[](int j) const { return at[j]; }
};

// Bit j is set where channel j is +1.
template <int V>
struct Bits {
  u32 word;
};

// Levels of a few bits: bit j of word p is bit p of channel j's level.
template <int V, int PLANES>
struct BitPlanes {
  u32 words[PLANES];
};

// Raw sums as the tensor cores leave them: channel j's is `GAIN * part[j] + base`.
template <int V, int GAIN = 1>
struct Raw {
  u32 part[V];
  u32 base = 0;
};

// Only a form in memory: values are floats while a thread works on them.
struct Fp16 {
  unsigned short bits;
  INLINE Fp16(float value) : bits(pack_fp16(value, 0)) {}
  INLINE operator float() const { return fp16_to_float(bits); }
};

template <class A, class B> constexpr bool IS_SAME = false;
template <class A> constexpr bool IS_SAME<A, A> = true;
template <class T> constexpr bool IS_FLOAT = IS_SAME<T, float>;
template <class T> constexpr bool IS_FP16 = IS_SAME<T, Fp16>;

// These two stand in for a table whose values are all equal.
template <u32 BITS>
struct Constant {
  INLINE float operator[](int) const { return __uint_as_float(BITS); }
};

template <int VALUE>
struct Integer {
  INLINE int operator[](int) const { return VALUE; }
};

// Values as they lie in memory. They stay packed, in few registers, until each is used.
template <class T, int V>
struct Stored {
  static constexpr int PER_WORD = 4 / sizeof(T), WORDS = V / PER_WORD, WIDTH = 8 * sizeof(T);
  u32 words[WORDS];

  INLINE auto operator[](int j) const {
    if constexpr (IS_FLOAT<T>) return __uint_as_float(words[j]);
    else if constexpr (IS_FP16<T>) return fp16_to_float(words[j / 2] >> j % 2 * 16);
    else if constexpr (IS_SAME<T, unsigned char>) return int(__byte_perm(words[j / 4], 0, 0x4440 + j % 4));
    else return int(T(words[j / PER_WORD] >> j % PER_WORD * WIDTH));
  }

  // Fill channels in rising order.
  template <class Number>
  INLINE void set(int j, Number value) {
    if constexpr (IS_FLOAT<T>) words[j] = __float_as_uint(value);
    else if constexpr (IS_FP16<T>)
      words[j / 2] = j % 2 ? pack_fp16(__uint_as_float(words[j / 2]), value) : __float_as_uint(value);
    else if (j % PER_WORD == 0) words[j / PER_WORD] = value;
    else {
      const u32 insert = WIDTH == 16 ? 0x5410 : j % 4 == 1 ? 0x3240 : j % 4 == 2 ? 0x3410 : 0x4210;
      words[j / PER_WORD] = __byte_perm(words[j / PER_WORD], value, insert);
    }
  }
};

// Integers that were packed as they were computed, so that a store need not pack them.
template <class T, int V>
struct Packed : Fragment<int, V> {
  Stored<T, V> stored;
};

// Channels 8i to 8i + 7 of a thread's, as they lie in memory.
template <class T, class Number, int V>
INLINE Stored<T, 8> stored_octet(const Fragment<Number, V>& values, int i) {
  Stored<T, 8> stored;
  UNROLL for (int j = 0; j < 8; ++j) stored.set(j, values[8 * i + j]);
  return stored;
}

template <class T, int V>
INLINE Stored<T, 8> stored_octet(const Stored<T, V>& values, int i) {
  Stored<T, 8> stored;
  UNROLL for (int j = 0; j < stored.WORDS; ++j) stored.words[j] = values.words[i * stored.WORDS + j];
  return stored;
}

template <class T, int V>
INLINE Stored<T, 8> stored_octet(const Packed<T, V>& values, int i) { return stored_octet<T>(values.stored, i); }

// From bytes that hold each level in their lowest bits, or else ON_TOP.
template <int PLANES, bool ON_TOP = false, template <class, int> class Values, class Number, int V>
INLINE BitPlanes<V, PLANES> to_planes(const Values<Number, V>& levels) {
  BitPlanes<V, PLANES> planes = {};
  UNROLL for (int i = 0; i < V / 8; ++i) {
    const Stored<unsigned char, 8> octet = stored_octet<unsigned char>(levels, i);
    const u32 nibbles = select_bits(0x0F0F0F0F, octet.words[0] >> 4 * ON_TOP, octet.words[1] << 4 * !ON_TOP);
    UNROLL for (int p = 0; p < PLANES; ++p) {
      // The product has one bit of each nibble in its top byte.
      const int bit = ON_TOP ? 4 - PLANES + p : p;
      const u32 gathered = (nibbles & 0x11111111 << bit) * (0x01020408 >> bit);
      planes.words[p] = __byte_perm(planes.words[p], gathered, 0x3210 + (7 - i << 4 * i));
    }
  }
  return planes;
}

enum class Load { PLAIN, CONSTANT, WHOLE_LINE, PAST_L1 };

template <class T, Load HOW>
INLINE T read(const char* address) {
  T value;
  if constexpr (HOW == Load::CONSTANT) value = __ldg(reinterpret_cast<const T*>(address));
  else if constexpr (HOW == Load::PAST_L1) load_past_l1(value, address);
  else if constexpr (HOW == Load::WHOLE_LINE && sizeof(T) == 16) value = load_with_line(address);
  else value = *reinterpret_cast<const T*>(address);
  return value;
}

template <bool PAST_L1, class T>
INLINE void write(char* address, T value) {
  if constexpr (PAST_L1) store_past_l1(address, value);
  else *reinterpret_cast<T*>(address) = value;
}

// The widest loads and stores of COUNT words, at an address aligned to match.
template <int COUNT, Load HOW = Load::PLAIN>
INLINE void load_words(u32* to, const char* from) {
  if constexpr (COUNT == 1) {
    to[0] = read<u32, HOW>(from);
  } else if constexpr (COUNT == 2) {
    const uint2 pair = read<uint2, HOW>(from);
    to[0] = pair.x, to[1] = pair.y;
  } else {
    UNROLL for (int i = 0; i < COUNT; i += 4) {
      const uint4 four = read<uint4, HOW>(from + 4 * i);
      to[i] = four.x, to[i + 1] = four.y, to[i + 2] = four.z, to[i + 3] = four.w;
    }
  }
}

template <int COUNT, bool PAST_L1 = false>
INLINE void store_words(char* to, const u32* from) {
  if constexpr (COUNT == 2) {
    write<PAST_L1>(to, uint2{from[0], from[1]});
  } else {
    UNROLL for (int i = 0; i < COUNT; i += 4)
      write<PAST_L1>(to + 4 * i, uint4{from[i], from[i + 1], from[i + 2], from[i + 3]});
  }
}

// ---- Loads and stores for each layout. layouts.py has their diagrams.
// Offsets are 32-bit: the host slices a batch so that no array passes 2 GiB.

// A negative slot is the complement of an offset in shared memory.
template <int SLOT>
INLINE char* on_chip(u32 byte) { return reinterpret_cast<char*>(shared_memory()) + (~SLOT + byte); }

template <int SLOT, int C, u32 WORDS, u32 ROWS, u32 PITCH, u32 TOP, u32 LEFT, u32 GROUP, int PLANES_>
struct Haloed {
  static constexpr u32 CHANNELS = C, PIXEL_WORDS = WORDS, ROW_WORDS = PITCH * WORDS;
  static constexpr u32 PLANES = PLANES_, PLANE_BYTES = ROWS * ROW_WORDS * 4;
  static constexpr bool ON_CHIP = SLOT < 0;

  // `y` and `x` may lie in the halo. On the chip, each image takes the place of the one before.
  static INLINE char* address(const Call& call, u32 image, u32 y, u32 x, u32 byte = 0) {
    if constexpr (ON_CHIP) return on_chip<SLOT>(((y + TOP) * PITCH + x + LEFT) * WORDS * 4 + byte);
    else return call.pointers[SLOT] + (((image * PLANES * ROWS + y + TOP) * PITCH + x + LEFT) * WORDS * 4 + byte);
  }

  static INLINE bool holds(u32 y, u32 x) { return true; }

  // Words come in groups, whose bytes are interleaved so that each lane's are neighbours.
  static INLINE char* byte_of(const Call& call, Site at, u32 channel) {
    const u32 word = channel / 32, lane = channel / 8 % 4;
    return address(call, at.image, at.y, at.x, word / GROUP * GROUP * 4 + lane * GROUP + word % GROUP);
  }

  static INLINE void load(const Call& call, Site at, Bits<8>& bits) {
    bits.word = *reinterpret_cast<unsigned char*>(byte_of(call, at, at.channel));
  }

  template <int V>
  static INLINE void load(const Call& call, Site at, BitPlanes<V, PLANES_>& levels) {
    constexpr int BYTES = V / 8 < GROUP ? V / 8 : GROUP;
    levels = {};
    UNROLL for (int j = 0; j < V; j += 8 * BYTES) {
      if (C % (4 * V) != 0 && at.channel_of(j) >= C) return;
      UNROLL for (int p = 0; p < PLANES; ++p) {
        const char* from = byte_of(call, at, at.channel_of(j)) + p * PLANE_BYTES;
        if constexpr (BYTES == 1) levels.words[p] |= read<unsigned char, Load::PLAIN>(from) << j;
        else if constexpr (BYTES == 2) levels.words[p] |= read<unsigned short, Load::PLAIN>(from) << j;
        else levels.words[p] = read<u32, Load::PLAIN>(from);
      }
    }
  }

  template <int V>
  static INLINE void store(const Call& call, Site at, const Fragment<int, V>& levels) {
    store(call, at, to_planes<PLANES>(levels));
  }

  template <int V>
  static INLINE void store(const Call& call, Site at, BitPlanes<V, PLANES_> levels) {
    UNROLL for (int p = 0; p < PLANES; ++p) store(call, at, Bits<V>{levels.words[p]}, p);
  }

  template <int V>
  static INLINE void store(const Call& call, Site at, Bits<V> bits, u32 plane = 0) {
    constexpr int BYTES = V / 8 < GROUP ? V / 8 : GROUP;
    constexpr bool RAGGED = C % (4 * V) != 0;
    // Convolutions count every set bit of a pixel, so those past the last channel must be clear.
    if constexpr (RAGGED)
      UNROLL for (int j = 0; j < V; j += 8)
        bits.word &= ~((0xFFu << max(0, min(8, C - int(at.channel_of(j)))) & 0xFF) << j);
    UNROLL for (int j = 0; j < V; j += 8 * BYTES) {
      if (!at.live || (RAGGED && at.channel_of(j) >= C)) return;
      char* to = byte_of(call, at, at.channel_of(j)) + plane * PLANE_BYTES;
      if constexpr (BYTES == 1) *to = bits.word >> j;
      else if constexpr (BYTES == 2) *reinterpret_cast<unsigned short*>(to) = bits.word >> j;
      else *reinterpret_cast<u32*>(to) = bits.word;
    }
  }
};

template <int SLOT, u32 ROWS, u32 PITCH>
struct ImageWords {
  static constexpr u32 PIXEL_WORDS = 1, ROW_WORDS = PITCH, PLANES = 1, PLANE_BYTES = 0;
  static constexpr bool ON_CHIP = false;

  // `y` and `x` may be negative.
  static INLINE const char* address(const Call& call, u32 image, u32 y, u32 x, u32 byte) {
    return call.pointers[SLOT] + int(((image * ROWS + y) * PITCH + x) * 4 + byte);
  }

  static INLINE bool holds(u32 y, u32 x) { return y < ROWS && x < PITCH; }
};

template <int SLOT, class T, int C, u32 H, u32 W>
struct Planes {
  using Type = T;
  static constexpr u32 CHANNELS = C, HEIGHT = H, WIDTH = W, OCTETS = (C + 7) / 8;
  static constexpr u32 PIECES = sizeof(T) == 4 ? 2 : 1, PIECE_WORDS = 2 * sizeof(T) / PIECES;
  // These are the shortcuts of binary layers. The maps of other layers measure slower that way.
  static constexpr bool PAST_L1 = IS_SAME<T, signed char> || IS_SAME<T, short>;

  // `y` and `x` may be negative, for a load that is then not made.
  static INLINE char* address(const Call& call, Site at, u32 octet, u32 piece) {
    const u32 lanes = OCTETS < 4 ? OCTETS : OCTETS % 4 == 0 || octet / 4 < OCTETS / 4 ? 4 : OCTETS % 4;
    const u32 plane = (at.image * OCTETS + octet / 4 * 4) * PIECES * H * W;
    const u32 first = (plane + (at.y * W + at.x) * lanes + octet % 4) * PIECE_WORDS * 4;
    return call.pointers[SLOT] + first + piece * (H * W * lanes * PIECE_WORDS * 4);
  }

  static INLINE T& element(const Call& call, Site at, u32 channel) {
    constexpr u32 PER_PIECE = 8 / PIECES;
    return reinterpret_cast<T*>(address(call, at, channel / 8, channel % 8 / PER_PIECE))[channel % PER_PIECE];
  }

  template <class Number>
  static INLINE void put(const Call& call, Site at, Number value) { element(call, at, at.channel) = value; }

  template <int V>
  static INLINE void load(const Call& call, Site at, Stored<T, V>& values) {
    // Pixels share a gate's loads.
    constexpr Load HOW = H * W == 1 ? Load::PLAIN : PAST_L1 ? Load::PAST_L1 : Load::WHOLE_LINE;
    values = {};
    UNROLL for (int i = 0; i < V / 8 * PIECES; ++i) {
      const u32 octet = at.channel / 8 + i / PIECES * 4;
      if (octet < OCTETS)
        load_words<PIECE_WORDS, HOW>(values.words + i * PIECE_WORDS, address(call, at, octet, i % PIECES));
    }
  }

  // For a caller that has checked the channel.
  static INLINE void load_octet(const Call& call, Site at, Stored<T, 8>& values) {
    UNROLL for (int i = 0; i < PIECES; ++i)
      load_words<PIECE_WORDS>(values.words + i * PIECE_WORDS, address(call, at, at.channel / 8, i));
  }

  template <int V>
  static INLINE void prefetch(const Call& call, Site at) {
    UNROLL for (int i = 0; i < V / 8 * PIECES; ++i) {
      const u32 octet = at.channel / 8 + i / PIECES * 4;
      if (octet < OCTETS) prefetch_to_l2(address(call, at, octet, i % PIECES));
    }
  }

  template <template <class, int> class Values, class Number, int V>
  static INLINE void store(const Call& call, Site at, const Values<Number, V>& values) {
    UNROLL for (int plane = 0; plane < V / 8; ++plane) {
      const u32 octet = at.channel / 8 + 4 * plane;
      const Stored<T, 8> stored = stored_octet<T>(values, plane);
      if (at.live && (C % (4 * V) == 0 || octet < OCTETS))
        UNROLL for (int i = 0; i < PIECES; ++i)
          store_words<PIECE_WORDS, PAST_L1>(address(call, at, octet, i), stored.words + i * PIECE_WORDS);
    }
  }
};

template <int SLOT, class T, u32 LENGTH>
struct Ring {
  static constexpr u32 PIECES = sizeof(T) == 4 ? 2 : 1, PIECE_WORDS = 2 * sizeof(T) / PIECES;

  // Of a thread's piece number `i`.
  static INLINE char* address(Site at, u32 i) {
    const u32 line = (at.channel / 32 * PIECES + i) * 2 + at.y % 2;
    return on_chip<SLOT>(((line * LENGTH + at.pair % LENGTH) * 4 + at.channel / 8 % 4) * PIECE_WORDS * 4);
  }

  template <int V>
  static INLINE void load(const Call&, Site at, Stored<T, V>& values) {
    UNROLL for (int i = 0; i < V / 8 * PIECES; ++i) load_words<PIECE_WORDS>(values.words + i * PIECE_WORDS, address(at, i));
  }

  template <template <class, int> class Values, class Number, int V>
  static INLINE void store(const Call&, Site at, const Values<Number, V>& values) {
    UNROLL for (int i = 0; i < V / 8 * PIECES; ++i) {
      const Stored<T, 8> stored = stored_octet<T>(values, i / PIECES);
      if (at.live) store_words<PIECE_WORDS>(address(at, i), stored.words + i % PIECES * PIECE_WORDS);
    }
  }
};

// A map that is never stored: its epilogue leaves each value in its `result`.
template <int C, u32 H, u32 W>
struct InRegisters {
  using Type = float;
  static constexpr u32 CHANNELS = C, HEIGHT = H, WIDTH = W;
};

template <int SLOT, class T, int C, u32 H, u32 W, bool CHANNELS_LAST>
struct CallerArray {
  using Type = T;
  static constexpr u32 CHANNELS = C, HEIGHT = H, WIDTH = W;
  static constexpr u32 CHANNEL_STEP = CHANNELS_LAST ? 1 : H * W, PIXEL_STEP = CHANNELS_LAST ? C : 1;

  static INLINE T& element(const Call& call, Site at, u32 channel) {
    const u32 index = at.image * C * H * W + (at.y * W + at.x) * PIXEL_STEP + channel * CHANNEL_STEP;
    return reinterpret_cast<T*>(call.pointers[SLOT])[index];
  }

  template <class Number>
  static INLINE void put(const Call& call, Site at, Number value) { element(call, at, at.channel) = value; }

  static INLINE void load_octet(const Call& call, Site at, Stored<T, 8>& values) { load(call, at, values); }

  template <int V>
  static INLINE void prefetch(const Call&, Site) {}  // each channel would take one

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
  static INLINE void store(const Call& call, Site at, const Fragment<Number, V>& values) {
    if (!at.live) return;
    if (has_vectors(call)) {
      Stored<T, V> stored;
      UNROLL for (int j = 0; j < V; ++j) stored.set(j, values[j]);
      UNROLL for (int j = 0; j < V; j += 8)
        if (at.channel_of(j) < C)
          store_words<2 * sizeof(T)>(reinterpret_cast<char*>(&element(call, at, at.channel_of(j))),
                                     stored.words + j * sizeof(T) / 4);
    } else {
      UNROLL for (int j = 0; j < V; ++j)
        if (at.channel_of(j) < C) element(call, at, at.channel_of(j)) = values[j];
    }
  }

  template <int V>
  static INLINE void store(const Call& call, Site at, Bits<V> bits) {
    Fragment<float, V> signs;
    UNROLL for (int j = 0; j < V; ++j) signs.at[j] = bits.word >> j & 1 ? 1.f : -1.f;
    store(call, at, signs);
  }
};

// The caller's pixels as a float convolution reads them. MEANS and SCALES are offsets of constants.
template <class Pixels, u32 MEANS, u32 SCALES>
struct Normalized {
  using Type = float;
  static constexpr u32 CHANNELS = Pixels::CHANNELS, HEIGHT = Pixels::HEIGHT, WIDTH = Pixels::WIDTH;

  static INLINE float element(const Call& call, Site at, u32 channel) {
    const auto table = [&](u32 offset) { return read<float, Load::CONSTANT>(call.pointers[0] + offset + 4 * channel); };
    return (float(Pixels::element(call, at, channel)) - table(MEANS)) * table(SCALES);
  }

  static INLINE void load_octet(const Call& call, Site at, Stored<float, 8>& values) {
    UNROLL for (int j = 0; j < 8; ++j) values.set(j, at.channel + j < CHANNELS ? element(call, at, at.channel + j) : 0);
  }
};

// Stores a value's channels from FIRST on as those of `Whole` from OFFSET on: see plan/parts.py.
template <class Whole, u32 FIRST, u32 COUNT, u32 OFFSET, u32 DOWN, u32 ACROSS>
struct PartOf {
  template <class Write>
  static INLINE void each_copy(Site at, u32 channel, Write write) {
    constexpr int UNROLLED = DOWN * ACROSS <= 4 ? 4 : 1;
#pragma unroll UNROLLED
    for (u32 i = 0; i < DOWN * ACROSS; ++i)
      write(Site{at.image, at.y * DOWN + i / ACROSS, at.x * ACROSS + i % ACROSS, channel - FIRST + OFFSET, true});
  }

  template <class Number>
  static INLINE void put(const Call& call, Site at, Number value) {
    if (at.channel - FIRST < COUNT) each_copy(at, at.channel, [&](Site to) { Whole::put(call, to, value); });
  }

  template <class Number, int V>
  static INLINE void store(const Call& call, Site at, const Fragment<Number, V>& values) {
    constexpr bool ALIGNED = FIRST % 8 == 0 && OFFSET % 8 == 0;
    constexpr bool WHOLE_OCTETS = ALIGNED && (COUNT % 8 == 0 || OFFSET + COUNT == Whole::CHANNELS);
    if (!at.live) return;
    UNROLL for (int j = 0; j < V; j += 8) {
      const u32 channel = at.channel_of(j);
      Fragment<Number, 8> octet;
      UNROLL for (int i = 0; i < 8; ++i) octet.at[i] = values[j + i];
      if (ALIGNED && channel - FIRST < (WHOLE_OCTETS ? COUNT : COUNT / 8 * 8))
        each_copy(at, channel, [&](Site to) { Whole::store(call, to, octet); });
      else if constexpr (!WHOLE_OCTETS)
        UNROLL for (int i = 0; i < 8; ++i) put(call, Site{at.image, at.y, at.x, channel + i, true}, octet[i]);
    }
  }
};

// Constants with a row of CHANNELS values for each border class, or one row for all pixels.
template <u32 OFFSET, u32 CHANNELS>
struct Table {
  template <class T, int V>
  static INLINE void load(const Call& call, Site at, u32 row, Stored<T, V>& values) {
    constexpr int WORDS = (V < 8 ? V : 8) * sizeof(T) / 4;
    const char* from = call.pointers[0] + OFFSET + (row * CHANNELS + at.channel) * u32(sizeof(T));
    UNROLL for (int i = 0; i < (V + 7) / 8; ++i)
      load_words<WORDS, Load::CONSTANT>(values.words + i * WORDS, from + i * 32 * sizeof(T));
  }
};
