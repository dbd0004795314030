// The windows of a product with float or int8 filters. Only whole pixels come with a halo.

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

// A step is 32 values of a window, eight for each lane of a quad, as T. number_filters.py has their
// order. A lane's eight are one load if UNIT is 8, two pixels if it is 4, and else eight loads.
template <class T, u32 SLICES_, class Window, bool PADDED, u32 UNIT, u32 SPAN, u32 BAND, u32 GROUP_FILTERS,
          u32 GROUP_CHANNELS, u32 FILTERS, u32 COLUMNS>
struct NumberProduct : Window {
  using Type = T;
  using Source = typename Window::Source;
  static constexpr u32 C = Source::CHANNELS, TAPS = Window::Y::SIZE * Window::X::SIZE, UNITS = TAPS * SPAN;
  static constexpr u32 STEPS = (UNITS * UNIT + 31) / 32, SLICES = SLICES_;
  static constexpr bool GROUPED = GROUP_CHANNELS < C;

  // The first unit of a pixel that these filters read.
  static INLINE u32 first_unit(u32 first_channel) {
    return GROUPED ? first_channel / BAND * BAND / GROUP_FILTERS * GROUP_CHANNELS / UNIT : 0;
  }

  static INLINE bool inside(Site at) {
    if constexpr (PADDED && UNIT != 4) return Window::holds(at);
    return true;
  }

  // Past the window's end, and outside the map, values are zero.
  static INLINE void gather(Stored<T, 8>& values, const Call& call, Site corner, u32 first, u32 step) {
    using Number = decltype(values[0]);
    const u32 lane = threadIdx.x % 4;
    UNROLL for (u32 j = 0; j < 8; j += UNIT) {
      const u32 unit = (32 * step + 4 * j) / UNIT + lane;
      // Where a quad's four lie in one tap, the compiler should know it.
      const u32 shared = UNIT == 1 || SPAN % 4 ? unit : unit - lane;
      const u32 tap = UNIT == 1 ? unit % TAPS : TAPS == 1 ? 0 : shared / SPAN;
      const u32 channel = (first + (UNIT == 1 ? unit / TAPS : unit - tap * SPAN)) * UNIT;
      const Site at = Window::tap(corner, tap / Window::X::SIZE, tap % Window::X::SIZE, channel);
      const bool wanted = shared < UNITS && inside(at) && (!GROUPED || channel < C);
      if constexpr (UNIT == 1) {
        values.set(j, wanted ? Number(Source::element(call, at, channel)) : Number(0));
      } else if constexpr (UNIT == 4) {
        // Past the window's end any pixel will do: its weights are zero.
        const u32 last = min(unit, UNITS - 1), down = last / Window::X::SIZE * Window::Y::DILATION;
        const u32 offset = down * Source::ROW_WORDS + last % Window::X::SIZE * Window::X::DILATION;
        load_words<1>(values.words + j / 4, Source::address(call, corner.image, corner.y, corner.x, 4 * offset));
      } else {
        values = {};
        if (wanted) Source::load_octet(call, at, values);
        // What lies past the last channel may be NaN, which no zero weight would cancel.
        if constexpr (C % 8 != 0 && SLICES > 1)
          UNROLL for (u32 i = C % 8 * SLICES / 4; i < 2 * SLICES; ++i)
            if (channel == C / 8 * 8) values.words[i] &= 4 * i < C % 8 * SLICES ? 0xFFFF : 0;
      }
    }
  }

  // Starts to copy COUNT steps of 4 V filters. Steps past the last repeat it, and meet zeros.
  template <int THREADS, int V, u32 COUNT>
  static INLINE void share_filters(uint4* to, const Call& call, u32 first_channel, u32 first_step) {
    const uint4* from = reinterpret_cast<const uint4*>(call.pointers[0] + FILTERS) + 2 * first_channel;
    _Pragma("unroll 4") for (u32 i = threadIdx.x; i < COUNT * SLICES * 8 * V; i += THREADS) {
      const u32 slice = min(first_step * SLICES + i / (8 * V), STEPS * SLICES - 1);
      start_copy(to + i, from + (slice * 2 * COLUMNS + i % (8 * V)));
    }
  }
};
