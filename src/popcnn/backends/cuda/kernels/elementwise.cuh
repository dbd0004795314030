// The steps that have no convolution: epilogues alone, staging copies and data movement.

// A stage that is only an epilogue and a pool. A thread takes eight channels of a pixel, and TEAM
// neighbouring threads share out a large pool's taps. With no pool, it takes them in ITEMS pixels of a map,
// which share their tables and gates; or in as many images, if a map is one pixel.
template <class Stage, int THREADS, int EACH, int TEAM, class Barrier>
INLINE void elementwise(const Call& call, Barrier& barrier) {
  using Domain = typename Stage::Domain;
  constexpr u32 OCTETS = (Domain::CHANNELS + 7) / 8, LANES = OCTETS < 4 ? OCTETS : 4, PLANES = (OCTETS + 3) / 4;
  constexpr u32 ROUNDS = (Domain::TAPS + TEAM - 1) / TEAM;
  constexpr u32 IMAGES = Domain::PIXELS == 1 && Domain::TAPS == 1 ? EACH : 1;
  constexpr int ITEMS = Domain::TAPS > 1 || IMAGES * Domain::PIXELS % EACH ? 1 : EACH;
  constexpr u32 PIXELS = IMAGES * Domain::PIXELS / ITEMS, WIDTH = Domain::X::POOLED;
  constexpr int TAPS_UNROLLED = ROUNDS < 14 ? ROUNDS : 14;  // a large pool has few threads, so each needs many loads
  const u32 member = threadIdx.x % TEAM, items = (call.batch + IMAGES - 1) / IMAGES * PLANES * PIXELS * LANES;
  const u32 end = TEAM == 1 ? items : (items * TEAM + 31) / 32 * 32 / TEAM;  // whole warps shuffle
  barrier.wait();
  _Pragma("unroll 1") for (u32 i = (blockIdx.x * THREADS + threadIdx.x) / TEAM; i < end; i += gridDim.x * (THREADS / TEAM)) {
    const u32 plane = min(i, items - 1) / LANES / PIXELS, octet = plane % PLANES * 4 + i % LANES;
    Site pooled[ITEMS];
    UNROLL for (int n = 0; n < ITEMS; ++n) {
      const u32 image = plane / PLANES * IMAGES + n % IMAGES, pixel = i / LANES % PIXELS + n / IMAGES * PIXELS;
      const bool exists = IMAGES == 1 || image < call.batch, live = exists && i < items && octet < OCTETS;
      pooled[n] = {exists ? image : 0, pixel / WIDTH, pixel % WIDTH, octet % OCTETS * 8, live};
    }
    typename Stage::template Epilogue<8> epilogues[ITEMS];
#pragma unroll TAPS_UNROLLED
    for (u32 round = 0; round < ROUNDS; ++round) {
      const u32 tap = round * TEAM + member;
      Site at[ITEMS];
      // No load can pass a store, and one item's loads are too few bytes to keep the memory busy.
      UNROLL for (int n = 0; n < ITEMS; ++n) {
        at[n] = Domain::site(pooled[n], min(tap, Domain::TAPS - 1));
        at[n].repeated |= tap >= Domain::TAPS;
        at[n].live &= !at[n].repeated;
        epilogues[n].fetch_tensors(call, at[n]);
      }
      UNROLL for (int n = 0; n < ITEMS; ++n)
        epilogues[n].fetch_tables(call, at[n]), epilogues[n].apply(call, at[n], round == 0, 0);
    }
    UNROLL for (int n = 0; n < ITEMS; ++n) {
      UNROLL for (int mask = 1; mask < TEAM; mask *= 2)
        epilogues[n].merge(epilogues[n], [&](u32 word) { return __shfl_xor_sync(~0u, word, mask); }, true);
      pooled[n].live &= member == 0;
      epilogues[n].finish(call, pooled[n]);
    }
  }
}

// Term 0, 1 or 2 of the three bfloat16 numbers that add up to `x` exactly.
INLINE u32 bfloat16_term(float x, u32 term) {
  UNROLL for (u32 i = 0; i < 2; ++i) {
    const bool is_infinite = __float_as_uint(x) << 1 == 0xFF000000;
    if (i < term) x = is_infinite ? 0.f : x - __uint_as_float(__float_as_uint(x) & ~0xFFFFu);
  }
  return __float_as_uint(x) >> 16;
}

