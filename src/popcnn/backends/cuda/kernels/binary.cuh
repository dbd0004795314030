// Convolutions with binary weights, on bits, pixels or floats. codegen/binary.py packs the filters
// and picks a tile for `warp_conv`, `warpgroup_conv` or `paired_conv`.
//
// Inputs and weights of a few bits are several planes of bits: see codegen/few_bits.py.

// A weight is LOW, plus STEP times the number that its bits in the planes spell.
template <int LOW_, int STEP_, int PLANES>
struct WeightFormat {
  static constexpr int LOW = LOW_, STEP = STEP_, WEIGHT_PLANES = PLANES;
};
using Signs = WeightFormat<-1, 2, 1>;

template <u32 OFFSET, u32 CHANNELS, class Format_>
struct BinaryFilters : Format_ {
  using Format = Format_;

  // This lane's four words of a block, for one group of eight columns. A tile has GROUPS in each plane.
  template <u32 GROUPS>
  static INLINE void filter(u32 (&words)[4], const Call& call, u32 first_channel, u32 group, u32 block) {
    const char* mine = call.pointers[0] + OFFSET + (first_channel * 64 + threadIdx.x % 32 * 16);
    const u32 plane = Format::WEIGHT_PLANES == 1 ? 0 : group / GROUPS;
    const u32 column = (block * Format::WEIGHT_PLANES + plane) * CHANNELS + 8 * (group - plane * GROUPS);
    load_words<4, Load::CONSTANT>(words, mine + column * 64);
  }
};

// Bits, pixels and split floats look alike here: a step of any matrix instruction takes 8 words of
// a window, 2 from each lane of a quad. A block is two steps. binary.py has the order of words.
template <Operand KIND_, class Source, class Y, class X, u32 TAP_WORDS, u32 GROUP_FILTERS, u32 UNIT,
          class Filters>
struct BinaryConv : Filters {
  static constexpr Operand KIND = KIND_;
  static constexpr u32 GATHERED = 4, TERMS = 1, PLANES = Source::PLANES;
  static constexpr bool GROUPED = TAP_WORDS < Source::PIXEL_WORDS;
  // A run is words that are neighbours in memory: a row of the window, or else one tap.
  static constexpr u32 ROW_RUNS = GROUPED || X::DILATION > 1 ? X::SIZE : 1, RUN = X::SIZE / ROW_RUNS * TAP_WORDS;
  static constexpr u32 WORDS = Y::SIZE * X::SIZE * TAP_WORDS;
  static constexpr u32 STEPS = (WORDS + 7) / 8, BLOCKS = (STEPS + 1) / 2;

  struct Window {
    const char* start;  // of this lane's words
    u32 y, x;
  };

  static INLINE Window window(const Call& call, Site at) {
    const u32 y = at.y * Y::STRIDE - Y::PAD, x = at.x * X::STRIDE - X::PAD;
    const u32 group_start = GROUPED ? at.channel / GROUP_FILTERS * TAP_WORDS : 0;
    return {Source::address(call, at.image, y, x, (group_start + threadIdx.x % 4 * UNIT) * 4), y, x};
  }

  static INLINE Window below(Window above) {
    return {above.start + 4 * Y::STRIDE * Source::ROW_WORDS, above.y + Y::STRIDE, above.x};
  }

  // This lane's four words of a block. Past the window's end, and outside an image, they are zero.
  static INLINE void gather(u32 (&words)[4], Window window, u32 block, u32 plane) {
    UNROLL for (u32 i = 0; i < 4; i += UNIT) {
      const u32 first = 16 * block + 4 * i, last = first + 3 * UNIT, mine = first + threadIdx.x % 4 * UNIT;
      // Most loads lie in one run for the whole quad, and then their offset is a constant.
      const u32 run = first / RUN == last / RUN ? first / RUN : mine / RUN;
      const u32 gaps = ROW_RUNS == 1 ? run * (Y::DILATION * Source::ROW_WORDS - RUN)
                                     : run / ROW_RUNS * Y::DILATION * Source::ROW_WORDS +
                                           run % ROW_RUNS * X::DILATION * Source::PIXEL_WORDS - run * RUN;
      UNROLL for (u32 j = 0; j < UNIT; ++j) words[i + j] = 0;
      if ((last < WORDS || mine < WORDS) && Source::holds(window.y + run, window.x + mine - run * RUN))
        load_words<UNIT>(words + i, window.start + int(4 * (first + gaps) + plane * Source::PLANE_BYTES));
    }
  }

