// One warp's tile of a product with float or int8 filters: 16 M rows by 4 V channels.
//
// Floats keep float32 accuracy on the half-precision tensor cores. A pass scales each row by a power
// of two, so that its largest value is near the top of their range, and splits every value into a
// high and a low half. Of the four products of halves, low by low is below float32's rounding. The
// tensor cores truncate as they add, so each pass starts from zero and is added to the sums apart.
//
// A pixel is one half exactly, so it meets the filters' high and low halves with no more ado.

template <class T, int SLICES, int M, int V, int DEPTH, bool ON_WGMMA>
struct NumberSums {
  static constexpr bool SPLIT = IS_FLOAT<T>, BYTES = SLICES == 1, PIXELS = sizeof(T) == 1 && !BYTES;
  // A slice is the 32 bytes of each filter that one instruction takes.
  static constexpr int PARTS = BYTES ? 1 : 2, TERMS = SPLIT ? 4 : PARTS, SLICE_VECTORS = 8 * V;

  u32 sums[M][2 * V] = {};
  u32 a[DEPTH][M][TERMS][4];  // as the instructions want them: the high halves, then the low
  float unscales[2 * M];

  INLINE void take(const Stored<T, 8> (&values)[DEPTH][2 * M]) {
    UNROLL for (int m = 0; m < M; ++m) {
      const u32 exponents = largest_exponents(values, m);
      UNROLL for (int row = 0; row < 2; ++row) {
        const u32 exponent = (row ? exponents : exponents << 16) & 0x7F800000;
        const float scale = __uint_as_float((2u * 127 + TOP << 23) - exponent);
        unscales[2 * m + row] = __uint_as_float(exponent - (TOP << 23));
        UNROLL for (int i = 0; i < DEPTH * 2 * PARTS; ++i) {
          const int d = i / (2 * PARTS), word = i % (2 * PARTS), place = word % 2 * 2 + row;
          const Stored<T, 8>& mine = values[d][2 * m + row];
          if constexpr (SPLIT) {
            const float first = mine[2 * word] * scale, second = mine[2 * word + 1] * scale;
            a[d][m][word / 2][place] = pack_halves(high(first), high(second));
            a[d][m][2 + word / 2][place] = pack_halves(first - high(first), second - high(second));
          } else if constexpr (PIXELS) {
            // 0x6400 is the half 1024, whose last bits count ones. 128 more comes off with it.
            const u32 lifted = __byte_perm(mine.words[word / 2], 0x64, word % 2 ? 0x4342 : 0x4140);
            a[d][m][word / 2][place] = subtract_halves(lifted, 0x64806480);
          } else {
            a[d][m][word / 2][place] = mine.words[word];
          }
        }
      }
    }
  }

  // Step d's slices start at `filters + d * step_vectors`.
  INLINE void multiply(const uint4* filters, u32 step_vectors) {
    if constexpr (!SPLIT) return accumulate(sums, filters, step_vectors);
    u32 pass[M][2 * V];
    accumulate(pass, filters, step_vectors);
    UNROLL for (int i = 0; i < M * 2 * V; ++i) {
      u32& sum = sums[i / (2 * V)][i % (2 * V)];
      const float unscale = unscales[i / (2 * V) * 2 + i / 2 % 2];
      sum = __float_as_uint(__fmaf_rn(__uint_as_float(pass[i / (2 * V)][i % (2 * V)]), unscale, __uint_as_float(sum)));
    }
  }

  INLINE Raw<V> raw(int row) const {
    Raw<V> raw;
    UNROLL for (int j = 0; j < V; ++j) raw.part[j] = sums[row / 2][j / 2 * 4 + row % 2 * 2 + j % 2];
    return raw;
  }

 private:
  static constexpr u32 TOP = 14;  // a row's largest value is scaled to 2**TOP, or up to twice that

  static INLINE float high(float x) { return __uint_as_float(__float_as_uint(x) & 0xFFFFE000); }

