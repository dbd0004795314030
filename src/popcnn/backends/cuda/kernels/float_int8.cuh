// Convolutions with float or int8 weights. codegen/float_int8.py packs the filters and picks a tile
// for `float_int8_conv`.

// ---- The windows. Only whole pixels come with a halo.

// A step is 32 values of a window, eight for each lane of a quad, as T. float_int8.py has their
// order. A lane's eight are one load if UNIT is 8, two pixels if it is 4, and else eight loads.
template <class T, u32 SLICES_, class Window, bool PADDED, u32 UNIT, u32 SPAN, u32 BAND, u32 GROUP_FILTERS,
          u32 GROUP_CHANNELS, u32 FILTERS, u32 COLUMNS>
struct FloatInt8Conv : Window {
  using Type = T;
  using Source = typename Window::Source;
  static constexpr u32 C = Source::CHANNELS, TAPS = Window::Y::SIZE * Window::X::SIZE, UNITS = TAPS * SPAN;
  static constexpr u32 STEPS = (UNITS * UNIT + 31) / 32, SLICES = SLICES_;
  static constexpr bool GROUPED = GROUP_CHANNELS < C;

  // The first unit of a pixel that these filters read.
  static INLINE u32 first_unit(u32 first_channel) {
    return GROUPED ? first_channel / BAND * BAND / GROUP_FILTERS * GROUP_CHANNELS / UNIT : 0;
  }

  static INLINE bool inside(Site at) {
    if constexpr (PADDED && UNIT != 4) return Window::holds(at);
    return true;
  }

  // Past the window's end, and outside the map, values are zero.
  static INLINE void gather(Stored<T, 8>& values, const Call& call, Site corner, u32 first, u32 step) {
    using Number = decltype(values[0]);
    const u32 lane = threadIdx.x % 4;
    UNROLL for (u32 j = 0; j < 8; j += UNIT) {
      const u32 unit = (32 * step + 4 * j) / UNIT + lane;
      // Where a quad's four lie in one tap, the compiler should know it.
      const u32 shared = UNIT == 1 || SPAN % 4 ? unit : unit - lane;
      const u32 tap = UNIT == 1 ? unit % TAPS : TAPS == 1 ? 0 : shared / SPAN;
      const u32 channel = (first + (UNIT == 1 ? unit / TAPS : unit - tap * SPAN)) * UNIT;
      const Site at = Window::tap(corner, tap / Window::X::SIZE, tap % Window::X::SIZE, channel);
      const bool wanted = shared < UNITS && inside(at) && (!GROUPED || channel < C);
      if constexpr (UNIT == 1) {
        values.set(j, wanted ? Number(Source::element(call, at, channel)) : Number(0));
      } else if constexpr (UNIT == 4) {
        // Past the window's end any pixel will do: its weights are zero.
        const u32 last = min(unit, UNITS - 1), down = last / Window::X::SIZE * Window::Y::DILATION;
        const u32 offset = down * Source::ROW_WORDS + last % Window::X::SIZE * Window::X::DILATION;
        load_words<1>(values.words + j / 4, Source::address(call, corner.image, corner.y, corner.x, 4 * offset));
      } else {
        values = {};
        if (wanted) Source::load_octet(call, at, values);
        // What lies past the last channel may be NaN, which no zero weight would cancel.
        if constexpr (C % 8 != 0 && SLICES > 1)
          UNROLL for (u32 i = C % 8 * SLICES / 4; i < 2 * SLICES; ++i)
            if (channel == C / 8 * 8) values.words[i] &= 4 * i < C % 8 * SLICES ? 0xFFFF : 0;
      }
    }
  }

  // Starts to copy COUNT steps of 4 V filters. Steps past the last repeat it, and meet zeros.
  template <int THREADS, int V, u32 COUNT>
  static INLINE void share_filters(uint4* to, const Call& call, u32 first_channel, u32 first_step) {
    const uint4* from = reinterpret_cast<const uint4*>(call.pointers[0] + FILTERS) + 2 * first_channel;
    _Pragma("unroll 4") for (u32 i = threadIdx.x; i < COUNT * SLICES * 8 * V; i += THREADS) {
      const u32 slice = min(first_step * SLICES + i / (8 * V), STEPS * SLICES - 1);
      start_copy(to + i, from + (slice * 2 * COLUMNS + i % (8 * V)));
    }
  }
};

