// A stage on wgmma. A persistent block keeps 4 V filters in shared memory, and each of its
// warpgroups gathers 64 windows at a time into registers. Warpgroups overlap one another's loads,
// products and epilogues.

template <Operand KIND, int V>
struct WarpgroupSums {
  // Bits take two more groups of columns, all ones, which count each window's set bits. One would
  // do, but the instruction's widths go in steps of 16.
  static constexpr int GROUPS = V / 2 + (KIND == Operand::BITS ? 2 : 0), STEP_BYTES = GROUPS * 256;
  u32 sums[4 * GROUPS];

  template <int ACCUMULATE>
  INLINE void multiply(const u32 (&a)[4], unsigned long long filters) {
    if constexpr (KIND == Operand::BITS) wgmma_and<ACCUMULATE>(sums, a, filters);
    else if constexpr (KIND == Operand::PIXELS) wgmma_u8_s8<ACCUMULATE>(sums, a, filters);
    else wgmma_bf16<ACCUMULATE>(sums, a, filters);
  }

  INLINE void finish() {
    wgmma_finish();
    UNROLL for (u32& sum : sums) pin(sum);
  }

  INLINE auto raw(int row) const {
    Raw<V, KIND == Operand::BITS ? 2 : 1> raw;
    UNROLL for (int j = 0; j < V; ++j) raw.part[j] = sums[j / 2 * 4 + 2 * row + j % 2];
    if constexpr (KIND == Operand::BITS) raw.base = -sums[2 * V + 2 * row];
    return raw;
  }
};

// In shared memory, filters are [step][group of 8][half of the step][filter][4 lanes' words].
template <class Product, int THREADS, int V>
INLINE void share_filters(const Call& call, u32 first_channel) {
  using Sums = WarpgroupSums<Product::KIND, V>;
  constexpr u32 PIECES = Product::BLOCKS * Sums::GROUPS, WARPS = THREADS / 32, BATCH = 8;
  u32* shared = reinterpret_cast<u32*>(shared_memory()) + threadIdx.x % 32;
  _Pragma("unroll 1") for (u32 first = threadIdx.x / 32; first < PIECES; first += BATCH * WARPS) {
    u32 words[BATCH][4];
    UNROLL for (u32 i = 0; i < BATCH; ++i) {
      const u32 piece = first + i * WARPS, block = piece / Sums::GROUPS, group = piece % Sums::GROUPS;
      UNROLL for (u32& word : words[i]) word = ~0u;
      if (piece < PIECES && group < V / 2) Product::filter(words[i], call, first_channel, group, block);
    }
    UNROLL for (u32 i = 0; i < BATCH; ++i) {
      const u32 piece = first + i * WARPS, block = piece / Sums::GROUPS, group = piece % Sums::GROUPS;
      UNROLL for (u32 j = 0; j < 4; ++j)
        if (piece < PIECES) shared[((2 * block + j / 2) * Sums::GROUPS + group) * 64 + j % 2 * 32] = words[i][j];
    }
  }
  publish_to_tensor_cores();
  __syncthreads();
}

// DEPTH blocks of the windows are in registers at once.
template <class Product, int DEPTH, class Sums>
INLINE void warpgroup_multiply(Sums& sums, const Call& call, const Site (&at)[2]) {
  const typename Product::Window windows[2] = {Product::window(call, at[0]), Product::window(call, at[1])};
  const unsigned long long filters = matrix_descriptor(shared_memory());
  UNROLL for (u32 first = 0; first < Product::BLOCKS; first += DEPTH) {
    u32 a[2 * DEPTH][4];
    UNROLL for (u32 i = 0; i < 2 * DEPTH; ++i) {
      u32 words[4];
      Product::gather(words, windows[i % 2], first + i / 2);
      UNROLL for (u32 j = 0; j < 4; ++j) a[i / 2 * 2 + j / 2][j % 2 * 2 + i % 2] = words[j];
    }
    UNROLL for (u32 i = 0; i < 8 * DEPTH; ++i)
      if (2 * first + i / 4 < Product::STEPS) pin(a[i / 4][i % 4]);
    wgmma_begin();
    UNROLL for (u32 i = 0; i < 2 * DEPTH; ++i) {
      const u32 step = 2 * first + i;
      if (step == 0) sums.template multiply<0>(a[i], filters);
      else if (step < Product::STEPS) sums.template multiply<1>(a[i], filters + step * Sums::STEP_BYTES / 16);
    }
    sums.finish();
  }
}

// The grid is a whole number of blocks for each group of filters.
template <class Stage, int THREADS, int V, int DEPTH, class Barrier>
INLINE void warpgroup_product(const Call& call, Barrier& barrier) {
  using Domain = typename Stage::Domain;
  using Product = typename Stage::Product;
  constexpr u32 GROUPS = (Domain::CHANNELS + 4 * V - 1) / (4 * V);
  const u32 first_channel = blockIdx.x % GROUPS * 4 * V, blocks = gridDim.x / GROUPS;
  const u32 tiles = (call.batch * Domain::PIXELS + 63) / 64;
  // The shuffle tells the compiler that a whole warp takes the same way through the loop.
  const u32 warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);
  share_filters<Product, THREADS, V>(call, first_channel);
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
      // A long product hides those loads itself, and under a pool, prefetching measured slower.
      if (Domain::TAPS == 1 && V * Product::STEPS < 256 && tile + stride < tiles)
        UNROLL for (int row = 0; row < 2; ++row)
          epilogues[row].prefetch_tensors(call, Domain::site(pooled_site(tile + stride, row), tap));
      WarpgroupSums<Product::KIND, V> sums;
      warpgroup_multiply<Product, DEPTH>(sums, call, at);
      UNROLL for (int row = 0; row < 2; ++row) {
        epilogues[row].fetch_tables(call, at[row]);
        epilogues[row].apply(call, at[row], tap == 0, sums.raw(row));
      }
    }
    UNROLL for (int row = 0; row < 2; ++row) epilogues[row].finish(call, pooled[row]);
  }
}