  // The upper 16 bits of the largest magnitudes in a quad's two rows.
  static INLINE u32 largest_exponents(const Stored<T, 8> (&values)[DEPTH][2 * M], int m) {
    if constexpr (!SPLIT) return 0;
    float largest[2] = {0x1p-100f, 0x1p-100f};
    UNROLL for (int i = 0; i < 16 * DEPTH; ++i)
      largest[i % 2] = fmaxf(largest[i % 2], fabsf(values[i / 16][2 * m + i % 2][i / 2 % 8]));
    u32 pair = __byte_perm(__float_as_uint(largest[0]), __float_as_uint(largest[1]), 0x7632);
    UNROLL for (int mask = 1; mask < 4; mask *= 2) pair = __vmaxu2(pair, __shfl_xor_sync(~0u, pair, mask));
    return pair;
  }

  INLINE void accumulate(u32 (&d)[M][2 * V], const uint4* filters, u32 step_vectors) {
    if constexpr (ON_WGMMA) on_warpgroup(d[0], matrix_descriptor(filters), step_vectors);
    else on_warp(d, filters, step_vectors);
  }

  INLINE void on_warpgroup(u32 (&d)[2 * V], unsigned long long filters, u32 step_vectors) {
    UNROLL for (int i = 0; i < DEPTH * TERMS * 4; ++i) pin(a[i / 4 / TERMS][0][i / 4 % TERMS][i % 4]);
    if constexpr (!SPLIT) UNROLL for (u32& sum : d) pin(sum);
    wgmma_begin();
    UNROLL for (int i = 0; i < DEPTH * PARTS; ++i) {
      const int part = i % PARTS;
      const auto& mine = a[i / PARTS][0];
      const unsigned long long b = filters + (i / PARTS * step_vectors + part * SLICE_VECTORS);
      if constexpr (BYTES) wgmma_u8_s8<1>(d, mine[0], b);
      else if (SPLIT && i == 0) wgmma_f16<0>(d, mine[part], b);
      else wgmma_f16<1>(d, mine[part], b);
      if constexpr (SPLIT) wgmma_f16<1>(d, mine[2 + part], b);
      if constexpr (SLICES == 4) wgmma_f16<1>(d, mine[part], b + 2 * SLICE_VECTORS);
    }
    wgmma_finish();
    UNROLL for (u32& sum : d) pin(sum);
  }

  INLINE void on_warp(u32 (&d)[M][2 * V], const uint4* filters, u32 step_vectors) {
    if constexpr (SPLIT) UNROLL for (int i = 0; i < M * 2 * V; ++i) d[i / (2 * V)][i % (2 * V)] = 0;
    UNROLL for (int i = 0; i < DEPTH * SLICES * V / 4; ++i) {
      const int step = i / (V / 4) / SLICES, slice = i / (V / 4) % SLICES, columns = i % (V / 4);
      u32 b[4];
      load_matrices(b, filters + (step * step_vectors + slice * SLICE_VECTORS + 32 * columns));
      // A high slice meets both halves of the values, and a low slice only the high.
      UNROLL for (int half = 0; half < (SPLIT && slice < 2 ? 2 : 1); ++half)
        UNROLL for (int tile = 0; tile < 2 * M; ++tile)
          multiply_tile(d[tile / 2] + 8 * columns + tile % 2 * 4, a[step][tile / 2][2 * half + slice % 2],
                        {b[tile % 2 * 2], b[tile % 2 * 2 + 1]});
    }
  }

  static INLINE void multiply_tile(u32* sums, const u32 (&a)[4], const u32 (&b)[2]) {
    u32 d[4] = {sums[0], sums[1], sums[2], sums[3]};
    if constexpr (BYTES) multiply_bytes(d, a, b);
    else if constexpr (!TURING) mma_f16(d, a, b);
    else UNROLL for (int i = 0; i < 2; ++i) mma_f16_half_step(d, a[2 * i], a[2 * i + 1], b[i]);
    UNROLL for (int i = 0; i < 4; ++i) sums[i] = d[i];
  }
};