// ---- One warp's tile of sums: 16 M rows by 4 V channels.
//
// Floats keep float32 accuracy on the fp16 tensor cores. A pass scales each row by a power of two, so
// that its largest value is near the top of their range, and splits every value into a high and a
// low fp16 term. Of the four products of terms, low by low is below float32's rounding. The
// tensor cores truncate as they add, so each pass starts from zero and is added to the sums apart.
//
// A pixel is exact in fp16, so it meets the filters' high and low terms unscaled and unsplit.

// If a lane has only four VALUES of a step, every other slice is left out.
template <class T, int SLICES, int M, int V, int DEPTH, bool ON_WGMMA, int VALUES = 8>
struct FloatInt8Sums {
  static constexpr bool SPLIT = IS_FLOAT<T>, INT8 = SLICES == 1, PIXELS = sizeof(T) == 1 && !INT8;
  // A slice is the 32 bytes of each filter that one instruction takes.
  static constexpr int PARTS = INT8 ? 1 : 2, TERMS = SPLIT ? 4 : PARTS, SLICE_VECTORS = 8 * V;

  u32 sums[M][2 * V] = {};
  u32 a[DEPTH][M][TERMS][4];  // as the instructions want them: the high terms, then the low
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
            a[d][m][word / 2][place] = pack_fp16(high(first), high(second));
            a[d][m][2 + word / 2][place] = pack_fp16(first - high(first), second - high(second));
          } else if constexpr (PIXELS) {
            // 0x6400 is 1024 in fp16, where the last bit is worth 1. Then 1024 + 128 is subtracted.
            const u32 lifted = __byte_perm(mine.words[word / 2], 0x64, word % 2 ? 0x4342 : 0x4140);
            a[d][m][word / 2][place] = subtract_fp16_pairs(lifted, 0x64806480);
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

  // A row's channels from `first` on.
  template <int COUNT>
  INLINE void read(Raw<COUNT>& raw, int row, int first) const {
    UNROLL for (int j = 0; j < COUNT; ++j) raw.part[j] = sums[row / 2][(first + j) / 2 * 4 + row % 2 * 2 + j % 2];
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
      if constexpr (INT8) wgmma_u8_s8<1>(d, mine[0], b);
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
      if (VALUES == 4 && slice % 2) continue;
      u32 b[4];
      load_matrices(b, filters + (step * step_vectors + slice * SLICE_VECTORS + 32 * columns));
      // A high slice meets both terms of the values, and a low slice only the high.
      UNROLL for (int term = 0; term < (SPLIT && slice < 2 ? 2 : 1); ++term)
        UNROLL for (int tile = 0; tile < 2 * M; ++tile)
          multiply_tile(d[tile / 2] + 8 * columns + tile % 2 * 4, a[step][tile / 2][2 * term + slice % 2],
                        {b[tile % 2 * 2], b[tile % 2 * 2 + 1]});
    }
  }

  static INLINE void multiply_tile(u32* sums, const u32 (&a)[4], const u32 (&b)[2]) {
    u32 d[4] = {sums[0], sums[1], sums[2], sums[3]};
    if constexpr (INT8) multiply_int8(d, a, b);
    else if constexpr (!TURING) mma_f16(d, a, b);
    else UNROLL for (int i = 0; i < 2; ++i) mma_f16_half_step(d, a[2 * i], a[2 * i + 1], b[i]);
    UNROLL for (int i = 0; i < 4; ++i) sums[i] = d[i];
  }
};

// ---- The stage. A block holds 4 V filters in shared memory: whole if they fit,
// or else CHUNK steps at a time in two buffers. Its warps gather their windows into registers, one
// pass of DEPTH steps ahead of the products. SPLIT warps share out the steps of the same rows.

template <class Conv, int THREADS, int V, u32 CHUNK, u32 CHUNKS>
struct SharedFilters {
  static constexpr u32 STEP_VECTORS = Conv::SLICES * 8 * V, CHUNK_VECTORS = CHUNK * STEP_VECTORS;
  static constexpr u32 VECTORS = (CHUNKS > 1 ? 2 : 1) * CHUNK_VECTORS;
  const Call& call;
  const u32 first_channel;
  u32 filling = 0;  // the start of the buffer into which the last copy went

