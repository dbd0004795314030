// From a row of the matrix product to the pixels and filters that it multiplies.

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

// See plan/borders.py.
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

// Bits, pixels and split floats look alike here: a step of any matrix instruction takes 8 words of
// a window, 2 from each lane of a quad. A block is two steps. filters.py has the order of words.
template <Operand KIND_, class Source, class Y, class X, u32 TAP_WORDS, u32 GROUP_FILTERS, u32 UNIT,
          u32 FILTERS, u32 CHANNELS>
struct Product {
  static constexpr Operand KIND = KIND_;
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

  // This lane's four words of a block. Past the window's end, and outside an image, they are zero.
  static INLINE void gather(u32 (&words)[4], Window window, u32 block) {
    UNROLL for (u32 i = 0; i < 4; i += UNIT) {
      const u32 first = 16 * block + 4 * i, last = first + 3 * UNIT, mine = first + threadIdx.x % 4 * UNIT;
      // Most loads lie in one run for the whole quad, and then their offset is a constant.
      const u32 run = first / RUN == last / RUN ? first / RUN : mine / RUN;
      const u32 gaps = ROW_RUNS == 1 ? run * (Y::DILATION * Source::ROW_WORDS - RUN)
                                     : run / ROW_RUNS * Y::DILATION * Source::ROW_WORDS +
                                           run % ROW_RUNS * X::DILATION * Source::PIXEL_WORDS - run * RUN;
      UNROLL for (u32 j = 0; j < UNIT; ++j) words[i + j] = 0;
      if ((last < WORDS || mine < WORDS) && Source::holds(window.y + run, window.x + mine - run * RUN))
        load_words<UNIT>(words + i, window.start + int(4 * (first + gaps)));
    }
  }

  // This lane's four words of a block, for one group of eight columns.
  static INLINE void filter(u32 (&words)[4], const Call& call, u32 first_channel, u32 group, u32 block) {
    const char* mine = call.pointers[0] + FILTERS + (first_channel * 64 + threadIdx.x % 32 * 16);
    load_words<4, Load::CONSTANT>(words, mine + (block * CHANNELS + 8 * group) * 64);
  }
};
