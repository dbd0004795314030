// What the trainer's generated kernels call. codegen.py puts ptx.cuh and THREADS before it.

// ---- Integer arithmetic that wraps, and one thread's neighbouring channels.

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u64 = unsigned long long;

constexpr u32 ALL_LANES = ~0u;

template <int SLOTS>
struct Call {
  char* slots[SLOTS];
};

// Signed overflow is undefined, so what may wrap is computed unsigned.
INLINE u32 bits(i32 x) { return x; }
INLINE u64 bits(i64 x) { return x; }
template <class T> INLINE T add(T a, T b) { return bits(a) + bits(b); }
INLINE i64 subtract(i64 a, i64 b) { return bits(a) - bits(b); }
template <class T> INLINE T multiply(T a, T b) { return bits(a) * bits(b); }
template <class T> INLINE T divide(T a, T b) { return bits(a) / bits(b); }
template <class T> INLINE T absolute(T a) { return a < 0 ? -bits(a) : bits(a); }
INLINE i32 bit_length(i32 x) { return 32 - __clz(x); }
INLINE i32 bit_length(i64 x) { return 64 - __clzll(x); }

template <class T>
INLINE T& at(char* slot, i64 index) {
  return reinterpret_cast<T*>(slot)[index];
}

// Held as words, which keeps the compiler from loading and storing narrow values one by one.
template <class T, int WIDTH>
struct alignas(WIDTH * sizeof(T) < 16 ? WIDTH * sizeof(T) : 16) Vector {
  u32 words[WIDTH * sizeof(T) / 4];

  INLINE auto operator[](int j) const {
    if constexpr (sizeof(T) == 8) return i64(u64(words[2 * j + 1]) << 32 | words[2 * j]);
    else return i32(T(words[j * sizeof(T) / 4] >> j * sizeof(T) % 4 * 8));
  }

  template <class Wide>
  INLINE static Vector pack(const Wide (&values)[WIDTH]) {
    Vector vector;
    UNROLL for (int i = 0; i < WIDTH * int(sizeof(T)) / 4; ++i) {
      const Wide* v = values + i * 4 / sizeof(T);
      if constexpr (sizeof(T) == 8) vector.words[i] = i64(*v) >> i % 2 * 32;
      if constexpr (sizeof(T) == 4) vector.words[i] = *v;
      if constexpr (sizeof(T) == 2) vector.words[i] = __byte_perm(v[0], v[1], 0x5410);
      if constexpr (sizeof(T) == 1)
        vector.words[i] = __byte_perm(__byte_perm(v[0], v[1], 0x40), __byte_perm(v[2], v[3], 0x40), 0x5410);
    }
    return vector;
  }
};

// ---- Which elements a thread has, and how a block combines its threads' values.
//
// The layout is that of a tensor core's sums, so a convolution feeds the instructions after it from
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
    UNROLL for (int row = 0; row < Tile::ROWS; ++row) rows[row] = tile.template vector<T>(slot, tile.pixel(row));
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
  UNROLL for (int distance = 16; distance; distance /= 2) x = Fold::fold(x, from_lane(x, distance));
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
    UNROLL for (int other = 0; other < LEADERS / 32; ++other) x = max(x, at<T>(shared_bytes(offset), other));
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
    UNROLL for (int other = 0; other < WARPS; ++other)
      all = Fold::fold(all, i64(at<T>(shared_bytes(OFFSET), other * PARKED + lane())));
    Fold::fold_into(&at<i64>(slot, COUNT == 1 ? 0 : block_channel + lane()), all);
  }

  template <int HALF>
  INLINE void trade() {
    const bool is_upper = lane() & 4 * HALF;
    UNROLL for (int j = 0; j < HALF; ++j) {
      const T low = values[j], high = values[j + HALF];
      values[j] = Fold::fold(is_upper ? high : low, from_lane(is_upper ? low : high, 4 * HALF));
    }
  }
};

// ---- A convolution's three products on int8 tensor cores. Operands go from L1 straight to registers.
//
// The order of a sum's terms is free as long as both operands share it. So a lane loads whole
// pieces of memory, and never the words that the instruction's own order would give it.

