// The steps that a generated epilogue strings together. plan/raw_sums.py derives the sums.

#define FOR_CHANNELS(TYPE, VALUE)                            \
  Fragment<TYPE, V> result;                                   \
  UNROLL for (int j = 0; j < V; ++j) result.at[j] = (VALUE); \
  return result

template <int V, int GAIN>
INLINE Fragment<int, V> raw_sums(const Raw<V, GAIN>& raw) {
  FOR_CHANNELS(int, GAIN * raw.part[j] + raw.base);
}

template <int V, int GAIN, class Totals>
INLINE Fragment<int, V> binary_sums(const Raw<V, GAIN>& raw, const Totals& totals) {
  FOR_CHANNELS(int, 2 * GAIN * raw.part[j] + 2 * raw.base - totals[j]);
}

// `SCALE * raw - totals`. Near 1.5 * 2**23 a float's last bit is worth 1. `offsets` is that and the totals, negated.
template <int SCALE, int V, int GAIN, class Offsets>
INLINE Fragment<float, V> sums_as_floats(const Raw<V, GAIN>& raw, const Offsets& offsets) {
  u32 lift = SCALE * raw.base + 0x4B400000;
  pin(lift);
  FOR_CHANNELS(float, __uint_as_float(SCALE * GAIN * raw.part[j] + lift) + offsets[j]);
}

template <int V, class Centres>
INLINE Fragment<float, V> pixel_sums(const Raw<V>& raw, const Centres& centres, u32 scale) {
  FOR_CHANNELS(float, __fmul_rn(float(int(raw.part[j])) - centres[j], __uint_as_float(scale)));
}

template <int V>
INLINE Fragment<float, V> float_sums(const Raw<V>& raw) {
  FOR_CHANNELS(float, __uint_as_float(raw.part[j]));
}

// Filters were scaled by powers of two, to suit fp16.
template <int V, class Unscales, class Biases>
INLINE Fragment<float, V> biased_sums(const Raw<V>& raw, const Unscales& unscales, const Biases& biases) {
  FOR_CHANNELS(float, __fmaf_rn(__uint_as_float(raw.part[j]), unscales[j], biases[j]));
}

template <int V, int GAIN, class Centres>
INLINE Fragment<int, V> int8_sums(const Raw<V, GAIN>& raw, const Centres& centres) {
  FOR_CHANNELS(int, GAIN * raw.part[j] + raw.base - centres[j]);
}

template <class T, int V>
INLINE auto widen(const Stored<T, V>& x) {
  FOR_CHANNELS(decltype(x[0]), x[j]);
}

template <int V>
INLINE Bits<V> widen(Bits<V> x) { return x; }

template <int V, class Levels>
INLINE Bits<V> threshold(const Fragment<int, V>& x, const Levels& levels) {
  u32 failed = 0;
  UNROLL for (int j = V - 1; j >= 0; --j) failed = __funnelshift_l(x[j] - levels[j], failed, 1);
  return {~failed};
}

// The bits add up in the low half of a float, so that half the work leaves the integer units.
template <int V, class Levels>
INLINE Bits<V> threshold(const Fragment<float, V>& x, const Levels& levels) {
  float halves[2] = {0x1p23f, 0x1p23f};
  UNROLL for (int j = 0; j < V; ++j) halves[j / 16] = __fmaf_rn(x[j] >= levels[j], 1 << j % 16, halves[j / 16]);
  return {__byte_perm(__float_as_uint(halves[0]), __float_as_uint(halves[1]), 0x5410)};
}

template <int V, class Compute>
INLINE auto for_channels(Compute compute) {
  FOR_CHANNELS(float, compute(j));
}

template <int ADDED, int ALL, class A, class B, int V>
INLINE auto add(Site at, const Fragment<A, V>& x, const Fragment<B, V>& shortcut) {
  constexpr int GRAIN = ADDED % 8 ? 1 : 8;
  const auto takes = [&](int j) { return ADDED == ALL || at.channel_of(j / GRAIN * GRAIN) < ADDED; };
  FOR_CHANNELS(decltype(A() + B()), takes(j) ? x[j] + shortcut[j] : x[j]);
}

