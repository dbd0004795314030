// From a detector's raw heads to its boxes. graph/boxes.py defines it. The source before this gives
// ANCHORS, BOXES (of one image), ROW, LARGEST_CORNER, SHORT_LIST, SHARED_BYTES and the threads.

enum ClassScores { SIGMOID, SOFTMAX, LINEAR };
enum Field { X, Y, WIDTH, HEIGHT, OBJECTNESS, FIRST_CLASS };

// One anchor of one head: a plane of `rows * columns` values for each field.
struct Anchor {
  const float* values;  // of the first image
  u32 image_values, first_box, rows, columns, classes, class_scores, squared;
  float scale_xy, width, height;
};

struct alignas(16) Candidate {
  float x0, y0, x1, y1, score;
  u32 class_id, box;
  u32 group;  // What it is sorted by first: its class; later, whether it is dropped.
};

constexpr u32 DROPPED = ~0u;

struct Call {
  Anchor anchors[ANCHORS];
  u32* found;             // For each image; 0 between calls.
  Candidate* candidates;  // `capacity` for each image.
  int* counts;            // On the host. If an image lacks room, minus the room that it needs.
  float* rows;            // On the host; `capacity` for each image.
  const float* aspects;   // On the host; one for each image, if `with_distance`.
  long long capacity;
  float threshold, iou, distance_power;
  u32 with_distance;
  long long batch;
};

// ---- Selection: a warp for each box. Nearly all leave after one load.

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

INLINE bool is_sane(const Candidate& box) {
  return fabsf(box.x0) < LARGEST_CORNER && fabsf(box.y0) < LARGEST_CORNER && fabsf(box.x1) < LARGEST_CORNER &&
         fabsf(box.y1) < LARGEST_CORNER;
}

