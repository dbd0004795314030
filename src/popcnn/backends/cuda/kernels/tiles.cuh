// What the stages' kernels share: where a tile's rows lie, and how threads work together.

// ---- From a row of the matrix product to the pixels and filters that it multiplies.

template <u32 SIZE_, u32 STRIDE_, u32 PAD_, u32 DILATION_>
struct Slide {
  static constexpr u32 SIZE = SIZE_, STRIDE = STRIDE_, PAD = PAD_, DILATION = DILATION_;
};

// One axis of a stage's map, and the pool that slides along it.
template <u32 LENGTH_, u32 POOLED_, class Pool>
struct Axis {
  static constexpr u32 LENGTH = LENGTH_, POOLED = POOLED_, STRIDE = Pool::STRIDE;
  static constexpr u32 TAPS = Pool::SIZE < LENGTH ? Pool::SIZE : LENGTH;
  static constexpr bool ALL_INSIDE = Pool::PAD == 0 && (POOLED - 1) * Pool::STRIDE + Pool::SIZE <= LENGTH;

  static INLINE u32 taps_inside(u32 pooled) {
    const int start = pooled * Pool::STRIDE - Pool::PAD;
    return ALL_INSIDE ? TAPS : min(start + int(Pool::SIZE), int(LENGTH)) - max(start, 0);
  }

  // A tap outside the map repeats one inside, which changes no maximum.
  static INLINE u32 position(u32 pooled, u32 tap) {
    if constexpr (ALL_INSIDE) return pooled * Pool::STRIDE + tap;
    const int start = pooled * Pool::STRIDE - Pool::PAD;
    return min(max(start, 0) + int(tap), min(start + int(Pool::SIZE), int(LENGTH)) - 1);
  }
};

// A row is one pooled pixel of one image. Its thread visits the pool's taps in turn, so a pool of
// any size needs no exchange between threads, and a map of any size fills whole tiles.
template <u32 C, class Y_, class X_>
struct Domain {
  using Y = Y_;
  using X = X_;
  static constexpr u32 CHANNELS = C, PIXELS = Y::POOLED * X::POOLED, TAPS = Y::TAPS * X::TAPS;
  static constexpr u32 SHARED_TAPS = 0;

  static INLINE Site pooled_site(const Call& call, u32 row, u32 channel) {
    const u32 rows = call.batch * PIXELS, inside = min(row, rows - 1), line = inside / X::POOLED;
    return {line / Y::POOLED, line % Y::POOLED, inside % X::POOLED, channel, row < rows};
  }

  static INLINE float cells(Site pooled) { return Y::taps_inside(pooled.y) * X::taps_inside(pooled.x); }

  static INLINE Site site(Site at, u32 tap) {
    at.repeated = (!Y::ALL_INSIDE && tap / X::TAPS >= Y::taps_inside(at.y)) ||
                  (!X::ALL_INSIDE && tap % X::TAPS >= X::taps_inside(at.x));
    at.y = Y::position(at.y, tap / X::TAPS), at.x = X::position(at.x, tap % X::TAPS);
    return at;
  }
};

// For a pool whose window starts on the last column of its left neighbour's, as 3x3 does with stride 2
// and padding 1. A row visits only its own columns, the last one first, and after that one takes in
// what its neighbour has found there.
template <class Plain>
struct SharingColumns : Plain {
  using Y = typename Plain::Y;
  using X = typename Plain::X;
  static constexpr u32 TAPS = Y::TAPS * X::STRIDE, SHARED_TAPS = Y::TAPS;

  static INLINE Site site(Site at, u32 tap) {
    const u32 column = (at.x + 1) * X::STRIDE - 1 - tap / Y::TAPS;
    at.repeated = tap % Y::TAPS >= Y::taps_inside(at.y) || column >= X::LENGTH;
    at.y = Y::position(at.y, tap % Y::TAPS), at.x = min(column, X::LENGTH - 1);
    return at;
  }
};

// Another order: a thread's two rows are a pixel and the one below it, which share their address
// arithmetic and nearly always their border class. Pairs are numbered along lines, through all images.
//
//     0 1 2 3     A 2x2 pool is then a thread's pair and that of the next quad.
//     0 1 2 3
//     4 5 6 7
//     4 5 6 7
template <class Domain>
struct Pairs {
  static constexpr u32 HEIGHT = Domain::Y::LENGTH, WIDTH = Domain::X::LENGTH;
  static constexpr u32 LINES = (HEIGHT + 1) / 2, COUNT = LINES * WIDTH;