  // For this window and the one below it. The quad's lanes share out the rows.
  static INLINE void prefetch(Window window) {
    constexpr u32 ROWS = (Y::SIZE - 1) * Y::DILATION + 1 + Y::STRIDE;
    if constexpr (!Source::ON_CHIP && ROWS <= 16)
      UNROLL for (u32 first = 0; first < ROWS; first += 4) {
        const u32 lane = threadIdx.x % 4, row = min(first + lane, ROWS - 1);
        const char* start = window.start + 4 * (row * Source::ROW_WORDS - lane * UNIT);
        if (Source::holds(window.y + row, window.x)) prefetch_to_l2(start);
      }
  }

  static INLINE u32 operand(const u32 (&words)[4], u32 i, u32 term) { return words[i]; }
};

// The caller's floats, read where they are. The lanes of a quad take neighbouring taps of a row. Each
// value is split in registers into three bfloat16 terms, which meet the same filters in turn.
template <class Source, class Y, class X, class Filters>
struct SplittingConv : Filters {
  static constexpr Operand KIND = Operand::FLOAT32;
  static constexpr u32 GATHERED = 8, TERMS = 3, PLANES = 1;
  static constexpr u32 QUADS = (X::SIZE + 3) / 4, LOADS = Y::SIZE * Source::CHANNELS * QUADS;
  static constexpr u32 STEPS = (LOADS + 3) / 4, BLOCKS = (STEPS + 1) / 2;

  struct Window {
    const float* start;  // of this lane's values
    u32 y, x;
  };

  static INLINE Window window(const Call& call, Site at) {
    const u32 y = at.y * Y::STRIDE - Y::PAD, x = at.x * X::STRIDE - X::PAD + threadIdx.x % 4;
    return {&Source::element(call, Site{at.image}, 0) + int(y * Source::WIDTH + x), y, x};
  }

  static INLINE Window below(Window above) {
    return {above.start + Y::STRIDE * Source::WIDTH, above.y + Y::STRIDE, above.x};
  }

  // Past the row's end nothing is read: an infinity there would turn its zero weight into NaN.
  static INLINE void gather(u32 (&values)[8], Window window, u32 block, u32 plane) {
    UNROLL for (u32 i = 0; i < 8; ++i) {
      const u32 load = 8 * block + i, column = load % QUADS * 4;
      const u32 channel = load / QUADS % Source::CHANNELS, row = load / QUADS / Source::CHANNELS;
      const bool in_row = column + threadIdx.x % 4 < X::SIZE && window.x + column < Source::WIDTH;
      const u32 offset = (channel * Source::HEIGHT + row) * Source::WIDTH + column;
      values[i] = load < LOADS && in_row && window.y + row < Source::HEIGHT ? __float_as_uint(window.start[offset]) : 0;
    }
  }

  static INLINE void prefetch(Window window) {
    constexpr u32 ROWS = Y::SIZE + Y::STRIDE;
    if constexpr (ROWS <= 16)
      UNROLL for (u32 i = 0; i < (ROWS + 3) / 4 * Source::CHANNELS; ++i) {
        const u32 row = i / Source::CHANNELS * 4 + threadIdx.x % 4, channel = i % Source::CHANNELS;
        if (row < ROWS && window.y + row < Source::HEIGHT && window.x + X::PAD < Source::WIDTH)
          prefetch_to_l2(window.start + (channel * Source::HEIGHT + row) * Source::WIDTH + X::PAD);
      }
  }

  static INLINE u32 operand(const u32 (&values)[8], u32 i, u32 term) {
    return __byte_perm(rest(values[2 * i], term), rest(values[2 * i + 1], term), 0x7632);
  }

 private:
  // What is left of a float after its first `terms`. An infinity leaves a finite number, which it
  // outweighs. Adding zero gives every NaN a bit in its upper half.
  static INLINE u32 rest(u32 bits, u32 terms) {
    const auto top = [](float x) { return __uint_as_float(__float_as_uint(x) & ~0xFFFFu); };
    const float x = __uint_as_float(bits), left = fmaxf(x - top(x), -0x1p121f);
    return __float_as_uint(terms == 0 ? x + 0.f : terms == 1 ? left : left - top(left));
  }
};

// ---- One warp's tile of sums, 16 M rows by 8 N channels, on each path's instructions.