template <class T, int V>
INLINE auto as_float(const Fragment<T, V>& x) {
  FOR_CHANNELS(float, x[j]);
}

template <int V>
INLINE auto as_float(Bits<V> x) {
  FOR_CHANNELS(float, x.word >> j & 1 ? 1.f : -1.f);
}

// Four bytes at a time: `word(j)` holds channels j to j + 3.
template <int V, class Byte = unsigned char, class Word>
INLINE auto packed_bytes(Word word) {
  Packed<Byte, V> result;
  UNROLL for (int j = 0; j < V; j += 4) result.stored.words[j / 4] = word(j);
  UNROLL for (int j = 0; j < V; ++j) result.at[j] = result.stored[j];
  return result;
}

// The conversion saturates, and turns NaN into 0.
template <int BOUND, bool CAN_SATURATE, int V>
INLINE auto truncate(const Fragment<float, V>& x) {
  if constexpr (BOUND < 128 && !CAN_SATURATE) {
    return packed_bytes<V, signed char>([&](int j) { return truncate_to_bytes(x[j], x[j + 1], x[j + 2], x[j + 3]); });
  } else {
    FOR_CHANNELS(int, CAN_SATURATE ? max(-BOUND, min(BOUND, __float2int_rz(x[j]))) : __float2int_rz(x[j]));
  }
}

// Adding 1.5 * 2**23 rounds to an integer, ties to even. That must come before the zero point.
template <int ZERO, int HIGH, int V, class Factor>
INLINE auto quantize(const Fragment<float, V>& x, Factor factor) {
  const auto level = [&](int j) {
    const float y = ZERO ? x[j] * factor[j] + 0x1.8p23f + (ZERO - 0x1.8p23f) : x[j] * factor[j];
    return HIGH < 255 ? min_or_nan(y, HIGH) : y;
  };
  return packed_bytes<V>([&](int j) { return round_to_bytes(level(j), level(j + 1), level(j + 2), level(j + 3)); });
}

// Total holds `x * factor + bias`, though the two terms may wrap round. Shifted holds it after the shift.
template <class Total, class Shifted, int SHIFT, int LOW, int HIGH, int V, class Factors, class Upper, class Lower>
INLINE auto rescale(const Fragment<int, V>& x, const Factors& factors, const Upper& upper, const Lower& lower) {
  const auto limited = [&](int j) {
    const unsigned long long bias = (unsigned long long)upper[j] << 32 | u32(lower[j]);
    const Shifted y = Total((long long)x[j] * factors[j] + bias) >> SHIFT;
    return y < LOW ? LOW : y > HIGH ? HIGH : int(y);
  };
  FOR_CHANNELS(int, limited(j));
}

// ---- Integers of 16 bits, two to a register: half the instructions, and nothing to pack or unpack.

// Bit 15 of each of V halves. `pair(j)` holds channels j and j + 1.
template <int V, class Pair>
INLINE u32 sign_bits(Pair pair) {
  int word = 0;
  UNROLL for (int j = V - 8; j >= 0; j -= 8) {
    // Such a channel's byte is -1, and the weights are -1, -2, -4 ... -128.
    word = __dp4a(int(spread_sign_bits(pair(j), pair(j + 2))), int(0xF8FCFEFF), word << 8);
    word = __dp4a(int(spread_sign_bits(pair(j + 4), pair(j + 6))), int(0x80C0E0F0), word);
  }
  return word;
}

// With `margins = 0x8000 - level`, bit 15 is the answer.
template <int V, int GAIN>
INLINE Bits<V> threshold_in_pairs(const Raw<V, GAIN>& raw, const Stored<unsigned short, V>& margins) {
  return {sign_bits<V>([&](int j) {
    return raw.part[j + 1] * (GAIN << 16) + (raw.part[j] * GAIN + margins.words[j / 2]) + raw.base * 0x10001;
  })};
}

