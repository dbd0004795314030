// A stage with a filter for each channel. A block holds the filters of 32 channels in shared memory.
// A thread takes eight channels of a column of STRIP pixels, whose windows share most of their rows.

// The maxima of a map under a small window of stride 1. Taps outside are moved in, so that a load needs
// no test, and the compiler sees which of a window's loads are the same.
template <class Source, u32 H, u32 W, class Y, class X>
struct MaxPooled {
  using Type = float;
  static constexpr u32 CHANNELS = Source::CHANNELS, HEIGHT = H, WIDTH = W;

  static INLINE void prefetch(const Call& call, Site at) {
    if (at.y < Source::HEIGHT && at.x < Source::WIDTH) Source::template prefetch<8>(call, at);
  }

  static INLINE void load_octet(const Call& call, Site at, Stored<float, 8>& best) {
    Stored<float, 8> across;
    UNROLL for (u32 tap = 0; tap < Y::SIZE * X::SIZE; ++tap) {
      const u32 y = min(max(int(at.y + tap / X::SIZE - Y::PAD), 0), int(Source::HEIGHT) - 1);
      const u32 x = min(max(int(at.x + tap % X::SIZE - X::PAD), 0), int(Source::WIDTH) - 1);
      Stored<typename Source::Type, 8> values;
      Source::load_octet(call, Site{at.image, y, x, at.channel}, values);
      pool(tap % X::SIZE == 0, across, widen(values));
      if ((tap + 1) % X::SIZE == 0) pool(tap < X::SIZE, best, widen(across));
    }
  }
};

template <class Source> constexpr bool IS_POOLED = false;
template <class Source, u32 H, u32 W, class Y, class X>
constexpr bool IS_POOLED<MaxPooled<Source, H, W, Y, X>> = true;

// Loads one window's octets of bytes, by their row and column from its corner.
template <class Source>
struct OctetReader {
  const Call& call;
  const Site corner;

  INLINE OctetReader(const Call& call, Site corner) : call(call), corner(corner) {}

  INLINE void load(u32 down, u32 across, Stored<unsigned char, 8>& values) const {
    Source::load_octet(call, Site{corner.image, corner.y + down, corner.x + across, corner.channel}, values);
  }
};

// Planes' 32-bit offsets may wrap, so the compiler would work out each address from the start.
template <int SLOT, int C, u32 H, u32 W>
struct OctetReader<Planes<SLOT, unsigned char, C, H, W>> {
  using Source = Planes<SLOT, unsigned char, C, H, W>;
  const u32 pixel_bytes;
  const char* const first;

  INLINE OctetReader(const Call& call, Site corner)
      : pixel_bytes(8 * (corner.channel / 32 < Source::OCTETS / 4 || Source::OCTETS % 4 == 0 ? 4 : Source::OCTETS % 4)),
        first(Source::address(call, Site{corner.image}, corner.channel / 8, 0) +
              (long long)int(corner.y * W + corner.x) * pixel_bytes) {}

  INLINE void load(u32 down, u32 across, Stored<unsigned char, 8>& values) const {
    load_words<2>(values.words, first + size_t(down * W + across) * pixel_bytes);
  }
};

// From four channels of each of COUNT pixels to a word for each channel, with a byte for each pixel.
// The other bytes meet zero weights. One pixel stays as it is, and its weights pick the channel.
template <u32 COUNT>
INLINE u32 bytes_of_channel(u32 channel, u32 a, u32 b, u32 c, u32 d) {
  if constexpr (COUNT == 1) return a;
  const u32 interleave = channel < 2 ? 0x5140 : 0x7362, half = channel % 2 ? 0x32 : 0x10;
  const u32 first = __byte_perm(a, b, interleave);
  if constexpr (COUNT < 4) return __byte_perm(first, c, (4 + channel) << 8 | half);
  return __byte_perm(first, __byte_perm(c, d, interleave), (0x44 + half) << 8 | half);
}

