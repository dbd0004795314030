// Several binary stages in one kernel, with the tensors between them in shared memory.
// codegen/chains.py has the diagram, and picks the lags and the offsets.

// A stage of a chain. It runs LAG pairs behind the first, and its filters start at byte FILTERS.
template <class Stage, u32 LAG_, u32 FILTERS, int V, int DEPTH>
struct Link {
  using Conv = typename Stage::Conv;
  static constexpr u32 LAG = LAG_, PAIRS = Pairs<typename Stage::Domain>::COUNT;
  static constexpr u32 GROUP_BYTES = Conv::STEPS * WarpgroupSums<Conv::KIND, V>::STEP_BYTES;

  static INLINE uint4* filters(u32 group) { return shared_memory() + (FILTERS + group * GROUP_BYTES) / 16; }

  template <int THREADS>
  static INLINE void share(const Call& call, u32 group) {
    share_filters<Conv, THREADS, V>(filters(group), call, group * 4 * V);
  }

  // The block has `count` pairs, from `first` on. A warpgroup's next tile is `stride` pairs ahead.
  static INLINE void run(const Call& call, u32 group, u32 tile, u32 first, u32 count, u32 stride) {
    if (32 * tile + 32 <= LAG || 32 * tile >= count + LAG) return;
    const u32 pair = own_pair(tile) - LAG;
    WindowsInRegisters<Conv, DEPTH> windows;
    paired_tile<Stage, V, Ahead::TO_L2>(call, windows, filters(group), group * 4 * V + threadIdx.x % 4 * 8,
                                        first + min(pair, count - 1), pair < count, first + min(pair + stride, count - 1));
  }
};

// A block takes whole images. Its TEAMS take tiles in turn, each through all the stages, with a
// warpgroup for each of GROUPS sets of filters.
//
// A tile needs only what earlier tiles, and itself, left in the stage before. So each team has a
// barrier for each stage, at which it waits for its own warps, and for the tile before to have
// started that stage. Teams drift apart, and one's products overlap another's epilogue.
//
// Shared memory starts with the barriers, and the haloed maps follow up to byte MAPS_END.
template <int TEAMS, int GROUPS, u32 MAPS_END, class... Links, class Barrier>
INLINE void chain(const Call& call, Barrier& barrier) {
  constexpr u32 STAGES = sizeof...(Links), THREADS = 128 * TEAMS * GROUPS;
  constexpr u32 PAIRS = (Links::PAIRS, ...), LAG = (Links::LAG, ...);  // the last one's
  const u32 warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0), team = warpgroup % TEAMS, group = warpgroup / TEAMS;
  uint2* const barriers = reinterpret_cast<uint2*>(shared_memory());

  for (u32 i = (TEAMS * STAGES + 1) / 2 + threadIdx.x; i < MAPS_END / 16; i += THREADS) shared_memory()[i] = {};
  if (threadIdx.x < TEAMS * STAGES) {
    mbarrier_init(barriers + threadIdx.x, 4 * GROUPS + 1);
    if (threadIdx.x < STAGES) mbarrier_arrive(barriers + threadIdx.x);  // no tile comes before the first
  }
  (Links::template share<128 * TEAMS>(call, group), ...);
  __syncthreads();
  barrier.wait();

  const u32 share = (call.batch + gridDim.x - 1) / gridDim.x, first_image = blockIdx.x * share;
  const u32 first = first_image * PAIRS, count = min(share, call.batch - first_image) * PAIRS;
  _Pragma("unroll 1") for (u32 tile = team, parity = 0; 32 * tile < count + LAG; tile += TEAMS, parity ^= 1) {
    uint2 *mine = barriers + team * STAGES, *next = barriers + (team + 1) % TEAMS * STAGES;
    const auto enter_stage = [&] {
      __syncwarp();
      if (threadIdx.x % 32 == 0) mbarrier_arrive(mine);
      mbarrier_wait(mine++, parity);
      if (threadIdx.x == 128 * team) mbarrier_arrive(next);
      ++next;
    };
    ((enter_stage(), Links::run(call, group, tile, first, count, 32 * TEAMS)), ...);
  }
}