template <int V>
INLINE Bits<V> threshold_in_pairs(const Stored<short, V>& x, const Stored<short, V>& negated_levels) {
  return {~sign_bits<V>([&](int j) { return __vadd2(x.words[j / 2], negated_levels.words[j / 2]); })};
}

// Lifted by 0x8000, the low half never borrows from the high. `margins` is `0x8000 - totals`.
template <int V, int GAIN>
INLINE auto binary_sums_in_pairs(const Raw<V, GAIN>& raw, const Stored<unsigned short, V>& margins) {
  const u32 lift = raw.base * 0x20002 + 0x80008000;
  Stored<short, V> sums;
  UNROLL for (int j = 0; j < V; j += 2)
    sums.words[j / 2] = __vadd2(raw.part[j + 1] * (GAIN << 17) + (raw.part[j] * 2 * GAIN + lift), margins.words[j / 2]);
  return sums;
}

template <int V>
INLINE auto in_pairs(const Stored<signed char, V>& x) {
  Stored<short, V> pairs;
  UNROLL for (int i = 0; i < V / 2; ++i) pairs.words[i] = widen_bytes(x.words[i / 2], i % 2);
  return pairs;
}

// ADDED is whole octets, or ALL.
template <int ADDED, int ALL, int V>
INLINE auto add(Site at, Stored<short, V> x, const Stored<short, V>& shortcut) {
  UNROLL for (int i = 0; i < V / 2; ++i)
    if (ADDED == ALL || at.channel_of(i / 4 * 8) < ADDED) x.words[i] = __vadd2(x.words[i], shortcut.words[i]);
  return x;
}

// ---- Levels of a few bits.

// Bytes up to LIMIT, whose top bits are the levels. codegen/level_lines.py fits the lines.
template <int LIMIT, class Number, int V, class Slopes, class Offsets>
INLINE auto on_lines(const Fragment<Number, V>& x, const Slopes& slopes, const Offsets& offsets) {
  const auto byte = [&](int j) {
    const float y = __fmaf_rn(x[j], slopes[j], offsets[j]);
    return LIMIT < 255 ? fminf(y, LIMIT) : y;
  };
  return packed_bytes<V>([&](int j) { return round_to_bytes(byte(j), byte(j + 1), byte(j + 2), byte(j + 3)); });
}

template <int BITS, int V>
INLINE auto top_bits(const Packed<unsigned char, V>& x) {
  return packed_bytes<V>([&](int j) { return x.stored.words[j / 4] >> 8 - BITS & 0x01010101 * ((1 << BITS) - 1); });
}

// The planes' bits side by side, so that channel j's level starts at bit `start(j)` of `word(j)`.
template <int PLANES>
struct Interleaved {
  static constexpr int WIDTH = PLANES > 2 ? 4 : PLANES;
  static constexpr u32 MASK = (1 << PLANES) - 1, STARTS = ~0u / ((1 << WIDTH) - 1);
  u32 words[WIDTH] = {};

  INLINE Interleaved(const u32 (&planes)[PLANES]) {
    UNROLL for (int i = 0; i < WIDTH; ++i)
      UNROLL for (int p = 0; p < PLANES; ++p)
        words[i] = select_bits(STARTS << p, p > i ? planes[p] << p - i : planes[p] >> i - p, words[i]);
  }

  INLINE u32 word(int j) const { return words[j % WIDTH] >> j / 8 * 8; }
  static INLINE int start(int j) { return j % 8 / WIDTH * WIDTH; }
};

template <int V, int PLANES>
INLINE auto widen(BitPlanes<V, PLANES> x) {
  const Interleaved<PLANES> levels(x.words);
  FOR_CHANNELS(int, levels.word(j) >> levels.start(j) & levels.MASK);
}

// Each level is put into a power of two, where its lowest bit is worth 1.
template <int V, int PLANES>
INLINE auto as_float(BitPlanes<V, PLANES> x) {
  const Interleaved<PLANES> levels(x.words);
  const auto level = [&](int j) {
    const u32 power = 150 - levels.start(j) << 23;
    return __uint_as_float(select_bits(levels.MASK << levels.start(j), levels.word(j), power)) - __uint_as_float(power);
  };
  FOR_CHANNELS(float, level(j));
}