  static INLINE Site site(u32 pair, u32 row, u32 channel, bool live) {
    const u32 line = pair / WIDTH, y = line % LINES * 2 + row;
    const bool inside = HEIGHT % 2 == 0 || y < HEIGHT;
    return {line / LINES, inside ? y : HEIGHT - 1, pair % WIDTH, channel, live && inside, false, pair};
  }
};

// See plan/raw_sums.py.
template <u32 FIRST_INNER, u32 LAST_INNER, u32 COUNT_>
struct Classes {
  static constexpr u32 COUNT = COUNT_;
  static INLINE u32 of(u32 position) {
    return COUNT == 1 ? 0 : min(position, FIRST_INNER) + max(position, LAST_INNER) - LAST_INNER;
  }
};

template <class Rows, class Columns>
struct Borders {
  static INLINE u32 class_of(Site at) { return Rows::of(at.y) * Columns::COUNT + Columns::of(at.x); }
};

template <class Source_, class Y_, class X_>
struct Sliding {
  using Source = Source_;
  using Y = Y_;
  using X = X_;

  // Where a window starts, which may lie before the map.
  static INLINE Site corner(Site at) { return {at.image, at.y * Y::STRIDE - Y::PAD, at.x * X::STRIDE - X::PAD}; }

  static INLINE Site tap(Site corner, u32 row, u32 column, u32 channel) {
    return {corner.image, corner.y + row * Y::DILATION, corner.x + column * X::DILATION, channel};
  }

  static INLINE bool holds(Site tap) { return tap.y < Source::HEIGHT && tap.x < Source::WIDTH; }
};

// ---- The target's instructions.

enum class Path { WGMMA, MMA, XOR, INT8, POPC };
constexpr Path PATH = Path(PATH_NUMBER);
constexpr bool TURING = PATH == Path::XOR || ARCHITECTURE < 80;

INLINE void multiply_int8(u32 (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  if constexpr (!TURING) mma_u8_s8(d, a, b);
  else UNROLL for (int i = 0; i < 4; ++i) mma_8x8_u8_s8(d[i % 2 * 2], d[i % 2 * 2 + 1], a[i], b[i / 2]);
}

// ---- Sharing out work.

// Shares GROUPS sets of filters among the blocks. Each calls `work(group, first tile, stride)`.
template <u32 GROUPS, class Work>
INLINE void for_filter_groups(Work work) {
  const u32 blocks_each = max(gridDim.x / GROUPS, 1u);
  _Pragma("unroll 1") for (u32 slot = blockIdx.x; slot < GROUPS * blocks_each; slot += gridDim.x) {
    if (slot != blockIdx.x) __syncthreads();
    work(slot % GROUPS, slot / GROUPS, blocks_each);
  }
}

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

// ---- What a step waits on before it touches a tensor. Only its first `wait` waits.

// Each step is a kernel of its own.
struct KernelBoundary {
  bool pending = true;

  INLINE KernelBoundary() { release_next_kernel(); }

  INLINE void wait() {
    if (pending) await_previous_kernel();
    pending = false;
  }
};

// All steps in one cooperative launch. Each barrier adds exactly ROUND to a counter, so the counter
// is never reset and may wrap.
struct GridBarrier {
  static constexpr u32 ROUND = 1 << 16;
  u32* counter;
  u32 target = 0;
  bool pending = false;

  INLINE GridBarrier(const Call& call) : counter(reinterpret_cast<u32*>(call.pointers[1])) {
    if (threadIdx.x == 0) target = load_relaxed(counter);
  }

  INLINE void arrive() {
    wait();  // for the warps that had no task
    __syncthreads();
    target = (target & -ROUND) + ROUND;
    if (threadIdx.x == 0) add_release(counter, blockIdx.x ? 1 : ROUND + 1 - gridDim.x);
    pending = true;
  }

  // Warps get here from different places in the code, which __syncthreads does not allow.
  INLINE void wait() {
    if (!pending) return;
    pending = false;
    if (threadIdx.x == 0) {
      while (int(load_relaxed(counter) - target) < 0) {}
      load_acquire(counter);
    }
    sync_team(15, blockDim.x);
  }
};
