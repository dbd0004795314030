// Which elements a thread has, and how a block combines its threads' values.
//
// The layout is that of a tensor core's sums, so a product feeds the instructions after it from
// registers. Lane 4g + t has WIDTH neighbouring channels of pixel g, in each of ROWS rows:
//
//              t = 0    t = 1    t = 2    t = 3
//   row 0     [WIDTH]  [WIDTH]  [WIDTH]  [WIDTH]   x 8 pixels
//   row 1     ...
//
// A block's warps have the same channels, and pixels that follow one another.

constexpr int WARPS = THREADS / 32;

INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return threadIdx.x / 32; }
INLINE char* shared_bytes(int offset) { return reinterpret_cast<char*>(shared_memory()) + offset; }

template <int PIXELS, int CHANNELS_, int WIDTH_, int ROWS_>
struct Tile {
  static constexpr int CHANNELS = CHANNELS_, WIDTH = WIDTH_, ROWS = ROWS_;
  static constexpr int ACROSS = CHANNELS / (4 * WIDTH), BLOCK_PIXELS = WARPS * 8 * ROWS;
  int block_channel, channel, first_pixel;

  INLINE explicit Tile(u32 block)
      : block_channel(block % ACROSS * 4 * WIDTH),
        channel(block_channel + lane() % 4 * WIDTH),
        first_pixel(block / ACROSS * BLOCK_PIXELS + warp() * 8 * ROWS + lane() / 4) {}

  INLINE bool has(int row) const { return PIXELS % BLOCK_PIXELS == 0 || first_pixel + 8 * row < PIXELS; }

  // A row past the end repeats the last pixel, so that it can be loaded.
  INLINE int pixel(int row) const { return has(row) ? first_pixel + 8 * row : PIXELS - 1; }

  template <class T>
  INLINE Vector<T, WIDTH>& vector(char* slot, int pixel = 0) const {
    return reinterpret_cast<Vector<T, WIDTH>&>(at<T>(slot, u32(pixel * CHANNELS + channel)));
  }
};

template <class T, class Tile>
struct Rows {
  Vector<T, Tile::WIDTH> rows[Tile::ROWS];

  INLINE Rows(const Tile& tile, char* slot) {
#pragma unroll
    for (int row = 0; row < Tile::ROWS; ++row) rows[row] = tile.template vector<T>(slot, tile.pixel(row));
  }
};

struct Sum {
  template <class T> INLINE static T fold(T a, T b) { return a + b; }
  INLINE static void fold_into(i64* total, i64 x) { atomicAdd(reinterpret_cast<u64*>(total), u64(x)); }
};

struct Maximum {
  template <class T> INLINE static T fold(T a, T b) { return max(a, b); }
  INLINE static void fold_into(i64* total, i64 x) { atomicMax(total, x); }
};

INLINE i32 from_lane(i32 x, int distance) { return __shfl_xor_sync(ALL_LANES, u32(x), distance); }

INLINE i64 from_lane(i64 x, int distance) {
  return u64(from_lane(i32(x >> 32), distance)) << 32 | u32(from_lane(i32(x), distance));
}

template <class Fold, class T>
INLINE T over_warp(Fold, T x) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) x = Fold::fold(x, from_lane(x, distance));
  return x;
}

INLINE i32 over_warp(Maximum, i32 x) { return max_over_warp(x); }

template <int CHANNELS, class Compute>
INLINE auto largest_of_own(Compute compute) {
  decltype(compute(0)) most = 0;
  for (int channel = threadIdx.x; channel < CHANNELS; channel += THREADS) most = max(most, compute(channel));
  return most;
}

// Over the block's first LEADERS threads. It has a value for each of their warps at `offset`.
template <int LEADERS, class T>
INLINE T largest(T x, int offset) {
  x = over_warp(Maximum(), x);
  if constexpr (LEADERS > 32) {
    if (lane() == 0) at<T>(shared_bytes(offset), warp()) = x;
    sync_team(1, THREADS);
#pragma unroll
    for (int other = 0; other < LEADERS / 32; ++other) x = max(x, at<T>(shared_bytes(offset), other));
  }
  return x;
}

// A thread's part of a total: one value, or one for each of its channels. A block's warps `park`
// theirs in shared memory, and after a barrier one of them makes the block's `deposit`.
template <class Fold, class T, int COUNT, int OFFSET>
struct Total {
  static constexpr int PARKED = COUNT == 1 ? 1 : 4 * COUNT;
  T values[COUNT] = {};

  INLINE void fold(int j, T x) { values[j % COUNT] = Fold::fold(values[j % COUNT], x); }

  INLINE void park() {
    if constexpr (COUNT == 1) {
      const T all = over_warp(Fold(), values[0]);
      if (lane() == 0) at<T>(shared_bytes(OFFSET), warp()) = all;
    } else {
      // In each round, two lanes trade halves, until lane 4g + t has channel g % COUNT of t's.
      if constexpr (COUNT == 8) trade<4>();
      trade<2>(), trade<1>();
      if constexpr (COUNT == 4) fold(0, from_lane(values[0], 16));
      if (lane() < PARKED) at<T>(shared_bytes(OFFSET), warp() * PARKED + lane() % 4 * COUNT + lane() / 4) = values[0];
    }
  }

  INLINE void deposit(int depositor, char* slot, int block_channel) const {
    if (warp() != depositor % WARPS || lane() >= PARKED) return;
    i64 all = 0;
#pragma unroll
    for (int other = 0; other < WARPS; ++other)
      all = Fold::fold(all, i64(at<T>(shared_bytes(OFFSET), other * PARKED + lane())));
    Fold::fold_into(&at<i64>(slot, COUNT == 1 ? 0 : block_channel + lane()), all);
  }

  template <int HALF>
  INLINE void trade() {
    const bool is_upper = lane() & 4 * HALF;
#pragma unroll
    for (int j = 0; j < HALF; ++j) {
      const T low = values[j], high = values[j + HALF];
      values[j] = Fold::fold(is_upper ? high : low, from_lane(is_upper ? low : high, 4 * HALF));
    }
  }
};
