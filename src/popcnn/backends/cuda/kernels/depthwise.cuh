// A stage with a filter for each channel. A block holds the filters of 32 channels in shared memory.
// A thread takes eight channels of a column of STRIP pixels, whose windows share most of their rows.

// The maxima of a map under a small window of stride 1. Taps outside are moved in, so that a load needs
// no test, and the compiler sees which of a window's loads are the same.
template <class Source, u32 H, u32 W, class Y, class X>
struct MaxPooled {
  using Type = float;
  static constexpr u32 CHANNELS = Source::CHANNELS, HEIGHT = H, WIDTH = W;

  static INLINE void load_octet(const Call& call, Site at, Stored<float, 8>& best) {
    UNROLL for (u32 tap = 0; tap < Y::SIZE * X::SIZE; ++tap) {
      const u32 y = min(max(int(at.y + tap / X::SIZE - Y::PAD), 0), int(Source::HEIGHT) - 1);
      const u32 x = min(max(int(at.x + tap % X::SIZE - X::PAD), 0), int(Source::WIDTH) - 1);
      Stored<typename Source::Type, 8> values;
      Source::load_octet(call, Site{at.image, y, x, at.channel}, values);
      pool(tap == 0, best, widen(values));
    }
  }
};

template <class Source> constexpr bool LOADS_ANYWHERE = false;
template <class Source, u32 H, u32 W, class Y, class X>
constexpr bool LOADS_ANYWHERE<MaxPooled<Source, H, W, Y, X>> = true;

// The filters are [channel / 32][row][column][channel % 32], as float or as int.
template <class Window, u32 FILTERS>
struct DepthwiseConv : Window {
  static constexpr u32 VECTORS = Window::Y::SIZE * Window::X::SIZE * 8;

  template <int THREADS>
  static INLINE void share_filters(const Call& call, u32 plane) {
    const uint4* from = reinterpret_cast<const uint4*>(call.pointers[0] + FILTERS) + plane * VECTORS;
    UNROLL for (u32 first = 0; first < VECTORS; first += THREADS)
      if (const u32 i = first + threadIdx.x; i < VECTORS) shared_memory()[i] = __ldg(from + i);
    __syncthreads();
  }

  // A strip longer than one pixel has no dilation.
  template <int STRIP>
  static INLINE void multiply(Raw<8> (&raw)[STRIP], const Call& call, Site at) {
    using Y = typename Window::Y;
    using X = typename Window::X;
    using Values = Stored<typename Window::Source::Type, 8>;
    using Number = decltype(Values()[0]);
    constexpr u32 LINES = (STRIP - 1) * Y::STRIDE + Y::SIZE;
    constexpr int UNROLLED = LINES * X::SIZE <= 27 ? X::SIZE : 1;
    const Site corner = Window::corner(at);
    const char* filters = reinterpret_cast<const char*>(shared_memory()) + at.channel % 32 * 4;
    Number sums[STRIP][8] = {};
#pragma unroll UNROLLED
    for (u32 column = 0; column < X::SIZE; ++column) {
      Values lines[LINES] = {};
      UNROLL for (u32 line = 0; line < LINES; ++line) {
        const Site tap = Window::tap(corner, line, column, at.channel);
        if constexpr (LOADS_ANYWHERE<typename Window::Source>) {
          Window::Source::load_octet(call, tap, lines[line]);
          if (!Window::holds(tap)) lines[line] = {};
        } else if (Window::holds(tap)) {
          Window::Source::load_octet(call, tap, lines[line]);
        }
      }
      UNROLL for (u32 row = 0; row < Y::SIZE; ++row) {
        Stored<Number, 8> weights;
        load_words<8>(weights.words, filters + (row * X::SIZE + column) * 128);
        UNROLL for (int i = 0; i < 8 * STRIP; ++i) {
          const Number x = lines[i / 8 * Y::STRIDE + row][i % 8];
          Number& sum = sums[i / 8][i % 8];
          if constexpr (IS_FLOAT<Number>) sum = __fmaf_rn(x, weights[i % 8], sum);
          else sum += x * weights[i % 8];
        }
      }
    }
    UNROLL for (int i = 0; i < 8 * STRIP; ++i) {
      if constexpr (IS_FLOAT<Number>) raw[i / 8].part[i % 8] = __float_as_uint(sums[i / 8][i % 8]);
      else raw[i / 8].part[i % 8] = sums[i / 8][i % 8];
    }
  }
};

// Under a pool, STRIP is 1.
template <class Stage, int THREADS, int STRIP, class Barrier>
INLINE void depthwise_conv(const Call& call, Barrier& barrier) {
  using Domain = typename Stage::Domain;
  using Conv = typename Stage::Conv;
  constexpr u32 OCTETS = (Domain::CHANNELS + 7) / 8, H = Domain::Y::POOLED, W = Domain::X::POOLED;
  constexpr u32 STRIPS = (H + STRIP - 1) / STRIP, LANES = OCTETS < 4 ? OCTETS : 4;
  const u32 items = call.batch * STRIPS * W * LANES;

  for_filter_groups<(OCTETS + 3) / 4>([&](u32 plane, u32 first, u32 stride) {
    Conv::template share_filters<THREADS>(call, plane);
    barrier.wait();
    _Pragma("unroll 1") for (u32 i = first * THREADS + threadIdx.x; i < items; i += stride * THREADS) {
      const u32 item = Stage::BACKWARDS ? items - 1 - i : i, octet = 4 * plane + item % LANES, strip = item / LANES / W;
      if (octet >= OCTETS) continue;
      const Site pooled{strip / STRIPS, strip % STRIPS * STRIP, item / LANES % W, 8 * octet, true};
      typename Stage::template Epilogue<8> epilogue;
      _Pragma("unroll 1") for (u32 tap = 0; tap < Domain::TAPS; ++tap) {
        Site at = Domain::site(pooled, tap);
        if (STRIP == 1) epilogue.fetch_tensors(call, at), epilogue.fetch_tables(call, at);
        Raw<8> raw[STRIP];
        Conv::multiply(raw, call, at);
        UNROLL for (int row = 0; row < STRIP; ++row, ++at.y) {
          if (row && H % STRIP && at.y >= H) break;
          if (STRIP > 1) epilogue.fetch_tensors(call, at), epilogue.fetch_tables(call, at);
          epilogue.apply(call, at, tap == 0, raw[row]);
        }
      }
      epilogue.finish(call, pooled);
    }
  });
}
