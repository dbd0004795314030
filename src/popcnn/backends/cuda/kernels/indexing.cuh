// Steps that go by positions which are computed at run time: see graph/operations/indexing.py.
// `Stage::Own` is the whole result, which a step may read back.

constexpr u32 NOWHERE = ~0u;

template <class Tensor>
constexpr u32 PIXELS_OF = Tensor::HEIGHT * Tensor::WIDTH;

template <class Tensor>
INLINE Site site_of(u32 image, u32 channel, u32 pixel) {
  return Site{image, pixel / Tensor::WIDTH, pixel % Tensor::WIDTH, channel, true};
}

template <class Tensor>
INLINE auto& value_at(const Call& call, u32 image, u32 channel, u32 pixel) {
  return Tensor::element(call, site_of<Tensor>(image, channel, pixel), channel);
}

// The pixel of `Stage::From` that a position names, or NOWHERE.
template <class Stage>
INLINE u32 named_pixel(const Call& call, u32 image, u32 channel, u32 index) {
  using Positions = typename Stage::Second;
  const float position = value_at<Positions>(call, image, Positions::CHANNELS == 1 ? 0 : channel, index);
  return position >= 0 && position < float(PIXELS_OF<typename Stage::From>) ? u32(position) : NOWHERE;
}

template <class Stage, int THREADS, int EACH, int TEAM, class Barrier>
INLINE void gather(const Call& call, Barrier& barrier) {
  barrier.wait();
  put_each<Stage, THREADS>(call, [&](u32 image, u32 channel, u32 index) {
    const u32 pixel = named_pixel<Stage>(call, image, channel, index);
    return pixel == NOWHERE ? 0.f : float(value_at<typename Stage::From>(call, image, channel, pixel));
  });
}

enum class Reduction { SECOND, ADD, MULTIPLY, MAXIMUM, MINIMUM };

template <Reduction HOW>
INLINE float reduced(float x, float update) {
  if constexpr (HOW == Reduction::ADD) return x + update;
  else if constexpr (HOW == Reduction::MULTIPLY) return x * update;
  else if constexpr (HOW == Reduction::MAXIMUM) return max_or_nan(x, update);
  else if constexpr (HOW == Reduction::MINIMUM) return -max_or_nan(-x, -update);
  else return update;
}

// A warp owns SPAN pixels of one channel, and looks through all the channel's positions for them.
// Updates of one pixel take turns in their own order, so every back end gives the same bits.
template <class Stage, int THREADS, int EACH, int TEAM, class Barrier>
INLINE void scatter(const Call& call, Barrier& barrier) {
  static_assert(TEAM == 32);
  using Own = typename Stage::Own;
  constexpr u32 C = Own::CHANNELS, PIXELS = PIXELS_OF<Own>, UPDATES = PIXELS_OF<typename Stage::Third>;
  constexpr u32 SPAN = Stage::SPAN, SPANS = (PIXELS + SPAN - 1) / SPAN;
  barrier.wait();
  for_teams<THREADS, TEAM>(call.batch * C * SPANS, [&](u32 item, u32 lane, bool) {
    const u32 image = item / SPANS / C, channel = item / SPANS % C;
    const u32 first = item % SPANS * SPAN, end = min(first + SPAN, PIXELS);
    const auto own = [&](u32 pixel) -> auto& { return value_at<Own>(call, image, channel, pixel); };
    for (u32 pixel = first + lane; pixel < end; pixel += 32)
      own(pixel) = float(value_at<typename Stage::From>(call, image, channel, pixel));
    __syncwarp();
    for (u32 start = 0; start < UPDATES; start += 32) {
      const u32 pixel = start + lane < UPDATES ? named_pixel<Stage>(call, image, channel, start + lane) : NOWHERE;
      const bool is_own = pixel >= first && pixel < end;
      if (!__ballot_sync(~0u, is_own)) continue;
      u32 turn = 0;
      UNROLL for (u32 other = 0; other < 31; ++other) turn += (__shfl_sync(~0u, pixel, other) == pixel) & (other < lane);
      for (u32 round = 0; __ballot_sync(~0u, is_own && turn >= round); ++round) {
        if (is_own && turn == round) {
          const float update = value_at<typename Stage::Third>(call, image, channel, start + lane);
          own(pixel) = reduced<Stage::REDUCTION>(own(pixel), update);
        }
        __syncwarp();
      }
    }
    for (u32 pixel = first + lane; pixel < end; pixel += 32)
      Stage::put(call, site_of<Own>(image, channel, pixel), float(own(pixel)));
  });
}

