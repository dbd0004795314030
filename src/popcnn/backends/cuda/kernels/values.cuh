// What a thread holds: V channels of one pixel, where V is 8, 16 or 32. Of every 32 channels, lane t
// of a quad has 8t to 8t + 7, so that a quad's loads and stores of numbers are contiguous.

#define UNROLL _Pragma("unroll")

enum class Operand { BITS, PIXELS, FLOAT };
enum class Path { WGMMA, MMA, XOR, INT8, POPC };

// Every kernel's one argument.
struct Call {
  char* pointers[POINTERS];  // the constants, the barrier, the buffers, then the caller's arrays
  int batch;
};

struct Site {
  u32 image, y, x, channel;
  bool live;  // false in the rows that fill up the last tile: they compute, but never store
  bool repeated = false;  // a pool's tap outside the map, moved onto one inside

  INLINE u32 channel_of(int j) const { return channel + j / 8 * 32 + j % 8; }
};

template <class T, int V>
struct Numbers {
  T at[V];
  INLINE T operator[](int j) const { return at[j]; }
};

// Bit j is set where channel j is +1.
template <int V>
struct Bits {
  u32 word;
};

// Raw sums as the tensor cores leave them: channel j's is `GAIN * part[j] + base`.
template <int V, int GAIN = 1>
struct Raw {
  u32 part[V];
  u32 base = 0;
};

// Only a form in memory: values are floats while a thread works on them.
struct Half {
  unsigned short bits;
  INLINE Half(float value) : bits(pack_halves(value, 0)) {}
  INLINE operator float() const { return half_to_float(bits); }
};

template <class A, class B> constexpr bool IS_SAME = false;
template <class A> constexpr bool IS_SAME<A, A> = true;
template <class T> constexpr bool IS_FLOAT = IS_SAME<T, float>;
template <class T> constexpr bool IS_HALF = IS_SAME<T, Half>;

// These two stand in for a table whose values are all equal.
template <u32 BITS>
struct Constant {
  INLINE float operator[](int) const { return __uint_as_float(BITS); }
};

template <int VALUE>
struct Integer {
  INLINE int operator[](int) const { return VALUE; }
};

// Numbers as they lie in memory. They stay packed, in few registers, until each is used.
template <class T, int V>
struct Stored {
  static constexpr int PER_WORD = 4 / sizeof(T), WORDS = V / PER_WORD, WIDTH = 8 * sizeof(T);
  u32 words[WORDS];

  INLINE auto operator[](int j) const {
    if constexpr (IS_FLOAT<T>) return __uint_as_float(words[j]);
    else if constexpr (IS_HALF<T>) return half_to_float(words[j / 2] >> j % 2 * 16);
    else return int(T(words[j / PER_WORD] >> j % PER_WORD * WIDTH));
  }

  // Fill channels in rising order.
  template <class Number>
  INLINE void set(int j, Number value) {
    if constexpr (IS_FLOAT<T>) words[j] = __float_as_uint(value);
    else if constexpr (IS_HALF<T>)
      words[j / 2] = j % 2 ? pack_halves(__uint_as_float(words[j / 2]), value) : __float_as_uint(value);
    else if (j % PER_WORD == 0) words[j / PER_WORD] = value;
    else {
      const u32 insert = WIDTH == 16 ? 0x5410 : j % 4 == 1 ? 0x3240 : j % 4 == 2 ? 0x3410 : 0x4210;
      words[j / PER_WORD] = __byte_perm(words[j / PER_WORD], value, insert);
    }
  }
};

enum class Load { PLAIN, CONSTANT, WHOLE_LINE };

template <class T, Load HOW>
INLINE T read(const char* address) {
  if constexpr (HOW == Load::CONSTANT) return __ldg(reinterpret_cast<const T*>(address));
  else if constexpr (HOW == Load::WHOLE_LINE && sizeof(T) == 16) return load_with_line(address);
  else return *reinterpret_cast<const T*>(address);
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

template <int COUNT>
INLINE void store_words(char* to, const u32* from) {
  if constexpr (COUNT == 2) {
    *reinterpret_cast<uint2*>(to) = {from[0], from[1]};
  } else {
    UNROLL for (int i = 0; i < COUNT; i += 4)
      *reinterpret_cast<uint4*>(to + 4 * i) = {from[i], from[i + 1], from[i + 2], from[i + 3]};
  }
}
