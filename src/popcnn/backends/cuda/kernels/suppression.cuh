// Greedy suppression of the candidates: a block for each image.

constexpr u32 DROPPED = ~0u;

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
  float aspect, margin_x, margin_y;

  INLINE bool is_too_large(Candidate a, Candidate b) const {
    a.x1 += margin_x, b.x1 += margin_x, a.y1 += margin_y, b.y1 += margin_y;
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
  const Call& call = overlap.call;
  const u32 class_id = call.rivals_class(list[first]);
  for (u32 i = first; i < count && call.rivals_class(list[i]) == class_id; ++i) {
    const Candidate best = list[i];
    if (best.group == DROPPED) continue;
    for (u32 j = i + 1 + threadIdx.x % 32; j < count && call.rivals_class(list[j]) == class_id; j += 32)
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
    if (i == 0 || call.rivals_class(list[i - 1]) != call.rivals_class(list[i])) suppress_class(overlap, list, i, count);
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
        const bool is_rival = is_better && other.group == box.group && overlap.is_too_large(other, box);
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
  Overlap overlap{call, call.with_distance ? call.aspects[blockIdx.x] : 1.0f, 0.0f, 0.0f};
  if (call.with_margins) overlap.margin_x = call.margins[2 * blockIdx.x], overlap.margin_y = call.margins[2 * blockIdx.x + 1];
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
