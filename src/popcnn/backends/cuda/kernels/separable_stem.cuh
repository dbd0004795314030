// A float convolution on the caller's pixels, a 3x3 depthwise one and a 1x1 one, with the two maps
// between them in registers. codegen/separable_stem.py has the diagram.

// The first layer, one line after another, in a thread's two columns. A lane has V channels.
// It may start outside the map, where its values are undefined.
template <class Stage, class Windows, int V_>
struct StemLines {
  static constexpr int V = V_;
  static constexpr u32 PRODUCTS = Windows::STEPS * Windows::TERMS;
  struct Filters {
    u32 words[PRODUCTS][V / 2][2];

    INLINE Filters(const Call& call) {
      const char* mine = call.pointers[0] + Windows::FILTERS + threadIdx.x % 32 * 4;
      UNROLL for (u32 i = 0; i < PRODUCTS * V; ++i) load_words<1, Load::CONSTANT>(&words[i / V][i % V / 2][i % 2], mine + i * 128);
    }
  };

  Site at;  // of the next line
  Windows windows;

  INLINE StemLines(const Call& call, Site start, u32 count) : at(start), windows(call, Site{at.image, at.y - 1, at.x}) {
    windows.fetch(at.y);
    windows.prefetch(at.y, count);
  }

  INLINE void next(float (&line)[2][V], const Call& call, const Filters& filters) {
    windows.slide();
    windows.fetch(at.y + 1);
    __syncwarp();  // or the assembler moves those loads down to their use
    u32 sums[V / 2][4] = {};
    UNROLL for (u32 i = 0; i < PRODUCTS; ++i) {
      u32 a[4];
      UNROLL for (u32 j = 0; j < 4; ++j) a[j] = windows.words[j % 2][i / Windows::TERMS * 2 + j / 2];
      UNROLL for (int n = 0; n < V / 2; ++n) mma_f16(sums[n], a, filters.words[i][n]);
    }
    UNROLL for (u32 column = 0; column < 2; ++column) {
      using Domain = typename Stage::Domain;
      const Site inside{at.image, min(at.y, Domain::Y::LENGTH - 1), min(at.x + column, Domain::X::LENGTH - 1), at.channel};
      Raw<V> raw;
      UNROLL for (int j = 0; j < V; ++j) raw.part[j] = sums[j / 2][2 * column + j % 2];
      typename Stage::template Epilogue<V> epilogue;
      epilogue.fetch_tables(call, inside);
      epilogue.apply(call, inside, true, raw);
      UNROLL for (int j = 0; j < V; ++j) line[column][j] = epilogue.result[j];
    }
    ++at.y;
  }
};

// The depthwise layer: a thread's ACROSS windows slide down those lines.
template <class Stage, class Lines>
struct SlidingDepthwise {
  using Conv = typename Stage::Conv;
  static constexpr u32 V = Lines::V, STRIDE = Conv::X::STRIDE, ACROSS = 2 / STRIDE, CHANNELS = Stage::Domain::CHANNELS;
  struct Filters : Lines::Filters {
    Stored<float, V> taps[9];

    INLINE Filters(const Call& call, u32 channel) : Lines::Filters(call) {
      UNROLL for (u32 tap = 0; tap < 9; ++tap) Conv::Taps::load(call, Site{0, 0, 0, channel}, tap, taps[tap]);
    }
  };

  const Call& call;
  const Filters& filters;
  Site source;  // of the next line
  Lines lines;
  float sums[3][ACROSS][V] = {};  // of the windows in which the last line was row 0, 1 and 2

  INLINE SlidingDepthwise(const Call& call, const Filters& filters, Site first, u32 count)
      : call(call), filters(filters), source(Conv::tap(Conv::corner(first), 0, 0, first.channel)),
        lines(call, source, count * STRIDE + 3 - STRIDE) {
    UNROLL for (u32 i = STRIDE; i < 3; ++i) take_line();
  }

  INLINE void slide() { UNROLL for (u32 i = 0; i < STRIDE; ++i) take_line(); }

