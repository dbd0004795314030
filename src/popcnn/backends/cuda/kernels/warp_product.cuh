// A stage in which warps work alone, with both operands straight from the caches. It needs no
// set-up, so it serves the single launch, every GPU without wgmma, and filters too large for it.

// Adds the sums of a team of SPLIT warps into those of its first.
template <bool FLOATS, int SPLIT, int ROWS, int V>
INLINE void reduce_team(Raw<V> (&raw)[ROWS], uint4* scratch, u32 team, u32 member) {
  constexpr int VECTORS = ROWS * V / 4;
  char* mine = reinterpret_cast<char*>(scratch + (team * SPLIT + member) * VECTORS * 32 + threadIdx.x % 32);
  if (member)
    UNROLL for (int i = 0; i < VECTORS; ++i) store_words<4>(mine + i * 512, &raw[4 * i / V].part[4 * i % V]);
  sync_team(1 + team, 32 * SPLIT);
  if (member == 0) {
    UNROLL for (int i = VECTORS; i < SPLIT * VECTORS; ++i) {
      u32 others[4];
      load_words<4>(others, mine + i * 512);
      UNROLL for (int j = 0; j < 4; ++j) {
        u32& sum = raw[4 * i / V % ROWS].part[4 * i % V + j];
        if constexpr (!FLOATS) sum += others[j];
        else sum = __float_as_uint(__uint_as_float(sum) + __uint_as_float(others[j]));
      }
    }
  }
  sync_team(1 + team, 32 * SPLIT);
}

// Every SPLIT-th block of the windows, from `member` on. DEPTH blocks are in flight at once.
// `ready` is called between the first loads of filters and the first of pixels.
template <class Product, int M, int V, int SPLIT, int DEPTH, class Ready>
INLINE void warp_multiply(Raw<V> (&raw)[2 * M], const Call& call, const Site (&at)[2 * M], u32 first_channel,
                          u32 member, Ready ready) {
  constexpr int N = V / 2, ROUNDS = (Product::BLOCKS + SPLIT - 1) / SPLIT;
  constexpr int PASSES = (ROUNDS + DEPTH - 1) / DEPTH, UNROLLED = SPLIT == 1 && ROUNDS <= 9 ? PASSES : 1;
  WarpSums<Product::KIND, M, N> sums;
  typename Product::Window windows[2 * M];
  UNROLL for (int row = 0; row < 2 * M; ++row) windows[row] = Product::window(call, at[row]);
  // Or the compiler would hoist all filters out of the loop over a pool's taps, and spill them.
  if constexpr (PASSES > 1) pin(first_channel);

#pragma unroll UNROLLED
  for (int pass = 0; pass < PASSES; ++pass) {
    u32 pixels[DEPTH][2 * M][4], filters[DEPTH][N][4];
    const auto block = [&](int d) { return (pass * DEPTH + d) * SPLIT + member; };
    UNROLL for (int i = 0; i < DEPTH * N; ++i)
      Product::filter(filters[i / N][i % N], call, first_channel, i % N, min(block(i / N), Product::BLOCKS - 1));
    if (pass == 0) ready();
    UNROLL for (int i = 0; i < DEPTH * 2 * M; ++i)
      Product::gather(pixels[i / (2 * M)][i % (2 * M)], windows[i % (2 * M)], block(i / (2 * M)));
    UNROLL for (int step = 0; step < 2 * DEPTH; ++step) {
      if (UNROLLED == PASSES && SPLIT == 1 && 2 * pass * DEPTH + step >= Product::STEPS) break;
      const int d = step / 2, word = step % 2 * 2;
      u32 a[M][4], b[N][2];
      UNROLL for (int i = 0; i < 4 * M; ++i) a[i / 4][i % 4] = pixels[d][i / 4 * 2 + i % 2][word + i % 4 / 2];
      UNROLL for (int i = 0; i < 2 * N; ++i) b[i / 2][i % 2] = filters[d][i / 2][word + i % 2];
      sums.multiply(a, b);
    }
  }
  UNROLL for (int row = 0; row < 2 * M; ++row) raw[row] = sums.raw(row);
  if constexpr (SPLIT > 1)
    reduce_team<Product::KIND == Operand::FLOAT, SPLIT>(raw, shared_memory(), threadIdx.x / 32 / SPLIT, member);
}

// A task is 16 M rows by 4 V channels. Tasks go to different blocks first, to use every SM.
template <class Stage, int THREADS, int M, int V, int SPLIT, int DEPTH, class Barrier>
INLINE void warp_product(const Call& call, Barrier& barrier) {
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
      warp_multiply<typename Stage::Product, M, V, SPLIT, DEPTH>(raw, call, at, first_channel, member, [&] {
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