// The filters are [channel / 32][row][word][channel % 32]. A word is a float, or four columns of int8.
template <class Window, u32 FILTERS>
struct DepthwiseConv : Window {
  using Y = typename Window::Y;
  using X = typename Window::X;
  using Values = Stored<typename Window::Source::Type, 8>;
  using Taps = Table<FILTERS, 32>;  // with a row for each word of each 32 channels
  static constexpr bool INT8 = Values::PER_WORD == 4;
  static constexpr u32 ROW_WORDS = INT8 ? (X::SIZE + 3) / 4 : X::SIZE, VECTORS = Y::SIZE * ROW_WORDS * 8;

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
    UNROLL for (Raw<8>& sums : raw) sums = {};
    const Site corner = Window::tap(Window::corner(at), 0, 0, at.channel);
    if constexpr (INT8) multiply_bytes<0>(raw, {call, corner}, corner);
    else if constexpr (IS_POOLED<typename Window::Source>) multiply_maxima(raw, call, corner);
    else multiply_floats(raw, call, corner);
  }

 private:
  static INLINE Stored<u32, 8> weights_at(u32 row, u32 word, u32 channel) {
    Stored<u32, 8> weights;
    const char* first = reinterpret_cast<const char*>(shared_memory()) + channel % 32 * 4;
    load_words<8>(weights.words, first + (row * ROW_WORDS + word) * 128);
    return weights;
  }

  static INLINE void add_products(Raw<8>& sums, const Values& x, const Stored<u32, 8>& weights) {
    UNROLL for (int j = 0; j < 8; ++j)
      sums.part[j] = __float_as_uint(__fmaf_rn(x[j], __uint_as_float(weights.words[j]), __uint_as_float(sums.part[j])));
  }

  template <int STRIP>
  static INLINE void multiply_floats(Raw<8> (&raw)[STRIP], const Call& call, Site corner) {
    constexpr u32 LINES = (STRIP - 1) * Y::STRIDE + Y::SIZE;
    constexpr int UNROLLED = LINES * X::SIZE <= 27 ? X::SIZE : 1;
#pragma unroll UNROLLED
    for (u32 column = 0; column < X::SIZE; ++column) {
      Values lines[LINES] = {};
      UNROLL for (u32 line = 0; line < LINES; ++line) {
        const Site tap = Window::tap(corner, line, column, corner.channel);
        if (Window::holds(tap)) Window::Source::load_octet(call, tap, lines[line]);
      }
      UNROLL for (u32 row = 0; row < Y::SIZE; ++row) {
        const auto weights = weights_at(row, column, corner.channel);
        UNROLL for (int i = 0; i < STRIP; ++i) add_products(raw[i], lines[i * Y::STRIDE + row], weights);
      }
    }
  }

  // Line by line, since each shares half of its loads and maxima with the one before.
  template <int STRIP>
  static INLINE void multiply_maxima(Raw<8> (&raw)[STRIP], const Call& call, Site corner) {
    constexpr u32 LINES = (STRIP - 1) * Y::STRIDE + Y::SIZE;
    // Registers hold only a few lines. A quad's lanes share out the others, and the one that the pool adds.
    if constexpr (STRIP > 1)
      UNROLL for (u32 line = 0; line <= LINES; line += 4)
        Window::Source::prefetch(call, Window::tap(corner, line + threadIdx.x % 4, X::SIZE / 2, corner.channel));
    UNROLL for (u32 i = 0; i < LINES * X::SIZE; ++i) {
      const u32 line = i / X::SIZE, column = i % X::SIZE;
      const Site tap = Window::tap(corner, line, column, corner.channel);
      Values maxima;
      Window::Source::load_octet(call, tap, maxima);
      if (!Window::holds(tap)) maxima = {};
      UNROLL for (u32 pixel = 0; pixel < STRIP; ++pixel)
        if (const u32 row = line - pixel * Y::STRIDE; row < Y::SIZE)
          add_products(raw[pixel], maxima, weights_at(row, column, corner.channel));
    }
  }

  // One instruction multiplies four columns, once their bytes share a word.
  template <u32 WORD, int STRIP>
  static INLINE void multiply_bytes(Raw<8> (&raw)[STRIP], const OctetReader<typename Window::Source>& reader, Site corner) {
    constexpr u32 LINES = (STRIP - 1) * Y::STRIDE + Y::SIZE, COLUMNS = WORD + 1 < ROW_WORDS ? 4 : X::SIZE - 4 * WORD;
    Stored<u32, 8> weights[Y::SIZE];
    UNROLL for (u32 row = 0; row < Y::SIZE; ++row) weights[row] = weights_at(row, WORD, corner.channel);
    UNROLL for (u32 line = 0; line < LINES; ++line) {
      Values pixels[4] = {};
      UNROLL for (u32 i = 0; i < COLUMNS; ++i)
        if (const u32 column = 4 * WORD + i; Window::holds(Window::tap(corner, line, column, 0)))
          reader.load(line * Y::DILATION, column * X::DILATION, pixels[i]);
      UNROLL for (u32 j = 0; j < 8; ++j) {
        const auto word = [&](int column) { return pixels[column].words[j / 4]; };
        const u32 bytes = bytes_of_channel<COLUMNS>(j % 4, word(0), word(1), word(2), word(3));
        UNROLL for (u32 i = 0; i < STRIP; ++i)
          if (const u32 row = line - i * Y::STRIDE; row < Y::SIZE)
            raw[i].part[j] = dot_u8_s8(bytes, weights[row].words[j], raw[i].part[j]);
      }
    }
    if constexpr (WORD + 1 < ROW_WORDS) multiply_bytes<WORD + 1>(raw, reader, corner);
  }
};

// Under a pool, STRIP is 1.
template <class Stage, int THREADS, int STRIP, class Barrier>
INLINE void depthwise_conv(const Call& call, Barrier& barrier) {
  using Domain = typename Stage::Domain;
  using Conv = typename Stage::Conv;
  constexpr u32 OCTETS = (Domain::CHANNELS + 7) / 8, H = Domain::Y::POOLED, W = Domain::X::POOLED;
  constexpr u32 STRIPS = (H + STRIP - 1) / STRIP, LAST_LANES = (OCTETS - 1) % 4 + 1;

  for_filter_groups<(OCTETS + 3) / 4>([&](u32 plane, u32 first, u32 stride) {
    const bool is_last = plane == (OCTETS - 1) / 4;
    const u32 lanes = is_last ? LAST_LANES : 4, items = call.batch * STRIPS * W * lanes;
    Conv::template share_filters<THREADS>(call, plane);
    barrier.wait();
    _Pragma("unroll 1") for (u32 i = first * THREADS + threadIdx.x; i < items; i += stride * THREADS) {
      const u32 item = Stage::BACKWARDS ? items - 1 - i : i, column = is_last ? item / LAST_LANES : item / 4;
      const u32 octet = 4 * plane + item - column * lanes, strip = column / W;
      const Site pooled{strip / STRIPS, strip % STRIPS * STRIP, column % W, 8 * octet, true};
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
