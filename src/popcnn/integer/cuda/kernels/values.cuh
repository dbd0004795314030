// Integer arithmetic that wraps, and one thread's neighbouring channels.

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u64 = unsigned long long;

constexpr u32 ALL_LANES = ~0u;

template <int SLOTS>
struct Call {
  char* slots[SLOTS];
};

// Signed overflow is undefined, so what may wrap is computed unsigned.
INLINE u32 bits(i32 x) { return x; }
INLINE u64 bits(i64 x) { return x; }
template <class T> INLINE T add(T a, T b) { return bits(a) + bits(b); }
INLINE i64 subtract(i64 a, i64 b) { return bits(a) - bits(b); }
template <class T> INLINE T multiply(T a, T b) { return bits(a) * bits(b); }
template <class T> INLINE T divide(T a, T b) { return bits(a) / bits(b); }
template <class T> INLINE T absolute(T a) { return a < 0 ? -bits(a) : bits(a); }
INLINE i32 bit_length(i32 x) { return 32 - __clz(x); }
INLINE i32 bit_length(i64 x) { return 64 - __clzll(x); }

template <class T>
INLINE T& at(char* slot, i64 index) {
  return reinterpret_cast<T*>(slot)[index];
}

// Held as words, which keeps the compiler from loading and storing narrow values one by one.
template <class T, int WIDTH>
struct alignas(WIDTH * sizeof(T) < 16 ? WIDTH * sizeof(T) : 16) Vector {
  u32 words[WIDTH * sizeof(T) / 4];

  INLINE auto operator[](int j) const {
    if constexpr (sizeof(T) == 8) return i64(u64(words[2 * j + 1]) << 32 | words[2 * j]);
    else return i32(T(words[j * sizeof(T) / 4] >> j * sizeof(T) % 4 * 8));
  }

  template <class Wide>
  INLINE static Vector pack(const Wide (&values)[WIDTH]) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < WIDTH * int(sizeof(T)) / 4; ++i) {
      const Wide* v = values + i * 4 / sizeof(T);
      if constexpr (sizeof(T) == 8) vector.words[i] = i64(*v) >> i % 2 * 32;
      if constexpr (sizeof(T) == 4) vector.words[i] = *v;
      if constexpr (sizeof(T) == 2) vector.words[i] = __byte_perm(v[0], v[1], 0x5410);
      if constexpr (sizeof(T) == 1)
        vector.words[i] = __byte_perm(__byte_perm(v[0], v[1], 0x40), __byte_perm(v[2], v[3], 0x40), 0x5410);
    }
    return vector;
  }
};
