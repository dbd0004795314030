// A stage with float or int8 filters. A block holds 4 V filters in shared memory: whole if they fit,
// or else CHUNK steps at a time in two buffers. Its warps gather their windows into registers, one
// pass of DEPTH steps ahead of the products. SPLIT warps share out the steps of the same rows.

template <class Product, int THREADS, int V, u32 CHUNK, u32 CHUNKS>
struct SharedFilters {
  static constexpr u32 STEP_VECTORS = Product::SLICES * 8 * V, CHUNK_VECTORS = CHUNK * STEP_VECTORS;
  static constexpr u32 VECTORS = (CHUNKS > 1 ? 2 : 1) * CHUNK_VECTORS;
  const Call& call;
  const u32 first_channel;
  u32 filling = 0;  // the start of the buffer into which the last copy went

  INLINE void fetch(u32 chunk) {
    Product::template share_filters<THREADS, V, CHUNK>(shared_memory() + filling, call, first_channel, chunk * CHUNK);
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

// Shares GROUPS sets of filters among the blocks. Each calls `work(group, first tile, stride)`.
template <u32 GROUPS, class Work>
INLINE void for_filter_groups(Work work) {
  const u32 blocks_each = max(gridDim.x / GROUPS, 1u);
  _Pragma("unroll 1") for (u32 slot = blockIdx.x; slot < GROUPS * blocks_each; slot += gridDim.x) {
    if (slot != blockIdx.x) __syncthreads();
    work(slot % GROUPS, slot / GROUPS, blocks_each);
  }
}

template <class Stage, int THREADS, int M, int V, int SPLIT, int DEPTH, u32 CHUNK, bool ON_WGMMA, class Barrier>
INLINE void number_product(const Call& call, Barrier& barrier) {
  using Domain = typename Stage::Domain;
  using Product = typename Stage::Product;
  using T = typename Product::Type;
  // Where rows share a column, a thread's two are neighbours, and a warp's first only serves its second.
  constexpr bool SHARING = Domain::SHARED_TAPS > 0;
  constexpr u32 WARP_ROWS = 16 * M - SHARING, ROW_STEP = SHARING ? 1 : 8;
  constexpr u32 TEAMS = THREADS / 32 / SPLIT, ROWS = TEAMS * WARP_ROWS, PASS = SPLIT * DEPTH;
  constexpr u32 PASSES = (Product::STEPS + PASS - 1) / PASS, CHUNKS = (PASSES * PASS + CHUNK - 1) / CHUNK;
  using Filters = SharedFilters<Product, THREADS, V, CHUNK, CHUNKS>;
  // Neighbouring warps take the same steps, as wgmma needs. The shuffle tells the compiler so.
  const u32 member = SPLIT == 1 ? 0 : __shfl_sync(~0u, threadIdx.x / 32 / TEAMS, 0);
  const u32 team = threadIdx.x / 32 % TEAMS, lane = threadIdx.x % 32;
  const u32 my_row = team * WARP_ROWS + (SHARING ? lane / 4 * 2 - 1 : lane / 4);
  const u32 tiles = (call.batch * Domain::PIXELS + ROWS - 1) / ROWS;

  for_filter_groups<(Domain::CHANNELS + 4 * V - 1) / (4 * V)>([&](u32 group, u32 tile, u32 stride) {
    if (tile >= tiles) return;
    const u32 first_channel = group * 4 * V, first_unit = Product::first_unit(first_channel);
    Filters filters{call, first_channel};
    filters.fetch(0);

    Site next[2 * M], corners[2 * M];
    Stored<T, 8> ahead[DEPTH][2 * M];
    const auto locate = [&](u32 tile, u32 tap) {
      const u32 first_row = (Stage::BACKWARDS ? tiles - 1 - tile : tile) * ROWS + my_row;
      UNROLL for (int row = 0; row < 2 * M; ++row) {
        if (tap == 0) next[row] = Domain::pooled_site(call, first_row + ROW_STEP * row, first_channel + lane % 4 * 8);
        if (SHARING && row == 0 && lane < 4) next[row].live = false;
        corners[row] = Product::corner(Domain::site(next[row], tap));
      }
    };
    const auto gather = [&](u32 pass) {
      UNROLL for (int i = 0; i < DEPTH * 2 * M; ++i)
        Product::gather(ahead[i / (2 * M)][i % (2 * M)], call, corners[i % (2 * M)], first_unit,
                        pass * PASS + i / (2 * M) * SPLIT + member);
    };
    locate(tile, 0);
    barrier.wait();
    gather(0);
    const uint4* chunk = CHUNKS == 1 ? filters.turn_to(0) : nullptr;

    _Pragma("unroll 1") for (; tile < tiles; tile += stride) {
      typename Stage::template Epilogue<V> epilogues[2 * M];
      Site pooled[2 * M];
      UNROLL for (int row = 0; row < 2 * M; ++row) pooled[row] = next[row];
      _Pragma("unroll 1") for (u32 tap = 0; tap < Domain::TAPS; ++tap) {
        // A narrow tile has the registers to ask early for all that its epilogue needs.
        constexpr bool EARLY = M * V <= 8;
        const auto fetch = [&](int row) {
          const Site at = Domain::site(pooled[row], tap);
          epilogues[row].fetch_tensors(call, at), epilogues[row].fetch_tables(call, at);
        };
        if (EARLY && member == 0) UNROLL for (int row = 0; row < 2 * M; ++row) fetch(row);

        NumberSums<T, Product::SLICES, M, V, DEPTH, ON_WGMMA> sums;
        _Pragma("unroll 1") for (u32 pass = 0; pass < PASSES; ++pass) {
          sums.take(ahead);
          const bool last = pass + 1 == PASSES, last_tap = tap + 1 == Domain::TAPS;
          if (last) locate(last_tap ? tile + stride : tile, last_tap ? 0 : tap + 1);
          if (!last || !last_tap || tile + stride < tiles) gather(last ? 0 : pass + 1);
          const u32 step = CHUNKS > 1 ? pass * PASS % CHUNK : pass * PASS;
          if (CHUNKS > 1 && step == 0) chunk = filters.turn_to(pass * PASS / CHUNK);
          sums.multiply(chunk + (step + member) * Filters::STEP_VECTORS, SPLIT * Filters::STEP_VECTORS);
        }
        Raw<V> raw[2 * M];
        UNROLL for (int row = 0; row < 2 * M; ++row) raw[row] = sums.raw(row);
        if constexpr (SPLIT > 1)
          reduce_team<(Product::SLICES > 1), SPLIT>(raw, shared_memory() + Filters::VECTORS, team, member);
        if (member) continue;
        UNROLL for (int row = 0; row < 2 * M; ++row) {
          if (!EARLY) fetch(row);
          epilogues[row].apply(call, Domain::site(pooled[row], tap), tap == 0, raw[row]);
        }
        if (SHARING && tap + 1 == Domain::SHARED_TAPS) {
          const auto first = epilogues[0];
          epilogues[0].merge(epilogues[1], [&](u32 word) { return __shfl_sync(~0u, word, (lane - 4) % 32); }, pooled[0].x);
          epilogues[1].merge(first, [](u32 word) { return word; }, pooled[1].x);
        }
      }
      if (member == 0) UNROLL for (int row = 0; row < 2 * M; ++row) epilogues[row].finish(call, pooled[row]);
    }
    finish_copies();
  });
}