struct Corners {
  float top, left, bottom, right;

  INLINE float area() const { return max_or_nan(bottom - top, 0.f) * max_or_nan(right - left, 0.f); }

  INLINE float intersection_over_union(Corners b) const {
    const float shared = Corners{max_or_nan(top, b.top), max_or_nan(left, b.left),
                                 -max_or_nan(-bottom, -b.bottom), -max_or_nan(-right, -b.right)}.area();
    return shared / (area() + b.area() - shared);
  }
};

// A warp takes one channel of the scores. Each lane knows the best box that is left in its stripe of
// the boxes, so after a box is taken, only one stripe is searched again.
template <class Stage, int THREADS, int EACH, int TEAM, class Barrier>
INLINE void suppress(const Call& call, Barrier& barrier) {
  static_assert(TEAM == 32);
  using Own = typename Stage::Own;
  using Rank = unsigned long long;  // larger for a larger score, and then for an earlier box; 0 for none
  constexpr u32 C = Own::CHANNELS, COUNT = PIXELS_OF<Own>, BOXES = PIXELS_OF<typename Stage::From>;
  constexpr u32 STRIPE = (BOXES + 31) / 32;
  barrier.wait();
  for_teams<THREADS, TEAM>(call.batch * C, [&](u32 item, u32 lane, bool) {
    const u32 image = item / C, channel = item % C;
    const auto largest = [](Rank x) {
      UNROLL for (int mask = 1; mask < 32; mask *= 2)
        x = max(x, Rank(__shfl_xor_sync(~0u, u32(x >> 32), mask)) << 32 | __shfl_xor_sync(~0u, u32(x), mask));
      return x;
    };
    const auto best_in = [&](u32 stripe, Rank below) {
      Rank best = 0;
      for (u32 box = stripe * STRIPE + lane; box < min((stripe + 1) * STRIPE, BOXES); box += 32) {
        const float score = value_at<typename Stage::Second>(call, image, channel, box);
        const u32 bits = __float_as_uint(score + 0.f);
        const Rank rank = Rank(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~box;
        if (score == score && rank < below && rank > best) best = rank;
      }
      return largest(best);
    };
    const auto corners = [&](u32 box) {
      const auto side = [&](u32 field) -> float { return value_at<typename Stage::From>(call, image, field, box); };
      return Corners{side(0), side(1), side(2), side(3)};
    };
    const auto own = [&](u32 rank) -> auto& { return value_at<Own>(call, image, channel, rank); };

    Rank mine = 0;
    _Pragma("unroll 1") for (u32 stripe = 0; stripe < 32; ++stripe) {
      const Rank best = best_in(stripe, ~Rank(0));
      if (stripe == lane) mine = best;
    }
    u32 kept = 0;
    while (kept < COUNT) {
      const Rank best = largest(mine);
      if (!best) break;
      const u32 box = ~u32(best);
      const Rank next = best_in(box / STRIPE, best);
      if (box / STRIPE == lane) mine = next;
      const Corners candidate = corners(box);
      bool overlaps = false;
      for (u32 rank = lane; rank < kept; rank += 32)
        overlaps |= corners(u32(fminf(own(rank), BOXES - 1))).intersection_over_union(candidate) > typename Stage::Overlap()[0];
      if (__ballot_sync(~0u, overlaps)) continue;
      if (kept % 32 == lane) own(kept) = float(box);  // the lane that reads it back
      ++kept;
    }
    for (u32 rank = lane; rank < COUNT; rank += 32)
      Stage::put(call, site_of<Own>(image, channel, rank), rank < kept ? float(own(rank)) : -1.f);
  });
}