  INLINE void fetch(u32 chunk) {
    Conv::template share_filters<THREADS, V, CHUNK>(shared_memory() + filling, call, first_channel, chunk * CHUNK);
  }

  // Waits for this chunk, and starts on the one that follows it. The last is followed by the first.
  INLINE const uint4* turn_to(u32 chunk) {
    const uint4* ready = shared_memory() + filling;
    finish_copies();
    if constexpr (PATH == Path::WGMMA) publish_to_tensor_cores();
    __syncthreads();
    if constexpr (CHUNKS > 1) filling ^= CHUNK_VECTORS, fetch(chunk + 1 < CHUNKS ? chunk + 1 : 0);
    return ready;
  }
};

// A thread's V channels go through the epilogue SLAB at a time. A piece is one of a slab's ROWS.
template <u32 CHANNELS, int V, int SLAB, int ROWS>
struct Slabs {
  const u32 first_channel;

  // It leaves out the slabs past the last channel.
  template <class Work>
  INLINE void each_piece(Work work) const {
    constexpr u32 LAST_WIDTH = (CHANNELS - 1) % (4 * V) + 1;
    UNROLL for (u32 slab = 0; slab < V / SLAB; ++slab) {
      if (slab * 4 * SLAB >= LAST_WIDTH && first_channel + LAST_WIDTH == CHANNELS) return;
      UNROLL for (int row = 0; row < ROWS; ++row) work(slab * ROWS + row);
    }
  }
};

