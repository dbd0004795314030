// From a detector's outputs to its boxes, as graph/boxes.py defines it. A unit is this file, then
// anchor_heads.cuh or box_tables.cuh, which selects the candidates, then suppression.cuh. The source
// before them gives PARTS, BOXES (of one image), ROW, LARGEST_CORNER, MOST_CLASSES, SHORT_LIST,
// SHARED_BYTES and the threads.

struct alignas(16) Candidate {
  float x0, y0, x1, y1, score;
  u32 class_id, box;
  u32 group;  // What it is sorted by first: its rivals' class; later, whether it is dropped.
};

INLINE bool is_sane(const Candidate& box) {
  return fabsf(box.x0) < LARGEST_CORNER && fabsf(box.y0) < LARGEST_CORNER && fabsf(box.x1) < LARGEST_CORNER &&
         fabsf(box.y1) < LARGEST_CORNER;
}

// A part is an anchor or a table. Their boxes are numbered one after another.
template <class Part>
struct CallWith {
  Part parts[PARTS];
  u32* found;             // For each image; 0 between calls.
  Candidate* candidates;  // `capacity` for each image.
  int* counts;            // On the host. If an image lacks room, minus the room that it needs.
  float* rows;            // On the host; `capacity` for each image.
  const float* aspects;   // On the host; one for each image, if `with_distance`.
  const float* margins;   // On the host; two for each image, if `with_margins`.
  long long capacity;
  float threshold, iou, distance_power;
  u32 with_distance, with_margins, across_classes;
  long long batch;

  INLINE const Part& part_of(u32 box) const {
    int number = 0;
    for (int next = 1; next < PARTS; ++next) number += box >= parts[next].first_box;
    return parts[number];
  }

  // Candidates with the same result may suppress each other.
  INLINE u32 rivals_class(const Candidate& box) const { return across_classes ? 0 : box.class_id; }

  INLINE bool passes(float score) const { return score > threshold && isfinite(score); }

  INLINE void add(u32 image, Candidate candidate, u32 box, u32 class_id, float score) const {
    candidate.score = score, candidate.class_id = class_id, candidate.box = box;
    candidate.group = rivals_class(candidate);
    const u32 slot = atomicAdd(found + image, 1u);
    if (slot < capacity) candidates[image * capacity + slot] = candidate;
  }
};