INLINE void mma_s8_s8(u32 (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  if constexpr (ARCHITECTURE >= 80) mma_16x8_s8_s8(d, a, b);
  else UNROLL for (int i = 0; i < 4; ++i) mma_8x8_s8_s8(d[i % 2 * 2], d[i % 2 * 2 + 1], a[i], b[i / 2]);
}

constexpr u32 FAR = 1u << 30;  // a row outside every map, whatever is added to it

template <int INPUT_, int OUTPUT_, int WINDOW_, int STRIDE, int PADDING>
struct Axis {
  static constexpr int INPUT = INPUT_, OUTPUT = OUTPUT_, WINDOW = WINDOW_;

  // These two give a place outside the map where the tap meets nothing.
  INLINE static u32 input_of(int output, int tap) { return output * STRIDE - PADDING + tap; }

  INLINE static u32 output_of(int input, int tap) {
    const int reach = input + PADDING - tap;
    return STRIDE == 1 || (reach >= 0 && u32(reach) % STRIDE == 0) ? u32(reach) / STRIDE : OUTPUT;
  }
};

// FORWARD or BACKWARD. DEPTH is the source's count of channels, and a piece is 16 of them.
template <bool IS_FORWARD, class Down, class Across, int DEPTH, class Tile>
INLINE void convolve(const Tile& tile, char* source, char* filters, i32 (&sums)[Tile::ROWS][Tile::WIDTH]) {
  constexpr int ROWS = Tile::ROWS, COLUMNS = Tile::WIDTH / 2;
  constexpr u32 HEIGHT = IS_FORWARD ? Down::OUTPUT : Down::INPUT, WIDTH = IS_FORWARD ? Across::OUTPUT : Across::INPUT;
  constexpr u32 SOURCE_HEIGHT = Down::INPUT + Down::OUTPUT - HEIGHT, SOURCE_WIDTH = Across::INPUT + Across::OUTPUT - WIDTH;
  constexpr u32 DEEP = DEPTH / 16, PIECES = Down::WINDOW * Across::WINDOW * DEEP, ROUNDS = (PIECES + 3) / 4;
  // The filters are dealt out so that a lane's sums are of neighbouring channels.
  const u32 filter = tile.block_channel + lane() / 8 * Tile::WIDTH + lane() / 4 % 2;
  u32 d[ROWS / 2][COLUMNS][4] = {};
#pragma unroll(ROUNDS <= 9 ? ROUNDS : 4)
  for (u32 round = 0; round < ROUNDS; ++round) {
    const u32 piece = 4 * round + lane() % 4, tap = piece / DEEP;
    const bool is_real = PIECES % 4 == 0 || piece < PIECES;
    uint4 a[ROWS], b[COLUMNS];
    UNROLL for (int row = 0; row < ROWS; ++row) {
      const u32 pixel = tile.pixel(row), line = pixel / WIDTH, down = tap / Across::WINDOW, across = tap % Across::WINDOW;
      const u32 y = IS_FORWARD ? Down::input_of(line % HEIGHT, down) : Down::output_of(line % HEIGHT, down);
      const u32 x = IS_FORWARD ? Across::input_of(pixel % WIDTH, across) : Across::output_of(pixel % WIDTH, across);
      const u32 index = ((line / HEIGHT * SOURCE_HEIGHT + y) * SOURCE_WIDTH + x) * DEEP + piece % DEEP;
      a[row] = is_real && y < SOURCE_HEIGHT && x < SOURCE_WIDTH ? at<uint4>(source, index) : uint4{};
    }
    UNROLL for (int j = 0; j < COLUMNS; ++j) b[j] = at<uint4>(filters, (filter + 2 * j) * PIECES + (is_real ? piece : 0));
    UNROLL for (int m = 0; m < ROWS / 2; ++m) {
      const uint4 upper = a[2 * m], lower = a[2 * m + 1];
      UNROLL for (int j = 0; j < COLUMNS; ++j) {
        mma_s8_s8(d[m][j], {upper.x, lower.x, upper.y, lower.y}, {b[j].x, b[j].y});
        mma_s8_s8(d[m][j], {upper.z, lower.z, upper.w, lower.w}, {b[j].z, b[j].w});
      }
    }
  }
  UNROLL for (int row = 0; row < ROWS; ++row)
    UNROLL for (int j = 0; j < Tile::WIDTH; ++j) sums[row][j] = d[row / 2][j / 2][row % 2 * 2 + j % 2];
}

// From four pixels' words of four channels to four channels' words of four pixels.
INLINE void transpose(const u32* pixels, u32 (&channels)[4]) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const u32 order = half ? 0x7362 : 0x5140;
    const u32 front = __byte_perm(pixels[0], pixels[1], order), back = __byte_perm(pixels[2], pixels[3], order);
    channels[2 * half] = __byte_perm(front, back, 0x5410);
    channels[2 * half + 1] = __byte_perm(front, back, 0x7632);
  }
}