template <Operand KIND, int M, int N>
struct WarpSums {
  static constexpr bool BINARY = KIND == Operand::BINARY;
  static constexpr bool ON_ALU = PATH == Path::POPC || (TURING && KIND == Operand::FLOAT32);
  static constexpr bool BY_AND = BINARY && (PATH == Path::WGMMA || PATH == Path::MMA);
  static constexpr bool BY_XOR = BINARY && PATH == Path::XOR;

  u32 sums[M][N][4] = {};
  u32 row_counts[M][4] = {};     // popcount(a): from a filter of ones for AND, and of zeros for XOR
  u32 filter_counts[N][2] = {};  // XOR: popcount(w), from a pixel of zeros

  INLINE void multiply(const u32 (&a)[M][4], const u32 (&b)[N][2]) {
    if constexpr (ON_ALU) multiply_on_alu(a, b);
    else if constexpr (BINARY && PATH == Path::INT8) multiply_as_int8(a, b);
    else {
      UNROLL for (int n = 0; n < N; ++n) {
        UNROLL for (int m = 0; m < M; ++m) multiply_tile<BINARY>(sums[m][n], a[m], b[n]);
        if constexpr (BY_XOR)
          UNROLL for (u32 word : b[n]) mma_8x8_xor(filter_counts[n][0], filter_counts[n][1], 0, word);
      }
      if constexpr (BY_AND) UNROLL for (int m = 0; m < M; ++m) mma_and(row_counts[m], a[m], {~0u, ~0u});
      if constexpr (BY_XOR) UNROLL for (int m = 0; m < M; ++m) multiply_tile<true>(row_counts[m], a[m], {0, 0});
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

  // The same, where the rows are PLANES planes of the input in turn, and the columns those of the weights.
  template <int PLANES, class Format>
  INLINE auto raw(int row) const {
    constexpr int V = 2 * N / Format::WEIGHT_PLANES;
    Raw<V> total = {};
    if constexpr (PLANES == 1 && IS_SAME<Format, Signs>) total = raw(row);
    else UNROLL for (int plane = 0; plane < PLANES; ++plane) {
      static_assert(BY_AND || BY_XOR);
      const int m = plane * (M / PLANES) + row / 2;
      const u32 count = row_counts[m][row % 2 * 2];
      UNROLL for (int j = 0; j < 2 * N; ++j) {
        const u32 sum = sums[m][j / 2][row % 2 * 2 + j % 2];
        const u32 both = BY_AND ? sum : (filter_counts[j / 2][j % 2] + count - sum) / 2;
        total.part[j % V] += both * (Format::STEP << plane + j / V) + (j < V ? Format::LOW * count << plane : 0);
      }
    }
    return total;
  }

 private:
  template <bool IS_BINARY>
  static INLINE void multiply_tile(u32 (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    if constexpr (IS_BINARY && TURING)
      UNROLL for (int i = 0; i < 4; ++i) mma_8x8_xor(d[i % 2 * 2], d[i % 2 * 2 + 1], a[i], b[i / 2]);
    else if constexpr (IS_BINARY) mma_and(d, a, b);
    else if constexpr (KIND == Operand::FLOAT32) mma_bf16(d, a, b);
    else multiply_int8(d, a, b);
  }

  // Bit k of every byte at a time: activations become 0 or 1, and weights -1 or +1.
  INLINE void multiply_as_int8(const u32 (&a)[M][4], const u32 (&b)[N][2]) {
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
    if constexpr (BINARY) return sum + __popc(w) - __popc(a ^ w);
    if constexpr (KIND == Operand::UINT8) return dot_u8_s8(a, w, sum);
    const float low = __fmaf_rn(__uint_as_float(a << 16), __uint_as_float(w << 16), __uint_as_float(sum));
    return __float_as_uint(__fmaf_rn(__uint_as_float(a & ~0xFFFFu), __uint_as_float(w & ~0xFFFFu), low));
  }
};

// ---- A stage in which warps work alone, with both operands straight from the caches. It needs no
// set-up, so it serves the single launch, every GPU without wgmma, and filters too large for it.

// Every SPLIT-th block of the windows, from `member` on. DEPTH blocks are in flight at once.
// `ready` is called between the first loads of filters and the first of pixels.
template <class Conv, int M, int V, int SPLIT, int DEPTH, class Ready>
INLINE void warp_multiply(Raw<V> (&raw)[2 * M], const Call& call, const Site (&at)[2 * M], u32 first_channel,
                          u32 member, Ready ready) {
  constexpr int TILES = M * Conv::PLANES, N = V / 2 * Conv::WEIGHT_PLANES, ROUNDS = (Conv::BLOCKS + SPLIT - 1) / SPLIT;
  constexpr int PASSES = (ROUNDS + DEPTH - 1) / DEPTH, UNROLLED = SPLIT == 1 && ROUNDS <= 9 ? PASSES : 1;
  WarpSums<Conv::KIND, TILES, N> sums;
  typename Conv::Window windows[2 * M];
  UNROLL for (int row = 0; row < 2 * M; ++row) windows[row] = Conv::window(call, at[row]);
  // Or the compiler would hoist all filters out of the loop over a pool's taps, and spill them.
  if constexpr (PASSES > 1) pin(first_channel);

#pragma unroll UNROLLED
  for (int pass = 0; pass < PASSES; ++pass) {
    u32 pixels[DEPTH][2 * TILES][Conv::GATHERED], filters[DEPTH][N][4];
    const auto block = [&](int d) { return (pass * DEPTH + d) * SPLIT + member; };
    UNROLL for (int i = 0; i < DEPTH * N; ++i) {
      const u32 existing = min(block(i / N), Conv::BLOCKS - 1);
      Conv::template filter<V / 2>(filters[i / N][i % N], call, first_channel, i % N, existing);
    }
    if (pass == 0) ready();
    UNROLL for (int i = 0; i < DEPTH * 2 * TILES; ++i) {
      const int d = i / (2 * TILES), row = i % (2 * TILES);
      Conv::gather(pixels[d][row], windows[row % (2 * M)], block(d), row / (2 * M));
    }
    UNROLL for (int step = 0; step < 2 * DEPTH; ++step) {
      if (UNROLLED == PASSES && SPLIT == 1 && 2 * pass * DEPTH + step >= Conv::STEPS) break;
      const int d = step / 2, word = step % 2 * 2;
      u32 a[TILES][4], b[N][2];
      UNROLL for (int i = 0; i < 2 * N; ++i) b[i / 2][i % 2] = filters[d][i / 2][word + i % 2];
      UNROLL for (u32 term = 0; term < Conv::TERMS; ++term) {
        UNROLL for (int i = 0; i < 4 * TILES; ++i)
          a[i / 4][i % 4] = Conv::operand(pixels[d][i / 4 * 2 + i % 2], word + i % 4 / 2, term);
        sums.multiply(a, b);
      }
    }
  }
  UNROLL for (int row = 0; row < 2 * M; ++row) raw[row] = sums.template raw<Conv::PLANES, typename Conv::Format>(row);
  if constexpr (SPLIT > 1)
    reduce_team<Conv::KIND == Operand::FLOAT32, SPLIT>(raw, shared_memory(), threadIdx.x / 32 / SPLIT, member);
}

// A task is 16 M rows by 4 V channels. Tasks go to different blocks first, to use every SM.
template <class Stage, int THREADS, int M, int V, int SPLIT, int DEPTH, class Barrier>
INLINE void warp_conv(const Call& call, Barrier& barrier) {
  using Domain = typename Stage::Domain;
  constexpr u32 TEAMS = THREADS / 32 / SPLIT, GROUPS = (Domain::CHANNELS + 4 * V - 1) / (4 * V);
  constexpr bool FEW_REGISTERS = M * V <= 8;
  const u32 lane = threadIdx.x % 32, member = threadIdx.x / 32 % SPLIT, team = threadIdx.x / 32 / SPLIT;
  const u32 tasks = (call.batch * Domain::PIXELS + 16 * M - 1) / (16 * M) * GROUPS;

  _Pragma("unroll 1") for (u32 task = team * gridDim.x + blockIdx.x; task < tasks; task += TEAMS * gridDim.x) {
    const u32 first_channel = task % GROUPS * 4 * V, first_row = task / GROUPS * 16 * M + lane / 4;
    typename Stage::template Epilogue<V> epilogues[2 * M];
    Site pooled[2 * M];
    UNROLL for (int row = 0; row < 2 * M; ++row)
      pooled[row] = Domain::pooled_site(call, first_row + 8 * row, first_channel + lane % 4 * 8);

    _Pragma("unroll 1") for (u32 tap = 0; tap < Domain::TAPS; ++tap) {
      // A small tile is about latency, so it asks early for all that its epilogue needs.
      const bool fetches_early = FEW_REGISTERS && member == 0;
      Site at[2 * M] = {};
      UNROLL for (int row = 0; row < 2 * M; ++row) {
        at[row] = Domain::site(pooled[row], tap);
        if (fetches_early) epilogues[row].fetch_tables(call, at[row]);
      }
      Raw<V> raw[2 * M];
      warp_multiply<typename Stage::Conv, M, V, SPLIT, DEPTH>(raw, call, at, first_channel, member, [&] {
        barrier.wait();
        if (fetches_early) UNROLL for (int row = 0; row < 2 * M; ++row) epilogues[row].fetch_tensors(call, at[row]);
      });
      if (member) continue;
      UNROLL for (int row = 0; row < 2 * M; ++row) {
        if (!FEW_REGISTERS) epilogues[row].fetch_tensors(call, at[row]), epilogues[row].fetch_tables(call, at[row]);
        epilogues[row].apply(call, at[row], tap == 0, raw[row]);
      }
    }
    if (member == 0) UNROLL for (int row = 0; row < 2 * M; ++row) epilogues[row].finish(call, pooled[row]);
  }
}

// ---- A stage on wgmma. A persistent block keeps 4 V filters in shared memory, and each of its
// warpgroups gathers 64 windows at a time into registers. Warpgroups overlap one another's loads,
// products and epilogues.

template <Operand KIND, int V, class Format = Signs>
struct WarpgroupSums {
  // Bits take two more groups of columns, all ones, which count each window's set bits. One would
  // do, but the instruction's widths go in steps of 16.
  static constexpr int FILTER_GROUPS = V / 2 * Format::WEIGHT_PLANES, COUNTS = 4 * FILTER_GROUPS;
  static constexpr int GROUPS = FILTER_GROUPS + (KIND == Operand::BINARY ? 2 : 0), STEP_BYTES = GROUPS * 256;
  u32 sums[4 * GROUPS];

  template <int ACCUMULATE>
  INLINE void multiply(const u32 (&a)[4], unsigned long long filters) {
    if constexpr (KIND == Operand::BINARY) wgmma_and<ACCUMULATE>(sums, a, filters);
    else if constexpr (KIND == Operand::UINT8) wgmma_u8_s8<ACCUMULATE>(sums, a, filters);
    else wgmma_bf16<ACCUMULATE>(sums, a, filters);
  }

  INLINE void finish() {
    wgmma_finish();
    UNROLL for (u32& sum : sums) pin(sum);
  }

  // Between a plane of the input and the one below it. If it left out the idle ones, wgmma would run serially.
  INLINE void double_all() {
    UNROLL for (u32& sum : sums) sum *= 2, pin(sum);
  }

  INLINE auto raw(int row) const {
    Raw<V, KIND == Operand::BINARY ? Format::STEP : 1> raw = {};
    UNROLL for (int j = 0; j < 2 * FILTER_GROUPS; ++j) raw.part[j % V] += sums[j / 2 * 4 + 2 * row + j % 2] << j / V;
    if constexpr (KIND == Operand::BINARY) raw.base = Format::LOW * sums[COUNTS + 2 * row];
    return raw;
  }
};

// In shared memory, filters are [step][group of 8][half of the step][filter][4 lanes' words].
template <class Conv, int THREADS, int V>
INLINE void share_filters(uint4* to, const Call& call, u32 first_channel) {
  using Sums = WarpgroupSums<Conv::KIND, V, typename Conv::Format>;
  constexpr u32 PIECES = Conv::BLOCKS * Sums::GROUPS, WARPS = THREADS / 32, BATCH = 8;
  u32* shared = reinterpret_cast<u32*>(to) + threadIdx.x % 32;
  _Pragma("unroll 1") for (u32 first = threadIdx.x % THREADS / 32; first < PIECES; first += BATCH * WARPS) {
    u32 words[BATCH][4];
    UNROLL for (u32 i = 0; i < BATCH; ++i) {
      const u32 piece = first + i * WARPS, block = piece / Sums::GROUPS, group = piece % Sums::GROUPS;
      UNROLL for (u32& word : words[i]) word = ~0u;
      if (piece < PIECES && group < Sums::FILTER_GROUPS)
        Conv::template filter<V / 2>(words[i], call, first_channel, group, block);
    }
    UNROLL for (u32 i = 0; i < BATCH; ++i) {
      const u32 piece = first + i * WARPS, block = piece / Sums::GROUPS, group = piece % Sums::GROUPS;
      UNROLL for (u32 j = 0; j < 4; ++j)
        if (2 * block + j / 2 < Conv::STEPS)
          shared[((2 * block + j / 2) * Sums::GROUPS + group) * 64 + j % 2 * 32] = words[i][j];
    }
  }
  publish_to_tensor_cores();
}

// A thread's two windows, DEPTH blocks of them at a time. Planes follow one another, the highest first.
template <class Conv, int DEPTH>
struct WindowsInRegisters {
  static constexpr u32 BLOCKS = Conv::PLANES * Conv::BLOCKS;
  typename Conv::Window windows[2];
  u32 a[2 * DEPTH * Conv::TERMS][4];  // as the instructions want them

  // If the second is always BELOW the first, they share their address, and the loads of their common rows.
  template <bool BELOW = false>
  INLINE void start(const Call& call, Site first, Site second) {
    windows[0] = Conv::window(call, first);
    windows[1] = BELOW ? Conv::below(windows[0]) : Conv::window(call, second);
    gather(0);
  }

  INLINE void gather(u32 first) {
    UNROLL for (u32 i = 0; i < 2 * DEPTH; ++i) {
      const u32 block = first + i / 2;
      u32 words[Conv::GATHERED] = {};
      if (block < BLOCKS) Conv::gather(words, windows[i % 2], block % Conv::BLOCKS, Conv::PLANES - 1 - block / Conv::BLOCKS);
      UNROLL for (u32 j = 0; j < 4; ++j)
        UNROLL for (u32 term = 0; term < Conv::TERMS; ++term)
          a[(i / 2 * 2 + j / 2) * Conv::TERMS + term][j % 2 * 2 + i % 2] = Conv::operand(words, j, term);
    }
  }
};

// The windows have been started.
template <class Conv, int DEPTH, class Sums>
INLINE void warpgroup_multiply(Sums& sums, WindowsInRegisters<Conv, DEPTH>& windows, const uint4* shared) {
  constexpr u32 TERMS = Conv::TERMS, BLOCKS = Conv::PLANES * Conv::BLOCKS;
  const unsigned long long filters = matrix_descriptor(shared);
  UNROLL for (u32 first = 0; first < BLOCKS; first += DEPTH) {
    const auto step = [&](u32 i) { return (2 * first + i) % (2 * Conv::BLOCKS); };
    const auto exists = [&](u32 i) { return first + i / 2 < BLOCKS && step(i) < Conv::STEPS; };
    if (first) windows.gather(first);
    auto& a = windows.a;
    const auto starts_plane = [&](u32 i) { return Conv::PLANES > 1 && first + i > 0 && exists(i) && step(i) == 0; };
    if (starts_plane(0)) sums.double_all();
    UNROLL for (u32 i = 0; i < 8 * DEPTH * TERMS; ++i)
      if (exists(i / 4 / TERMS)) pin(a[i / 4][i % 4]);
    wgmma_begin();
    UNROLL for (u32 i = 0; i < 2 * DEPTH * TERMS; ++i) {
      if (i > 0 && starts_plane(i)) sums.finish(), sums.double_all(), wgmma_begin();
      if (first + i == 0) sums.template multiply<0>(a[i], filters);
      else if (exists(i / TERMS)) sums.template multiply<1>(a[i], filters + step(i / TERMS) * Sums::STEP_BYTES / 16);
    }
    sums.finish();
  }
}

// The grid is a whole number of blocks for each group of filters.
template <class Stage, int THREADS, int V, int DEPTH, class Barrier>
INLINE void warpgroup_conv(const Call& call, Barrier& barrier) {
  using Domain = typename Stage::Domain;
  using Conv = typename Stage::Conv;
  constexpr u32 GROUPS = (Domain::CHANNELS + 4 * V - 1) / (4 * V);
  const u32 first_channel = blockIdx.x % GROUPS * 4 * V, blocks = gridDim.x / GROUPS;
  const u32 tiles = (call.batch * Domain::PIXELS + 63) / 64;
  // The shuffle tells the compiler that a whole warp takes the same way through the loop.
  const u32 warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  share_filters<Conv, THREADS, V>(shared_memory(), call, first_channel);
  __syncthreads();
  barrier.wait();

  const u32 stride = THREADS / 128 * blocks;
  const auto pooled_site = [&](u32 tile, u32 row) {
    const u32 first_row = (Stage::BACKWARDS ? tiles - 1 - tile : tile) * 64 + threadIdx.x % 128 / 32 * 16;
    return Domain::pooled_site(call, first_row + 8 * row + threadIdx.x % 32 / 4, first_channel + threadIdx.x % 4 * 8);
  };
  _Pragma("unroll 1") for (u32 tile = warpgroup * blocks + blockIdx.x / GROUPS; tile < tiles; tile += stride) {
    typename Stage::template Epilogue<V> epilogues[2];
    const Site pooled[2] = {pooled_site(tile, 0), pooled_site(tile, 1)};

    _Pragma("unroll 1") for (u32 tap = 0; tap < Domain::TAPS; ++tap) {
      const Site at[2] = {Domain::site(pooled[0], tap), Domain::site(pooled[1], tap)};
      UNROLL for (int row = 0; row < 2; ++row) epilogues[row].fetch_tensors(call, at[row]);
      // A long window hides those loads itself, and under a pool, prefetching measured slower.
      if (Domain::TAPS == 1 && V * Conv::STEPS < 256 && tile + stride < tiles)
        UNROLL for (int row = 0; row < 2; ++row)
          epilogues[row].prefetch_tensors(call, Domain::site(pooled_site(tile + stride, row), tap));
      WarpgroupSums<Conv::KIND, V, typename Conv::Format> sums;
      WindowsInRegisters<Conv, DEPTH> windows;
      windows.start(call, at[0], at[1]);
      warpgroup_multiply(sums, windows, shared_memory());
      UNROLL for (int row = 0; row < 2; ++row) {
        epilogues[row].fetch_tables(call, at[row]);
        epilogues[row].apply(call, at[row], tap == 0, sums.raw(row));
      }
    }
    UNROLL for (int row = 0; row < 2; ++row) epilogues[row].finish(call, pooled[row]);
  }
}

// ---- The same in `Pairs`. A tile is 32 of them.

// The pair of a thread's quad in a tile.
INLINE u32 own_pair(u32 tile) { return 32 * tile + threadIdx.x % 128 / 4; }

// How far the windows of a warpgroup's next tile are brought while this one's epilogue runs.
enum class Ahead { NOWHERE, TO_L2, TO_REGISTERS };

template <class Stage, class Windows>
INLINE void start_pair(Windows& windows, const Call& call, u32 pair, u32 channel) {
  using Order = Pairs<typename Stage::Domain>;
  constexpr bool BELOW = Order::HEIGHT % 2 == 0;
  windows.template start<BELOW>(call, Order::site(pair, 0, channel, true), Order::site(pair, 1, channel, true));
}

// `ahead` is a pair of that tile.
template <class Stage, int V, Ahead AHEAD, class Windows>
INLINE void paired_tile(const Call& call, Windows& windows, const uint4* filters, u32 channel, u32 pair, bool live,
                        u32 ahead) {
  using Domain = typename Stage::Domain;
  using Conv = typename Stage::Conv;
  using Order = Pairs<Domain>;
  const Site at[2] = {Order::site(pair, 0, channel, live), Order::site(pair, 1, channel, live)};
  const auto next = [&](u32 row) { return Order::site(ahead, row, channel, live); };
  typename Stage::template Epilogue<V> epilogue, below;
  // Loads are served in order, so they are made in the order in which they are needed.
  if constexpr (AHEAD != Ahead::TO_REGISTERS) start_pair<Stage>(windows, call, pair, channel);
  epilogue.fetch_tensors(call, at[0]), below.fetch_tensors(call, at[1]);
  WarpgroupSums<Conv::KIND, V, typename Conv::Format> sums;
  warpgroup_multiply(sums, windows, filters);
  // Two neighbouring lanes lie in one sector, so they share out the two rows.
  if constexpr (V * Conv::STEPS < 256 || AHEAD == Ahead::TO_REGISTERS) epilogue.prefetch_tensors(call, next(threadIdx.x % 2));
  if constexpr (AHEAD == Ahead::TO_REGISTERS) start_pair<Stage>(windows, call, ahead, channel);
  if constexpr (AHEAD == Ahead::TO_L2) Conv::prefetch(Conv::window(call, next(0)));

  epilogue.fetch_tables(call, at[0]);
  epilogue.apply(call, at[0], true, sums.raw(0));
  if constexpr (Domain::TAPS == 1) epilogue.finish(call, at[0]);
  if (Stage::Borders::class_of(at[1]) != Stage::Borders::class_of(at[0])) epilogue.fetch_border_tables(call, at[1]);
  epilogue.take_tensors(below);
  epilogue.apply(call, at[1], Domain::TAPS == 1, sums.raw(1));
  if constexpr (Domain::TAPS == 1) {
    epilogue.finish(call, at[1]);
  } else {
    epilogue.merge(epilogue, [](u32 word) { return __shfl_xor_sync(~0u, word, 4); }, true);
    epilogue.finish(call, Site{at[0].image, at[0].y / 2, at[0].x / 2, channel, live && pair % 2 == 0});
  }
}

template <class Stage, int THREADS, int V, int DEPTH, Ahead AHEAD, class Barrier>
INLINE void paired_conv(const Call& call, Barrier& barrier) {
  constexpr u32 GROUPS = (Stage::Domain::CHANNELS + 4 * V - 1) / (4 * V);
  const u32 first_channel = blockIdx.x % GROUPS * 4 * V, blocks = gridDim.x / GROUPS;
  const u32 pairs = call.batch * Pairs<typename Stage::Domain>::COUNT, tiles = (pairs + 31) / 32;
  const u32 warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0), stride = THREADS / 128 * blocks;
  share_filters<typename Stage::Conv, THREADS, V>(shared_memory(), call, first_channel);
  __syncthreads();
  barrier.wait();

  const auto pair = [&](u32 tile) { return own_pair(Stage::BACKWARDS ? tiles - 1 - tile : tile); };
  const auto existing = [&](u32 tile) { return min(pair(tile), pairs - 1); };
  const u32 channel = first_channel + threadIdx.x % 4 * 8, first = warpgroup * blocks + blockIdx.x / GROUPS;
  WindowsInRegisters<typename Stage::Conv, DEPTH> windows;
  if constexpr (AHEAD == Ahead::TO_REGISTERS) start_pair<Stage>(windows, call, existing(first), channel);
  _Pragma("unroll 1") for (u32 tile = first; tile < tiles; tile += stride)
    paired_tile<Stage, V, AHEAD>(call, windows, shared_memory(), channel, existing(tile), pair(tile) < pairs,
                                 existing(tile + stride));
}

// ---- The matrix instruction alone, with no loads and no epilogue: the most that a stage could reach.

// Each round, a warp multiplies 32 rows by 64 channels over one step.
template <Operand KIND, int ROUNDS>
INLINE void ceiling(const Call& call) {
  const u32 noise = threadIdx.x * 0x9E3779B9 & 0x3F7F3F7F;  // finite as bfloat16
  u32 total = 0;
  if constexpr (PATH == Path::WGMMA) {
    constexpr int WORDS = WarpgroupSums<KIND, 32>::STEP_BYTES / 4;
    for (int i = threadIdx.x; i < WORDS; i += blockDim.x) reinterpret_cast<u32*>(shared_memory())[i] = noise;
    publish_to_tensor_cores();
    __syncthreads();
    WarpgroupSums<KIND, 32> sums = {};
    u32 a[4] = {noise, noise >> 8, noise >> 16, noise << 8};
    _Pragma("unroll 1") for (int round = 0; round < ROUNDS; round += 16) {
      UNROLL for (u32& word : a) pin(word);
      wgmma_begin();
      UNROLL for (int i = 0; i < 16; ++i) sums.template multiply<1>(a, matrix_descriptor(shared_memory()));
      sums.finish();
    }
    UNROLL for (u32 sum : sums.sums) total ^= sum;
  } else {
    WarpSums<KIND, 2, 8> sums;
    u32 a[2][4], b[8][2];
    UNROLL for (int i = 0; i < 16; ++i) a[i / 4 % 2][i % 4] = b[i / 2][i % 2] = noise + i;
    _Pragma("unroll 1") for (int round = 0; round < ROUNDS; ++round) {
      UNROLL for (int i = 0; i < 16; ++i) pin(a[i / 4 % 2][i % 4]), pin(b[i / 2][i % 2]);
      sums.multiply(a, b);
    }
    UNROLL for (int row = 0; row < 4; ++row) UNROLL for (u32 sum : sums.raw(row).part) total ^= sum;
  }
  if (call.batch) *reinterpret_cast<u32*>(call.pointers[0]) = total;  // never true: it keeps the work alive
}