  // With zeros past the last channel.
  template <class T>
  INLINE void read(Stored<T, 8>& values, u32 window, Site at) const {
    Raw<V> raw;
    UNROLL for (u32 j = 0; j < V; ++j) raw.part[j] = __float_as_uint(sums[2][window][j]);
    typename Stage::template Epilogue<V> epilogue;
    epilogue.fetch_tables(call, at);
    epilogue.apply(call, at, true, raw);
    UNROLL for (u32 j = 0; j < 8; ++j)
      values.set(j, j < V && (CHANNELS == 4 * V || at.channel + j < CHANNELS) ? epilogue.result[j % V] : 0);
  }

 private:
  INLINE void take_line() {
    float own[2][V], line[2 + ACROSS][V];
    lines.next(own, call, filters);
    UNROLL for (u32 i = 0; i < 2 * V; ++i) line[i / V][i % V] = Conv::holds(Conv::tap(source, 0, i / V, 0)) ? own[i / V][i % V] : 0;
    UNROLL for (u32 i = 0; i < ACROSS * V; ++i)
      line[2 + i / V][i % V] = __uint_as_float(__shfl_sync(~0u, __float_as_uint(line[i / V][i % V]), (threadIdx.x + 4) % 32));
    UNROLL for (int row = 2; row >= 0; --row)
      UNROLL for (u32 i = 0; i < ACROSS * V; ++i) {
        float sum = row ? sums[row - 1][i / V][i % V] : 0;
        UNROLL for (u32 tap = 0; tap < 3; ++tap) sum = __fmaf_rn(line[i / V + tap][i % V], filters.taps[3 * row + tap][i % V], sum);
        sums[row][i / V][i % V] = sum;
      }
    ++source.y;
  }
};

// A warp takes BAND lines of seven quads' columns. The 1x1 layer's 4 V filters are in shared memory.
template <class Lines, class Middle, class Last, int THREADS, int V, u32 BAND, class Barrier>
INLINE void separable_stem(const Call& call, Barrier& barrier) {
  using Depthwise = SlidingDepthwise<Middle, Lines>;
  using Pointwise = typename Last::Conv;
  constexpr u32 ACROSS = Depthwise::ACROSS, HEIGHT = Last::Domain::Y::LENGTH, WIDTH = Last::Domain::X::LENGTH;
  constexpr u32 STRIPS = (WIDTH + 7 * ACROSS - 1) / (7 * ACROSS), BANDS = (HEIGHT + BAND - 1) / BAND, WARPS = THREADS / 32;
  const u32 lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0), channel = lane % 4 * Lines::V;
  Pointwise::template share_filters<THREADS, V, 1>(shared_memory(), call, 0, 0);
  const typename Depthwise::Filters filters(call, channel);
  finish_copies();
  __syncthreads();
  barrier.wait();

  _Pragma("unroll 1") for (u32 task = blockIdx.x * WARPS + warp; task < call.batch * BANDS * STRIPS; task += gridDim.x * WARPS) {
    const u32 image = task / STRIPS / BANDS, top = task / STRIPS % BANDS * BAND, x = (task % STRIPS * 7 + lane / 4) * ACROSS;
    Depthwise depthwise(call, filters, Site{image, top, x, channel}, BAND);

    // A thread's two rows of the product are neighbours in a line at stride 1, and in a column at stride 2.
    _Pragma("unroll 1") for (u32 y = top; y < min(top + BAND, HEIGHT); y += 2 / ACROSS) {
      Stored<typename Pointwise::Type, 8> values[1][2];
      Site at[2];
      UNROLL for (u32 row = 0; row < 2; ++row) {
        if (row % ACROSS == 0) depthwise.slide();
        const u32 down = y + row / ACROSS, across = x + row % ACROSS;
        at[row] = {image, min(down, HEIGHT - 1), min(across, WIDTH - 1), channel, lane < 28 && down < HEIGHT && across < WIDTH};
        depthwise.read(values[0][row], row % ACROSS, at[row]);
        at[row].channel = lane % 4 * 8;
      }
      FloatInt8Sums<typename Pointwise::Type, Pointwise::SLICES, 1, V, 1, false, Lines::V> sums;
      sums.take(values);
      sums.multiply(shared_memory(), 0);
      UNROLL for (u32 row = 0; row < 2; ++row) {
        Raw<V> raw;
        sums.read(raw, row, 0);
        typename Last::template Epilogue<V> epilogue;
        epilogue.fetch_tensors(call, at[row]), epilogue.fetch_tables(call, at[row]);
        epilogue.apply(call, at[row], true, raw);
      }
    }
  }
}
