// Selects the candidates of tables, as graph/box_tables.py defines them: a thread for each box.

enum Coding { CORNERS, CENTRE_AND_SIZE, CELL_OFFSETS, DISTANCE_BINS };
enum Scoring { EVERY_CLASS, BEST_CLASS, OBJECTNESS, NUMBERED };

// Some of one box's values.
struct Row {
  const float* values;
  u32 count, step;

  INLINE float operator[](u32 field) const { return __ldg(values + field * step); }

  // The mean of 0, 1, 2... under the softmax of one side's logits.
  INLINE float distance(u32 side) const {
    const u32 bins = count / 4, first = side * bins;
    float largest = (*this)[first], total = 0.0f, weighted = 0.0f;
    for (u32 bin = 1; bin < bins; ++bin) largest = fmaxf(largest, (*this)[first + bin]);
    for (u32 bin = 0; bin < bins; ++bin) {
      const float power = expf((*this)[first + bin] - largest);
      total += power, weighted += power * bin;
    }
    return weighted / total;
  }
};

struct Fields {
  const float* values;  // of the first box of the first image
  u32 image_values, count, box_step, field_step;

  INLINE Row of(u32 image, u32 box) const {
    return {values + static_cast<long long>(image) * image_values + box * box_step, count, field_step};
  }
};

// NaN stays NaN, so that its box is dropped.
INLINE float within(float x, float limit) { return x < 0.0f ? 0.0f : x > limit ? limit : x; }

struct Table {
  Fields position, scores;
  u32 first_box, coding, scoring, stride, columns;
  float point, height, width;

  INLINE Candidate in_pixels(const Row& row, u32 box) const {
    if (coding == CORNERS) return {row[0], row[1], row[2], row[3]};
    const float cell_x = box % columns, cell_y = box / columns;
    if (coding == DISTANCE_BINS) {
      const float x = cell_x + point, y = cell_y + point;
      return {within((x - row.distance(0)) * stride, width), within((y - row.distance(1)) * stride, height),
              within((x + row.distance(2)) * stride, width), within((y + row.distance(3)) * stride, height)};
    }
    float x = row[0], y = row[1], across = row[2], down = row[3];
    if (coding == CELL_OFFSETS) {
      x = (cell_x + x) * stride, y = (cell_y + y) * stride;
      across = expf(across) * stride, down = expf(down) * stride;
    }
    return {x - across / 2, y - down / 2, x + across / 2, y + down / 2};
  }

  INLINE Candidate corners(u32 image, u32 box) const {
    const Candidate pixels = in_pixels(position.of(image, box), box);
    return {pixels.x0 / width, pixels.y0 / height, pixels.x1 / width, pixels.y1 / height};
  }
};

using Call = CallWith<Table>;

KERNEL(select_boxes, SELECT_THREADS) {
  release_next_kernel();
  const u32 thread = blockIdx.x * SELECT_THREADS + threadIdx.x, image = thread / BOXES, box = thread % BOXES;
  if (image >= call.batch) return;
  const Table& table = call.part_of(box);
  const Row scores = table.scores.of(image, box - table.first_box);

  // Every scoring starts with the best class, since nearly all boxes then leave.
  float best = 0.0f;
  u32 best_class = 0;
  if (table.scoring == NUMBERED) {
    if (!(scores[1] >= 0.0f && scores[1] < MOST_CLASSES)) return;
    best = scores[0], best_class = u32(rintf(scores[1]));
  } else {
    const u32 first = table.scoring == OBJECTNESS;
    const float objectness = first ? scores[0] : 1.0f;
    if (first && !(objectness > call.threshold)) return;
    for (u32 field = first; field < scores.count; ++field) {
      const float chance = scores[field];
      if (chance > best) best = chance, best_class = field - first;
    }
    best *= objectness;
  }
  if (!(best > call.threshold)) return;

  const Candidate candidate = table.corners(image, box - table.first_box);
  if (!is_sane(candidate)) return;
  if (table.scoring != EVERY_CLASS) {
    if (call.passes(best)) call.add(image, candidate, box, best_class, best);
    return;
  }
  for (u32 c = 0; c < scores.count; ++c)
    if (call.passes(scores[c])) call.add(image, candidate, box, c, scores[c]);
}