template <class Stage, int THREADS, int M, int V, int SPLIT, int DEPTH, u32 CHUNK, bool ON_WGMMA, class Barrier>
INLINE void float_int8_conv(const Call& call, Barrier& barrier) {
  using Domain = typename Stage::Domain;
  using Conv = typename Stage::Conv;
  using T = typename Conv::Type;
  // Where rows share a column, a thread's two are neighbours, and a warp's first only serves its second.
  constexpr bool SHARING = Domain::SHARED_TAPS > 0;
  constexpr u32 WARP_ROWS = 16 * M - SHARING, ROW_STEP = SHARING ? 1 : 8;
  constexpr u32 TEAMS = THREADS / 32 / SPLIT, ROWS = TEAMS * WARP_ROWS, PASS = SPLIT * DEPTH;
  constexpr u32 PASSES = (Conv::STEPS + PASS - 1) / PASS, CHUNKS = (PASSES * PASS + CHUNK - 1) / CHUNK;
  using Filters = SharedFilters<Conv, THREADS, V, CHUNK, CHUNKS>;
  // An int8 epilogue has three tables or more, which fit in registers only for 32 channels at a time.
  // But bit planes would then be stored a byte at a time.
  constexpr int SLAB = Conv::SLICES == 1 && !Stage::STORES_PLANES ? 8 : V, PIECES = 2 * M * V / SLAB;
  // Neighbouring warps take the same steps, as wgmma needs. The shuffle tells the compiler so.
  const u32 member = SPLIT == 1 ? 0 : __shfl_sync(~0u, threadIdx.x / 32 / TEAMS, 0);
  const u32 team = threadIdx.x / 32 % TEAMS, lane = threadIdx.x % 32;
  const u32 my_row = team * WARP_ROWS + (SHARING ? lane / 4 * 2 - 1 : lane / 4);
  const u32 tiles = (call.batch * Domain::PIXELS + ROWS - 1) / ROWS;

  for_filter_groups<(Domain::CHANNELS + 4 * V - 1) / (4 * V)>([&](u32 group, u32 tile, u32 stride) {
    if (tile >= tiles) return;
    const u32 first_channel = group * 4 * V, first_unit = Conv::first_unit(first_channel);
    Filters filters{call, first_channel};
    filters.fetch(0);
    const Slabs<Domain::CHANNELS, V, SLAB, 2 * M> slabs{first_channel};

    Site next[2 * M], corners[2 * M];
    Stored<T, 8> ahead[DEPTH][2 * M];
    const auto locate = [&](u32 tile, u32 tap) {
      const u32 first_row = (Stage::BACKWARDS ? tiles - 1 - tile : tile) * ROWS + my_row;
      UNROLL for (int row = 0; row < 2 * M; ++row) {
        if (tap == 0) next[row] = Domain::pooled_site(call, first_row + ROW_STEP * row, first_channel + lane % 4 * 8);
        if (SHARING && row == 0 && lane < 4) next[row].live = false;
        corners[row] = Conv::corner(Domain::site(next[row], tap));
      }
    };
    const auto gather = [&](u32 pass) {
      UNROLL for (int i = 0; i < DEPTH * 2 * M; ++i)
        Conv::gather(ahead[i / (2 * M)][i % (2 * M)], call, corners[i % (2 * M)], first_unit,
                        pass * PASS + i / (2 * M) * SPLIT + member);
    };
    locate(tile, 0);
    barrier.wait();
    gather(0);
    const uint4* chunk = CHUNKS == 1 ? filters.turn_to(0) : nullptr;

    _Pragma("unroll 1") for (; tile < tiles; tile += stride) {
      typename Stage::template Epilogue<SLAB> epilogues[PIECES];
      Site pooled[PIECES];
      UNROLL for (int i = 0; i < PIECES; ++i) pooled[i] = next[i % (2 * M)], pooled[i].channel += i / (2 * M) * 4 * SLAB;
      _Pragma("unroll 1") for (u32 tap = 0; tap < Domain::TAPS; ++tap) {
        // A narrow tile has the registers to ask early for all that its epilogue needs.
        constexpr bool EARLY = M * V <= 8;
        const auto fetch_tensors = [&](int i) { epilogues[i].fetch_tensors(call, Domain::site(pooled[i], tap)); };
        const auto fetch_tables = [&](int i) { epilogues[i].fetch_tables(call, Domain::site(pooled[i], tap)); };
        if (EARLY && member == 0) slabs.each_piece([&](int i) { fetch_tensors(i), fetch_tables(i); });

        FloatInt8Sums<T, Conv::SLICES, M, V, DEPTH, ON_WGMMA> sums;
        _Pragma("unroll 1") for (u32 pass = 0; pass < PASSES; ++pass) {
          sums.take(ahead);
          const bool last = pass + 1 == PASSES, last_tap = tap + 1 == Domain::TAPS;
          if (last) locate(last_tap ? tile + stride : tile, last_tap ? 0 : tap + 1);
          if (!last || !last_tap || tile + stride < tiles) gather(last ? 0 : pass + 1);
          const u32 step = CHUNKS > 1 ? pass * PASS % CHUNK : pass * PASS;
          if (CHUNKS > 1 && step == 0) chunk = filters.turn_to(pass * PASS / CHUNK);
          sums.multiply(chunk + (step + member) * Filters::STEP_VECTORS, SPLIT * Filters::STEP_VECTORS);
        }
        Raw<SLAB> raw[PIECES];
        UNROLL for (int i = 0; i < PIECES; ++i) sums.read(raw[i], i % (2 * M), i / (2 * M) * SLAB);
        if constexpr (SPLIT > 1)
          reduce_team<(Conv::SLICES > 1), SPLIT>(raw, shared_memory() + Filters::VECTORS, team, member);
        if (member) continue;
        if (!EARLY && SLAB < V) slabs.each_piece(fetch_tensors);
        slabs.each_piece([&](int i) {
          if (!EARLY && SLAB == V) fetch_tensors(i);
          if (!EARLY) fetch_tables(i);
          epilogues[i].apply(call, Domain::site(pooled[i], tap), tap == 0, raw[i]);
        });
        if (SHARING && tap + 1 == Domain::SHARED_TAPS) {
          const auto first = epilogues[0];
          epilogues[0].merge(epilogues[1], [&](u32 word) { return __shfl_sync(~0u, word, (lane - 4) % 32); }, pooled[0].x);
          epilogues[1].merge(first, [](u32 word) { return word; }, pooled[1].x);
        }
      }
      if (member == 0) slabs.each_piece([&](int i) { epilogues[i].finish(call, pooled[i]); });
    }
    finish_copies();
  });
}
