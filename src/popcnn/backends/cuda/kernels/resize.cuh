// From images of any sizes to the network's input, a thread a pixel. graph/images.py defines it.
// The source before this gives CHANNELS, HEIGHT, WIDTH, GREY, IMAGES and THREADS.

struct Axis {
  int length, first, stop;
  float step, origin, limit;
};

struct Image {
  const char* pixels;
  Axis rows, columns;
  int is_float;
};

// The images travel in the launch itself, so nothing has to be copied first or kept afterwards.
struct Call {
  float mean[4], scale[4];
  float* input;
  long long stride;  // If not 0, all images are like the first, and this many bytes apart.
  int sources[4];    // For each channel of the input, that of the images.
  Image images[IMAGES];
};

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
INLINE void interpolate(const Call& call, const Image& source, const char* pixels, int y, int x,
                        float (&values)[CHANNELS]) {
  const Taps rows(source.rows, y), columns(source.columns, x);
  const long long row_length = source.columns.length * CHANNELS;
  const Sample* upper = reinterpret_cast<const Sample*>(pixels) + rows.low * row_length;
  const Sample* lower = reinterpret_cast<const Sample*>(pixels) + rows.high * row_length;
  UNROLL for (int channel = 0; channel < CHANNELS; ++channel) {
    const int left = columns.low * CHANNELS + call.sources[channel];
    const int right = columns.high * CHANNELS + call.sources[channel];
    values[channel] = columns.blend(rows.blend(__ldg(upper + left), __ldg(lower + left)),
                                    rows.blend(__ldg(upper + right), __ldg(lower + right)));
  }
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
    for (float& value : values) value = GREY;
  } else if (source.is_float) {
    interpolate<float>(call, source, pixels, y, x, values);
  } else {
    interpolate<unsigned char>(call, source, pixels, y, x, values);
  }
  float* input = call.input + static_cast<long long>(image) * (CHANNELS * PIXELS) + pixel;
  UNROLL for (int channel = 0; channel < CHANNELS; ++channel)
    input[channel * PIXELS] = (values[channel] - call.mean[channel]) * call.scale[channel];
}
