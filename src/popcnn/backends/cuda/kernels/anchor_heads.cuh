// Selects the candidates of Darknet's heads: a warp for each box. Nearly all leave after one load.

enum ClassScores { SIGMOID, SOFTMAX, LINEAR };
enum Field { X, Y, WIDTH, HEIGHT, OBJECTNESS, FIRST_CLASS };

// One anchor of one head: a plane of `rows * columns` values for each field.
struct Anchor {
  const float* values;  // of the first image
  u32 image_values, first_box, rows, columns, classes, class_scores, squared;
  float scale_xy, width, height;
};

using Call = CallWith<Anchor>;

INLINE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

INLINE float from_lane(float value, int lane) {
  return __uint_as_float(__shfl_sync(~0u, __float_as_uint(value), lane));
}

struct RawBox {
  const Anchor& anchor;
  const float* values;
  u32 cell;

  INLINE float operator[](u32 field) const { return __ldg(values + field * (anchor.rows * anchor.columns)); }
  INLINE float share(Field field) const { return anchor.squared ? (*this)[field] : sigmoid((*this)[field]); }

  INLINE float centre(Field field, u32 index, u32 cells) const {
    return (index + share(field) * anchor.scale_xy - (anchor.scale_xy - 1.0f) / 2) / cells;
  }

  INLINE float size(Field field) const {
    const float raw = (*this)[field];
    return anchor.squared ? 4 * raw * raw : expf(raw);
  }

  INLINE Candidate corners() const {
    const float x = centre(X, cell % anchor.columns, anchor.columns), y = centre(Y, cell / anchor.columns, anchor.rows);
    const float across = size(WIDTH) * anchor.width / 2, down = size(HEIGHT) * anchor.height / 2;
    return {x - across, y - down, x + across, y + down};
  }
};

// The whole warp makes one together.
struct Softmax {
  float largest, total = 0.0f;

  INLINE Softmax(const RawBox& raw, int lane) : largest(raw[FIRST_CLASS]) {
    if (raw.anchor.class_scores != SOFTMAX) return;
    for (u32 c = lane; c < raw.anchor.classes; c += 32) largest = fmaxf(largest, raw[FIRST_CLASS + c]);
    for (int apart = 16; apart; apart /= 2) largest = fmaxf(largest, from_lane(largest, lane ^ apart));
    for (u32 c = lane; c < raw.anchor.classes; c += 32) total += expf(raw[FIRST_CLASS + c] - largest);
    for (int apart = 16; apart; apart /= 2) total += from_lane(total, lane ^ apart);
  }

  INLINE float operator()(float x) const { return expf(x - largest) / total; }
};

KERNEL(select_boxes, SELECT_THREADS) {
  release_next_kernel();
  const u32 warp = blockIdx.x * (SELECT_THREADS / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  const u32 image = warp / BOXES, box = warp % BOXES;
  if (image >= call.batch) return;
  const Anchor& anchor = call.part_of(box);
  const u32 cell = box - anchor.first_box;
  const RawBox raw{anchor, anchor.values + static_cast<long long>(image) * anchor.image_values + cell, cell};

  const float objectness = raw.share(OBJECTNESS);
  if (!(objectness > call.threshold)) return;
  const Candidate candidate = raw.corners();
  if (!is_sane(candidate)) return;
  const Softmax softmax(raw, lane);
  for (u32 c = lane; c < anchor.classes; c += 32) {
    const float x = raw[FIRST_CLASS + c];
    const float chance = anchor.class_scores == SIGMOID ? sigmoid(x) : anchor.class_scores == SOFTMAX ? softmax(x) : x;
    const float score = objectness * chance;
    if (call.passes(score)) call.add(image, candidate, box, c, score);
  }
}