// WEIGHTS. A block sums SHARE pixels, 32 at a time in each warp, for 16 * TALL filters and
// 32 * WIDE of their weights. Lane 4g + t loads 2 * TALL filters' gradients and 4 * WIDE weights'
// inputs, both by g, for every fourth pixel from t on.
template <class Down, class Across, int PIXELS, int DEPTH, int FILTERS, int TALL, int WIDE, int SHARE>
INLINE void sum_weight_gradients(u32 block, char* gradients, char* inputs, char* totals) {
  constexpr u32 WEIGHTS = Down::WINDOW * Across::WINDOW * DEPTH, PIECE = 4 * WIDE, BLOCK_WEIGHTS = 8 * PIECE;
  constexpr u32 ACROSS = (WEIGHTS + BLOCK_WEIGHTS - 1) / BLOCK_WEIGHTS, DOWN = FILTERS / (16 * TALL);
  constexpr u32 DEEP = DEPTH / PIECE, SUMS = TALL * PIECE * 4, PITCH = 33;
  using Piece = Vector<i8, PIECE>;
  const u32 first_weight = block % ACROSS * BLOCK_WEIGHTS, first_filter = block / ACROSS % DOWN * 16 * TALL;
  const u32 start = block / (ACROSS * DOWN) * SHARE, stop = min(start + SHARE, u32(PIXELS));
  const u32 g = lane() / 4, t = lane() % 4, piece = first_weight / PIECE + g, tap = piece / DEEP;
  const u32 down = tap < Down::WINDOW * Across::WINDOW ? tap / Across::WINDOW : FAR, across = tap % Across::WINDOW;
  const u32 offset = (down * Across::INPUT + across) * DEEP + piece % DEEP;
  i32* const combined = &at<i32>(shared_bytes(0), 0);
  for (u32 i = threadIdx.x; i < SUMS * PITCH; i += THREADS) combined[i] = 0;

  u32 d[TALL][PIECE][4] = {};
  for (u32 first = start + 32 * warp(); first < stop; first += THREADS) {
    // Each lane places one pixel, and the others ask it.
    const u32 own = first + lane(), line = own / Across::OUTPUT;
    const u32 top = Down::input_of(line % Down::OUTPUT, 0), own_left = Across::input_of(own % Across::OUTPUT, 0);
    const u32 own_corner = ((line / Down::OUTPUT * Down::INPUT + top) * Across::INPUT + own_left) * DEEP;
    const u32 own_top = PIXELS % 32 == 0 || own < stop ? top : FAR;
    u32 a[8], b[WIDE][8];
    UNROLL for (int i = 0; i < 8; ++i) {
      const i64 pixel = PIXELS % 32 ? min(first + 4 * i + t, stop - 1) : i64(first + t) + 4 * i;
      const i64 index = pixel * (FILTERS / 2 / TALL) + (first_filter / 2 / TALL + g);
      a[i] = TALL == 2 ? at<u32>(gradients, index) : at<unsigned short>(gradients, index);
      const u32 y = __shfl_sync(ALL_LANES, own_top, 4 * i + t), x = __shfl_sync(ALL_LANES, own_left, 4 * i + t);
      const u32 corner = __shfl_sync(ALL_LANES, own_corner, 4 * i + t);
      const bool is_inside = y + down < Down::INPUT && x + across < Across::INPUT;
      const Piece met = is_inside ? at<Piece>(inputs, corner + offset) : Piece{};
      UNROLL for (int n = 0; n < WIDE; ++n) b[n][i] = met.words[n];
    }
    u32 front[4], back[4];
    transpose(a, front), transpose(a + 4, back);
    UNROLL for (int n = 0; n < WIDE; ++n) {
      u32 early[4], late[4];
      transpose(b[n], early), transpose(b[n] + 4, late);
      UNROLL for (int m = 0; m < TALL; ++m)
        UNROLL for (int q = 0; q < 4; ++q)
          mma_s8_s8(d[m][4 * n + q], {front[2 * m], front[2 * m + 1], back[2 * m], back[2 * m + 1]}, {early[q], late[q]});
    }
  }

  // The warps add their registers up as they lie, and then the block puts them in order.
  __syncthreads();
  UNROLL for (int i = 0; i < SUMS; ++i)
    atomicAdd(combined + i * PITCH + lane(), i32(d[i / PIECE / 4][i % PIECE][i / PIECE % 4]));
  __syncthreads();
  UNROLL for (u32 round = 0; round < 32 * SUMS / THREADS; ++round) {
    const u32 i = round * THREADS + threadIdx.x, filter = i / BLOCK_WEIGHTS, weight = i % BLOCK_WEIGHTS;
    const u32 column = weight / PIECE, holder = filter / (2 * TALL) * 4 + column / 2;
    const i32 sum = combined[((filter % (2 * TALL) * 2 + column % 2) * PIECE + weight % PIECE) * PITCH + holder];
    if (sum) Sum::fold_into(&at<i64>(totals, i64(first_filter + filter) * WEIGHTS + first_weight + weight), sum);
  }
}