// ---- What an epilogue keeps from one tap of a pool to the next.

template <int V>
INLINE void pool(bool first, Bits<V>& best, Bits<V> x) {
  best.word = first ? x.word : best.word | x.word;
}

// The highest plane in which two levels differ tells the larger.
template <int V, int PLANES>
INLINE void pool(bool first, BitPlanes<V, PLANES>& best, BitPlanes<V, PLANES> x) {
  u32 larger = 0;
  UNROLL for (int p = 0; p < PLANES; ++p) larger = select_bits(x.words[p] ^ best.words[p], x.words[p], larger);
  UNROLL for (int p = 0; p < PLANES; ++p)
    best.words[p] = first ? x.words[p] : select_bits(larger, x.words[p], best.words[p]);
}

// Two maxima to a register leave room for more warps.
template <int V>
INLINE void pool(bool first, Stored<short, V>& best, const Stored<short, V>& x) {
  UNROLL for (int i = 0; i < V / 2; ++i) best.words[i] = first ? x.words[i] : __vmaxs2(best.words[i], x.words[i]);
}

template <int V>
INLINE void pool(bool first, Stored<short, V>& best, const Fragment<int, V>& x) {
  Stored<short, V> pairs;
  UNROLL for (int j = 0; j < V; ++j) pairs.set(j, x[j]);
  pool(first, best, pairs);
}

template <class T, int V>
INLINE void pool(bool first, Stored<T, V>& best, const Fragment<T, V>& x) {
  UNROLL for (int j = 0; j < V; ++j) {
    if constexpr (IS_FLOAT<T>) best.set(j, first ? x[j] : max_or_nan(best[j], x[j]));
    else best.set(j, first ? x[j] : max(best[j], x[j]));
  }
}

template <int V>
INLINE void add_up(bool first, bool repeated, Stored<float, V>& total, const Fragment<float, V>& x) {
  UNROLL for (int j = 0; j < V; ++j) total.set(j, (first ? 0 : total[j]) + (repeated ? 0 : x[j]));
}

template <int V>
INLINE auto mean(const Stored<float, V>& total, float cells) {
  const float share = 1 / cells;
  FOR_CHANNELS(float, total[j] * share);
}

template <class T, int V>
INLINE void add_up(bool first, bool repeated, Fragment<long long, V>& total, const Fragment<T, V>& x) {
  UNROLL for (int j = 0; j < V; ++j) total.at[j] = (first ? 0 : total[j]) + (repeated ? 0 : x[j]);
}

// The total is lifted above 0, where division floors.
template <unsigned long long TAPS, int V>
INLINE auto rounded_mean(const Fragment<long long, V>& total) {
  constexpr u32 LIFT = 1u << 31;
  FOR_CHANNELS(int, (total[j] + LIFT * TAPS + TAPS / 2) / TAPS - LIFT);
}

// What another lane holds, where lanes share out a pool's taps. `fetch` is the shuffle.
template <class T, int V, class Fetch>
INLINE auto fetched(Stored<T, V> x, Fetch fetch) {
  UNROLL for (u32& word : x.words) word = fetch(word);
  if constexpr (IS_SAME<T, short>) return x;
  else return widen(x);
}

template <int V, class Fetch>
INLINE auto fetched(const Fragment<long long, V>& x, Fetch fetch) {
  FOR_CHANNELS(long long, (unsigned long long)fetch(u32(x[j] >> 32)) << 32 | fetch(u32(x[j])));
}

template <int V, class Fetch>
INLINE Bits<V> fetched(Bits<V> x, Fetch fetch) { return {fetch(x.word)}; }

template <int V, int PLANES, class Fetch>
INLINE auto fetched(BitPlanes<V, PLANES> x, Fetch fetch) {
  UNROLL for (u32& word : x.words) word = fetch(word);
  return x;
}