// Copies pixels or floats into the haloed form that a convolution reads. A thread takes a few words.
template <class Step, int THREADS, int WORDS_EACH, int TEAM, class Barrier>
INLINE void stage_input(const Call& call, Barrier& barrier) {
  using Domain = typename Step::Domain;
  using From = typename Step::From;
  using To = typename Step::To;
  constexpr Operand KIND = Step::KIND;
  constexpr u32 C = Domain::CHANNELS, PER_WORD = KIND == Operand::UINT8 ? 4 : 2;
  const u32 total = call.batch * Domain::PIXELS * To::PIXEL_WORDS;
  barrier.wait();
  for (u32 first = blockIdx.x * THREADS * WORDS_EACH + threadIdx.x; first < total;
       first += gridDim.x * THREADS * WORDS_EACH) {
    u32 words[WORDS_EACH] = {};
    Site at[WORDS_EACH];
    UNROLL for (int i = 0; i < WORDS_EACH; ++i) {
      const u32 index = first + i * THREADS, word = index % To::PIXEL_WORDS;
      at[i] = Domain::pooled_site(call, index / To::PIXEL_WORDS, word);
      UNROLL for (u32 j = 0; j < PER_WORD; ++j) {
        const u32 slot = word * PER_WORD + j;
        if constexpr (KIND == Operand::UINT8) words[i] |= slot < C ? u32(From::element(call, at[i], slot)) << 8 * j : 0;
        else if (slot < 3 * C) words[i] |= bfloat16_term(From::element(call, at[i], slot / 3), slot % 3) << 16 * j;
      }
    }
    UNROLL for (int i = 0; i < WORDS_EACH; ++i)
      if (at[i].live)
        *reinterpret_cast<u32*>(To::address(call, at[i].image, at[i].y, at[i].x, 4 * at[i].channel)) = words[i];
  }
}

// The same for images of up to four channels whose width is a multiple of four: four pixels
// come in as whole words, and go out as one vector.
template <class Step, int THREADS, int EACH, int TEAM, class Barrier>
INLINE void stage_images(const Call& call, Barrier& barrier) {
  using Domain = typename Step::Domain;
  using From = typename Step::From;
  constexpr u32 C = Domain::CHANNELS;
  barrier.wait();
  for (u32 first = blockIdx.x * THREADS * EACH + threadIdx.x; 4 * first < call.batch * Domain::PIXELS;
       first += gridDim.x * THREADS * EACH) {
    Stored<unsigned char, 4 * C> bytes[EACH];
    Site at[EACH];
    UNROLL for (int i = 0; i < EACH; ++i) {
      at[i] = Domain::pooled_site(call, 4 * (first + i * THREADS), 0);
      const u32* from = reinterpret_cast<const u32*>(&From::element(call, at[i], 0));
      UNROLL for (u32 j = 0; j < C; ++j) bytes[i].words[j] = at[i].live ? from[j] : 0;
    }
    UNROLL for (int i = 0; i < EACH; ++i) {
      u32 words[4] = {};
      UNROLL for (u32 j = 0; j < 4 * C; ++j) words[j / C] |= u32(bytes[i][j]) << j % C * 8;
      if (at[i].live) store_words<4>(Step::To::address(call, at[i].image, at[i].y, at[i].x), words);
    }
  }
}

// ---- Data movement: stages that read in an order of their own, and give values to `Stage::put`.

// Calls `work(item, member, live)` on TEAM neighbouring lanes for each item. Warps stay whole.
template <int THREADS, int TEAM, class Work>
INLINE void for_teams(u32 items, Work work) {
  const u32 end = (items + 32 / TEAM - 1) / (32 / TEAM) * (32 / TEAM);
  for (u32 i = blockIdx.x * (THREADS / TEAM) + threadIdx.x / TEAM; i < end; i += gridDim.x * (THREADS / TEAM))
    work(min(i, items - 1), threadIdx.x % TEAM, i < items);
}

template <u32 LENGTH, int STRIDE>
struct Run {};

INLINE int source_number(u32) { return 0; }

