// From images of any sizes to the network's input, a thread a pixel. graph/images.py defines it.
// The source before this gives CHANNELS, HEIGHT, WIDTH, GREY, IMAGES and THREADS; ANTIALIASED and
// BICUBIC; and TO_PIXELS, for a network that takes uint8 NHWC and not float NCHW.

struct Axis {
  int length, first, stop;
  float step, origin, limit;
};

struct Image {
  const char* pixels;
  Axis rows, columns;  // of the upright image
  int is_float;
  int orientation;  // as in EXIF: 1 is stored upright
};

// The images travel in the launch itself, so nothing has to be copied first or kept afterwards.
struct Call {
  float mean[4], scale[4];
  void* input;
  long long stride;  // If not 0, all images are like the first, and this many bytes apart.
  int sources[4];    // For each channel of the input, that of the images.
  Image images[IMAGES];
};

// Reads an image as if it were upright.
template <class Sample>
struct Upright {
  const Sample* corner;
  long long row_step, column_step;

  INLINE Upright(const Image& image, const char* pixels) {
    const int turn = image.orientation, height = image.rows.length, width = image.columns.length;
    corner = reinterpret_cast<const Sample*>(pixels);
    row_step = turn < 5 ? width * CHANNELS : CHANNELS;
    column_step = turn < 5 ? CHANNELS : height * CHANNELS;
    if (turn == 3 || turn == 4 || turn == 7 || turn == 8) corner += (height - 1) * row_step, row_step = -row_step;
    if (turn == 2 || turn == 3 || turn == 6 || turn == 7) corner += (width - 1) * column_step, column_step = -column_step;
  }

  INLINE Sample at(int row, int column, int channel) const {
    return __ldg(corner + row * row_step + column * column_step + channel);
  }
};

// ---- Bilinear: two pixels along each axis.

struct Taps {
  int low, high;
  float low_weight, high_weight;

  INLINE Taps(const Axis& axis, int position) {
    const float at = fminf(fmaxf(position * axis.step + axis.origin, 0.0f), axis.limit);
    low = min(int(at), axis.length - 1);
    high = min(low + 1, axis.length - 1);
    const float share = at - low;
    low_weight = 1.0f - share;
    high_weight = high > low ? share : 0.0f;
  }

  INLINE float blend(float at_low, float at_high) const { return at_low * low_weight + at_high * high_weight; }
};

template <class Sample>
INLINE void interpolate(const Upright<Sample>& image, const Taps& rows, const Taps& columns, const int* sources,
                        float (&values)[CHANNELS]) {
  UNROLL for (int channel = 0; channel < CHANNELS; ++channel) {
    const auto down = [&](int column) {
      return rows.blend(image.at(rows.low, column, sources[channel]), image.at(rows.high, column, sources[channel]));
    };
    values[channel] = columns.blend(down(columns.low), down(columns.high));
  }
}

// ---- Antialiased: a filter whose unit is a step, and at least a pixel. It is a triangle that reaches
// one unit, or Keys' cubic with a = -0.5, which reaches two.

struct Filter {
  int first, stop;
  float centre, slope;

  INLINE Filter(const Axis& axis, int position) {
    const float unit = fmaxf(axis.step, 1.0f), reach = BICUBIC ? 2 * unit : unit;
    centre = position * axis.step + axis.origin, slope = 1 / unit;
    first = max(int(centre - reach + 1), 0), stop = min(int(centre + reach) + 1, axis.length);
  }

  INLINE float weight(int at) const {
    const float x = fabsf(at - centre) * slope;
    if constexpr (!BICUBIC) return fmaxf(1 - x, 0.0f);
    return x < 1 ? (1.5f * x - 2.5f) * x * x + 1 : x < 2 ? ((2.5f - 0.5f * x) * x - 4) * x + 2 : 0.0f;
  }
};

INLINE float to_byte(float value) { return rintf(fminf(fmaxf(value, 0.0f), 255.0f)); }

// Bytes give whole numbers, as in Pillow. It makes bytes after each axis, which moves a triangle's result
// by at most 1. A cubic overshoots, so its rows are made bytes here too.
template <class Sample>
INLINE void interpolate(const Upright<Sample>& image, const Filter& rows, const Filter& columns, const int* sources,
                        float (&values)[CHANNELS]) {
  float sums[CHANNELS] = {}, total = 0;
  for (int row = rows.first; row < rows.stop; ++row) {
    float row_sums[CHANNELS] = {}, row_total = 0;
    for (int column = columns.first; column < columns.stop; ++column) {
      const float weight = columns.weight(column);
      UNROLL for (int channel = 0; channel < CHANNELS; ++channel) row_sums[channel] += weight * image.at(row, column, sources[channel]);
      row_total += weight;
    }
    if constexpr (BICUBIC && sizeof(Sample) == 1) {
      for (float& sum : row_sums) sum = to_byte(sum / row_total);
      row_total = 1;
    }
    UNROLL for (int channel = 0; channel < CHANNELS; ++channel) sums[channel] += rows.weight(row) * row_sums[channel];
    total += rows.weight(row) * row_total;
  }
  UNROLL for (int channel = 0; channel < CHANNELS; ++channel)
    values[channel] = sizeof(Sample) == 1 ? to_byte(sums[channel] / total) : sums[channel] / total;
}

template <class Sample>
INLINE void sample(const Call& call, const Image& source, const char* pixels, int y, int x, float (&values)[CHANNELS]) {
  const Upright<Sample> image(source, pixels);
  if constexpr (ANTIALIASED) interpolate(image, Filter(source.rows, y), Filter(source.columns, x), call.sources, values);
  else interpolate(image, Taps(source.rows, y), Taps(source.columns, x), call.sources, values);
}

KERNEL(resize, THREADS) {
  constexpr u32 PIXELS = HEIGHT * WIDTH, BLOCKS = (PIXELS + THREADS - 1) / THREADS;
  const u32 image = blockIdx.x / BLOCKS, pixel = blockIdx.x % BLOCKS * THREADS + threadIdx.x;
  if (pixel >= PIXELS) return;
  const int y = pixel / WIDTH, x = pixel % WIDTH;
  const Image& source = call.images[call.stride ? 0 : image];
  const char* pixels = source.pixels + image * call.stride;

  float values[CHANNELS];
  if (y < source.rows.first || y >= source.rows.stop || x < source.columns.first || x >= source.columns.stop) {
    for (float& value : values) value = ANTIALIASED && !source.is_float ? rintf(GREY) : GREY;
  } else if (source.is_float) {
    sample<float>(call, source, pixels, y, x, values);
  } else {
    sample<unsigned char>(call, source, pixels, y, x, values);
  }
  const long long start = static_cast<long long>(image) * (CHANNELS * PIXELS);
  UNROLL for (int channel = 0; channel < CHANNELS; ++channel) {
    if constexpr (TO_PIXELS) static_cast<unsigned char*>(call.input)[start + pixel * CHANNELS + channel] = values[channel];
    else static_cast<float*>(call.input)[start + channel * PIXELS + pixel] = (values[channel] - call.mean[channel]) * call.scale[channel];
  }
}
