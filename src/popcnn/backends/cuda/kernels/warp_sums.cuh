// One warp's tile of sums, 16 M rows by 8 N channels, on each path's instructions.

constexpr Path PATH = Path(PATH_NUMBER);
constexpr bool TURING = PATH == Path::XOR || ARCHITECTURE < 80;

INLINE void multiply_bytes(u32 (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  if constexpr (!TURING) mma_u8_s8(d, a, b);
  else UNROLL for (int i = 0; i < 4; ++i) mma_8x8_u8_s8(d[i % 2 * 2], d[i % 2 * 2 + 1], a[i], b[i / 2]);
}

template <Operand KIND, int M, int N>
struct WarpSums {
  static constexpr bool BITS = KIND == Operand::BITS;
  static constexpr bool ON_ALU = PATH == Path::POPC || (TURING && KIND == Operand::FLOAT);
  static constexpr bool BY_AND = BITS && (PATH == Path::WGMMA || PATH == Path::MMA);
  static constexpr bool BY_XOR = BITS && PATH == Path::XOR;

  u32 sums[M][N][4] = {};
  u32 row_counts[M][4] = {};     // AND: popcount(a), from a filter of ones
  u32 filter_counts[N][2] = {};  // XOR: popcount(w), from a pixel of zeros

  INLINE void multiply(const u32 (&a)[M][4], const u32 (&b)[N][2]) {
    if constexpr (ON_ALU) multiply_on_alu(a, b);
    else if constexpr (BITS && PATH == Path::INT8) multiply_as_bytes(a, b);
    else {
      UNROLL for (int n = 0; n < N; ++n) {
        UNROLL for (int m = 0; m < M; ++m) multiply_tile<BITS>(sums[m][n], a[m], b[n]);
        if constexpr (BY_XOR)
          UNROLL for (u32 word : b[n]) mma_8x8_xor(filter_counts[n][0], filter_counts[n][1], 0, word);
      }
      if constexpr (BY_AND) UNROLL for (int m = 0; m < M; ++m) mma_and(row_counts[m], a[m], {~0u, ~0u});
    }
  }

  // Rows 2m and 2m + 1 are this lane's upper and lower row of tile m.
  INLINE Raw<2 * N> raw(int row) const {
    Raw<2 * N> raw;
    UNROLL for (int j = 0; j < 2 * N; ++j) {
      const u32 sum = sums[row / 2][j / 2][row % 2 * 2 + j % 2];
      raw.part[j] = BY_AND   ? 2 * sum - row_counts[row / 2][row % 2 * 2]
                    : BY_XOR ? filter_counts[j / 2][j % 2] - sum
                             : sum;
    }
    return raw;
  }

 private:
  template <bool OF_BITS>
  static INLINE void multiply_tile(u32 (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    if constexpr (OF_BITS && TURING)
      UNROLL for (int i = 0; i < 4; ++i) mma_8x8_xor(d[i % 2 * 2], d[i % 2 * 2 + 1], a[i], b[i / 2]);
    else if constexpr (OF_BITS) mma_and(d, a, b);
    else if constexpr (KIND == Operand::FLOAT) mma_bf16(d, a, b);
    else multiply_bytes(d, a, b);
  }

  // Bit k of every byte at a time: activations become 0 or 1, and weights -1 or +1.
  INLINE void multiply_as_bytes(const u32 (&a)[M][4], const u32 (&b)[N][2]) {
    constexpr u32 ONES = 0x01010101;
    _Pragma("unroll 2") for (int k = 0; k < 8; ++k) {
      UNROLL for (int n = 0; n < N; ++n) {
        const u32 signs[2] = {(~b[n][0] >> k & ONES) * 0xFE + ONES, (~b[n][1] >> k & ONES) * 0xFE + ONES};
        UNROLL for (int m = 0; m < M; ++m) {
          u32 bytes[4];
          UNROLL for (int i = 0; i < 4; ++i) bytes[i] = a[m][i] >> k & ONES;
          multiply_tile<false>(sums[m][n], bytes, signs);
        }
      }
    }
  }

  // The operands lie as the tensor cores would want them, so each lane fetches its own by shuffles.
  INLINE void multiply_on_alu(const u32 (&a)[M][4], const u32 (&b)[N][2]) {
    const int lane = threadIdx.x % 32;
    _Pragma("unroll 1") for (int t = 0; t < 4; ++t) {
      u32 rows[M][4];
      UNROLL for (int i = 0; i < 4 * M; ++i)
        rows[i / 4][i % 4] = __shfl_sync(~0u, a[i / 4][i % 4], lane / 4 * 4 + t);
      UNROLL for (int i = 0; i < 4 * N; ++i) {
        const int n = i / 4, column = i / 2 % 2, half = i % 2;
        const u32 filter = __shfl_sync(~0u, b[n][half], (lane % 4 * 2 + column) * 4 + t);
        UNROLL for (int row = 0; row < 2 * M; ++row) {
          u32& sum = sums[row / 2][n][row % 2 * 2 + column];
          sum = dot(rows[row / 2][2 * half + row % 2], filter, sum);
        }
      }
    }
  }

  static INLINE u32 dot(u32 a, u32 w, u32 sum) {
    if constexpr (BITS) return sum + __popc(w) - __popc(a ^ w);
    if constexpr (KIND == Operand::PIXELS) return dot_u8_s8(a, w, sum);
    const float low = __fmaf_rn(__uint_as_float(a << 16), __uint_as_float(w << 16), __uint_as_float(sum));
    return __float_as_uint(__fmaf_rn(__uint_as_float(a & ~0xFFFFu), __uint_as_float(w & ~0xFFFFu), low));
  }
};