// The runs are a rearrangement's axes, the innermost first.
template <u32 LENGTH, int STRIDE, class... Outer>
INLINE int source_number(u32 number, Run<LENGTH, STRIDE>, Outer... outer) {
  return int(number % LENGTH) * STRIDE + source_number(number / LENGTH, outer...);
}

template <u32 OFFSET, class... Runs>
struct Rearranged {
  template <class Source>
  static INLINE auto pick(const Call&, u32 number, Source source) {
    return source(OFFSET + source_number(number, Runs()...));
  }
};

// An axis of LENGTH values, each INNER apart, becomes one of RESULTS. WEIGHTS is 0 for a maximum.
template <u32 LENGTH, u32 RESULTS, u32 INNER, u32 TAPS, u32 POSITIONS, u32 WEIGHTS, class Fill>
struct Resampled {
  template <class Source>
  static INLINE float pick(const Call& call, u32 number, Source source) {
    const u32 first = number / INNER / RESULTS * LENGTH * INNER + number % INNER;
    const char* row = call.pointers[0] + number / INNER % RESULTS * TAPS * 4;
    float total = 0;
    _Pragma("unroll 4") for (u32 tap = 0; tap < TAPS; ++tap) {
      const int position = read<int, Load::CONSTANT>(row + POSITIONS + 4 * tap);
      float x = position < 0 ? Fill()[0] : float(source(first + position * INNER));
      if constexpr (WEIGHTS != 0) x *= read<float, Load::CONSTANT>(row + WEIGHTS + 4 * tap);
      total = tap == 0 ? x : WEIGHTS ? total + x : max_or_nan(total, x);
    }
    return total;
  }
};

// Stores `value(image, channel, pixel)` for each of a stage's results.
template <class Stage, int THREADS, class Value>
INLINE void put_each(const Call& call, Value value) {
  using Domain = typename Stage::Domain;
  // Four channels at a time suit both planes and the caller's arrays.
  constexpr u32 C = Domain::CHANNELS, LANES = C < 4 ? C : 4, BANDS = (C + 3) / 4, PIXELS = Domain::PIXELS;
  for_teams<THREADS, 1>(call.batch * BANDS * PIXELS * LANES, [&](u32 i, u32, bool live) {
    const u32 pixel = i / LANES % PIXELS, band = i / LANES / PIXELS, channel = band % BANDS * 4 + i % LANES;
    if (!live || channel >= C) return;
    const Site at = Domain::pooled_site(call, band / BANDS * PIXELS + pixel, channel);
    Stage::put(call, at, value(at.image, channel, pixel));
  });
}

// Values are numbered in C, H, W order.
template <class Stage, int THREADS, int EACH, int TEAM, class Barrier>
INLINE void rearrange(const Call& call, Barrier& barrier) {
  using From = typename Stage::From;
  barrier.wait();
  put_each<Stage, THREADS>(call, [&](u32 image, u32 channel, u32 pixel) {
    return Stage::Picker::pick(call, channel * Stage::Domain::PIXELS + pixel, [&](u32 number) {
      const u32 line = number / From::WIDTH;
      return From::element(call, Site{image, line % From::HEIGHT, number % From::WIDTH}, line / From::HEIGHT);
    });
  });
}