KERNEL(select_boxes, SELECT_THREADS) {
  release_next_kernel();
  const u32 warp = blockIdx.x * (SELECT_THREADS / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  const u32 image = warp / BOXES, box = warp % BOXES;
  if (image >= call.batch) return;
  int number = 0;
  for (int next = 1; next < ANCHORS; ++next) number += box >= call.anchors[next].first_box;
  const Anchor& anchor = call.anchors[number];
  const u32 cell = box - anchor.first_box;
  const RawBox raw{anchor, anchor.values + static_cast<long long>(image) * anchor.image_values + cell, cell};

  const float objectness = raw.share(OBJECTNESS);
  if (!(objectness > call.threshold)) return;
  Candidate candidate = raw.corners();
  if (!is_sane(candidate)) return;
  const Softmax softmax(raw, lane);
  for (u32 c = lane; c < anchor.classes; c += 32) {
    const float x = raw[FIRST_CLASS + c];
    const float chance = anchor.class_scores == SIGMOID ? sigmoid(x) : anchor.class_scores == SOFTMAX ? softmax(x) : x;
    candidate.score = objectness * chance, candidate.class_id = candidate.group = c, candidate.box = box;
    if (candidate.score > call.threshold && isfinite(candidate.score)) {
      const u32 slot = atomicAdd(call.found + image, 1u);
      if (slot < call.capacity) call.candidates[image * call.capacity + slot] = candidate;
    }
  }
}

// ---- Suppression: a block for each image.

// No two candidates tie, so the order in which they were found leaves no trace.
INLINE bool scores_higher(const Candidate& a, const Candidate& b) {
  if (a.score != b.score) return a.score > b.score;
  return a.box != b.box ? a.box < b.box : a.class_id < b.class_id;
}

INLINE bool comes_before(const Candidate& a, const Candidate& b) {
  return a.group != b.group ? a.group < b.group : scores_higher(a, b);
}

// A bitonic sort in which every comparison points the same way, so that any count will do.
INLINE void sort_candidates(Candidate* list, u32 count) {
  for (u32 half = 1; half < count; half *= 2) {
    for (u32 apart = half; apart; apart /= 2) {
      for (u32 i = threadIdx.x; i < count; i += SUPPRESS_THREADS) {
        const u32 j = i ^ (apart == half ? 2 * half - 1 : apart);
        if (i >= j || j >= count) continue;
        const Candidate first = list[i], second = list[j];
        if (comes_before(second, first)) list[i] = second, list[j] = first;
      }
      __syncthreads();
    }
  }
}

INLINE float squared_length(float x, float y) { return x * x + y * y; }

// Whether two boxes of this block's image overlap too much for both to stay.
struct Overlap {
  const Call& call;
  float aspect;

  INLINE bool is_too_large(const Candidate& a, const Candidate& b) const {
    const float shared = fmaxf(fminf(a.x1, b.x1) - fmaxf(a.x0, b.x0), 0.0f) * fmaxf(fminf(a.y1, b.y1) - fmaxf(a.y0, b.y0), 0.0f);
    if (shared == 0.0f) return false;
    const float iou = shared / ((a.x1 - a.x0) * (a.y1 - a.y0) + (b.x1 - b.x0) * (b.y1 - b.y0) - shared);
    if (!call.with_distance) return iou > call.iou;
    const float apart = squared_length(((a.x0 + a.x1) - (b.x0 + b.x1)) / 2, ((a.y0 + a.y1) - (b.y0 + b.y1)) / 2 * aspect);
    const float around = squared_length(fmaxf(a.x1, b.x1) - fminf(a.x0, b.x0), (fmaxf(a.y1, b.y1) - fminf(a.y0, b.y0)) * aspect);
    return iou - powf(apart / around, call.distance_power) > call.iou;
  }
};

// One warp goes through the class that starts at `first`, best first.
INLINE void suppress_class(const Overlap& overlap, Candidate* list, u32 first, u32 count) {
  const u32 class_id = list[first].class_id;
  for (u32 i = first; i < count && list[i].class_id == class_id; ++i) {
    const Candidate best = list[i];
    if (best.group == DROPPED) continue;
    for (u32 j = i + 1 + threadIdx.x % 32; j < count && list[j].class_id == class_id; j += 32)
      if (overlap.is_too_large(best, list[j])) list[j].group = DROPPED;
    __syncwarp();
  }
}

// A thread a value, so that the writes to the host are few and wide.
template <class Survivor>
INLINE void write_rows(const Call& call, u32 count, Survivor survivor) {
  float* rows = call.rows + blockIdx.x * call.capacity * ROW;
  for (u32 value = threadIdx.x; value < count * ROW; value += SUPPRESS_THREADS) {
    const Candidate& box = survivor(value / ROW);
    rows[value] = value % ROW == ROW - 1 ? float(box.class_id) : reinterpret_cast<const float*>(&box)[value % ROW];
  }
  if (threadIdx.x == 0) call.counts[blockIdx.x] = count;
}

// A long list is sorted by class, suppressed a class a warp, and sorted again with the dropped last.
INLINE void suppress_long_list(const Call& call, const Overlap& overlap, Candidate* list, u32 count, u32& survivors) {
  sort_candidates(list, count);
  for (u32 i = threadIdx.x / 32; i < count; i += SUPPRESS_THREADS / 32)
    if (i == 0 || list[i - 1].class_id != list[i].class_id) suppress_class(overlap, list, i, count);
  __syncthreads();
  for (u32 i = threadIdx.x; i < count; i += SUPPRESS_THREADS)
    if (list[i].group != DROPPED) list[i].group = 0, atomicAdd(&survivors, 1u);
  __syncthreads();
  sort_candidates(list, count);
  write_rows(call, survivors, [&](u32 place) -> const Candidate& { return list[place]; });
}

// A short list needs no sort, and far fewer steps in turn. Bit j of a set stands for candidate j.
struct ShortList {
  static constexpr u32 WORDS = SHORT_LIST / 32;
  Candidate list[SHORT_LIST];
  u32 better[WORDS][SHORT_LIST], rivals[WORDS][SHORT_LIST];  // Its rivals drop it if they stay.
  u32 kept[WORDS], order[SHORT_LIST], survivors;

  INLINE void compare_all_pairs(const Overlap& overlap, u32 count, u32 words) {
    for (u32 word = 0; word < words; ++word) {
      const u32 j = 32 * word + threadIdx.x % 32;
      const Candidate other = list[j];
      for (u32 i = threadIdx.x / 32; i < count; i += SUPPRESS_THREADS / 32) {
        const Candidate box = list[i];
        const bool is_better = j < count && scores_higher(other, box);
        const bool is_rival = is_better && other.class_id == box.class_id && overlap.is_too_large(other, box);
        const u32 better_bits = __ballot_sync(~0u, is_better), rival_bits = __ballot_sync(~0u, is_rival);
        if (threadIdx.x % 32 == 0) better[word][i] = better_bits, rivals[word][i] = rival_bits;
      }
    }
  }

  // By one warp. Rivals are always better, so the only set that a round leaves as it is is the greedy one.
  INLINE void settle(u32 count, u32 words) {
    for (bool changed = true; changed;) {
      changed = false;
      for (u32 word = 0; word < words; ++word) {
        const u32 i = 32 * word + threadIdx.x, before = kept[word];
        u32 kept_rivals = 0;
        for (u32 other = 0; other < words; ++other) kept_rivals |= rivals[other][i] & kept[other];
        const u32 bits = __ballot_sync(~0u, i < count && !kept_rivals);
        __syncwarp();
        if (threadIdx.x == 0) kept[word] = bits;
        __syncwarp();
        changed |= bits != before;
      }
    }
  }

  INLINE void suppress(const Call& call, const Overlap& overlap, u32 count) {
    const u32 words = (count + 31) / 32, i = threadIdx.x;
    compare_all_pairs(overlap, count, words);
    __syncthreads();
    if (i < 32) settle(count, words);
    __syncthreads();
    u32 total = 0;
    for (u32 word = 0; word < words; ++word) total += __popc(kept[word]);
    if (i < count && kept[i / 32] >> i % 32 & 1) {
      u32 place = 0;
      for (u32 word = 0; word < words; ++word) place += __popc(better[word][i] & kept[word]);
      order[place] = i;
    }
    __syncthreads();
    write_rows(call, total, [&](u32 place) -> const Candidate& { return list[order[place]]; });
  }
};

static_assert(sizeof(ShortList) <= SHARED_BYTES && SHORT_LIST <= SUPPRESS_THREADS);

KERNEL(suppress_boxes, SUPPRESS_THREADS) {
  ShortList& shared = *reinterpret_cast<ShortList*>(shared_memory());
  Candidate* list = call.candidates + blockIdx.x * call.capacity;
  if (threadIdx.x < ShortList::WORDS) shared.kept[threadIdx.x] = ~0u;
  if (threadIdx.x == 0) shared.survivors = 0;
  const Overlap overlap{call, call.with_distance ? call.aspects[blockIdx.x] : 1.0f};
  await_previous_kernel();
  // The list is fetched beside its count, not after it. There is always room for a short one.
  const u32 count = call.found[blockIdx.x];
  if (threadIdx.x < SHORT_LIST) shared.list[threadIdx.x] = list[threadIdx.x];
  __syncthreads();
  if (threadIdx.x == 0) call.found[blockIdx.x] = 0;
  if (count <= SHORT_LIST) {
    shared.suppress(call, overlap, count);
  } else if (count <= call.capacity) {
    suppress_long_list(call, overlap, list, count, shared.survivors);
  } else if (threadIdx.x == 0) {
    call.counts[blockIdx.x] = -int(count);
  }
}