// A team takes a pixel, and looks through its channels once for each result.
template <class Stage, int THREADS, int EACH, int TEAM, class Barrier>
INLINE void top_k(const Call& call, Barrier& barrier) {
  using Domain = typename Stage::Domain;
  using From = typename Stage::From;
  using Rank = unsigned long long;  // larger for a larger value, and then for an earlier channel
  barrier.wait();
  for_teams<THREADS, TEAM>(call.batch * Domain::PIXELS, [&](u32 pixel, u32 member, bool live) {
    Site at = Domain::pooled_site(call, pixel, 0);
    for (Rank previous = ~Rank(0); at.channel < Domain::CHANNELS; ++at.channel) {
      Rank best = 0;
      _Pragma("unroll 4") for (u32 channel = member; channel < From::CHANNELS; channel += TEAM) {
        const u32 bits = __float_as_uint(fmaxf(From::element(call, at, channel), __uint_as_float(0xFF800000)) + 0.f);
        const Rank rank = Rank(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~channel;
        if (rank < previous && rank > best) best = rank;
      }
      UNROLL for (int mask = 1; mask < TEAM; mask *= 2)
        best = max(best, Rank(__shfl_xor_sync(~0u, u32(best >> 32), mask)) << 32 | __shfl_xor_sync(~0u, u32(best), mask));
      previous = best;
      if (!live || member) continue;
      if constexpr (Stage::GIVES_INDICES) Stage::put(call, at, int(~u32(best)));
      else Stage::put(call, at, From::element(call, at, ~u32(best)));
    }
  });
}

// The softmax of COUNT values, which a team shares out.
template <u32 COUNT, int TEAM>
struct Softmax {
  float largest = -3.4028235e38f, total = 0;

  template <class Value>
  INLINE Softmax(u32 member, Value value) {
    const auto partner = [](float x, int mask) { return __uint_as_float(__shfl_xor_sync(~0u, __float_as_uint(x), mask)); };
    _Pragma("unroll 4") for (u32 i = member; i < COUNT; i += TEAM) largest = fmaxf(largest, value(i));
    UNROLL for (int mask = 1; mask < TEAM; mask *= 2) largest = fmaxf(largest, partner(largest, mask));
    _Pragma("unroll 4") for (u32 i = member; i < COUNT; i += TEAM) total += expf(value(i) - largest);
    UNROLL for (int mask = 1; mask < TEAM; mask *= 2) total += partner(total, mask);
  }

  INLINE float of(float x) const { return expf(x - largest) / total; }
};

template <class Stage, int THREADS, int EACH, int TEAM, class Barrier>
INLINE void softmax(const Call& call, Barrier& barrier) {
  using Domain = typename Stage::Domain;
  barrier.wait();
  for_teams<THREADS, TEAM>(call.batch * Domain::PIXELS, [&](u32 pixel, u32 member, bool live) {
    Site at = Domain::pooled_site(call, pixel, 0);
    const auto value = [&](u32 channel) -> float { return Stage::From::element(call, at, channel); };
    const Softmax<Domain::CHANNELS, TEAM> shares(member, value);
    for (at.channel = member; live && at.channel < Domain::CHANNELS; at.channel += TEAM)
      Stage::put(call, at, shares.of(value(at.channel)));
  });
}

enum class ClassScores { SIGMOID, SOFTMAX, LINEAR };

// A team takes a box. As a map, the result has a channel for each row of cells, a row for each box
// of those cells, and a column for each field.
template <class Stage, int THREADS, int EACH, int TEAM, class Barrier>
INLINE void decode_boxes(const Call& call, Barrier& barrier) {
  using From = typename Stage::From;
  constexpr u32 FIELDS = Stage::Domain::X::LENGTH, ANCHORS = From::CHANNELS / FIELDS, H = From::HEIGHT, W = From::WIDTH;
  constexpr bool SOFTMAX = Stage::CLASS_SCORES == ClassScores::SOFTMAX;
  const float scale = typename Stage::ScaleXY()[0];
  barrier.wait();
  for_teams<THREADS, TEAM>(call.batch * H * W * ANCHORS, [&](u32 box, u32 member, bool live) {
    const u32 anchor = box % ANCHORS, line = box / ANCHORS / W;
    const Site cell{line / H, line % H, box / ANCHORS % W};
    const auto raw = [&](u32 field) -> float { return From::element(call, cell, anchor * FIELDS + field); };
    const Softmax<SOFTMAX ? FIELDS - 5 : 0, SOFTMAX ? TEAM : 1> shares(member, [&](u32 i) { return raw(5 + i); });
    for (u32 field = member; live && field < FIELDS; field += TEAM) {
      const float x = raw(field);
      float y = (field < 5 ? Stage::SQUARED : Stage::CLASS_SCORES == ClassScores::LINEAR) ? x : __fdividef(1, 1 + __expf(-x));
      if (field < 2) y = ((field ? cell.y : cell.x) + y * scale - (scale - 1) / 2) / (field ? H : W);
      else if (field < 4)
        y = (Stage::SQUARED ? 4 * x * x : expf(x)) *
            read<float, Load::CONSTANT>(call.pointers[0] + Stage::ANCHORS + 8 * anchor + 4 * (field - 2));
      else if (SOFTMAX && field > 4) y = shares.of(x);
      Stage::put(call, Site{cell.image, box % (W * ANCHORS), field, cell.y, true}, y);
    }
  });
}
