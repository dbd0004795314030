// What an epilogue keeps from one tap of a pool to the next.

template <int V>
INLINE void pool(bool first, Bits<V>& best, Bits<V> x) {
  best.word = first ? x.word : best.word | x.word;
}

// Two maxima to a register leave room for more warps.
template <int V>
INLINE void pool(bool first, Stored<short, V>& best, const Numbers<int, V>& x) {
  UNROLL for (int j = 0; j < V; j += 2) {
    const u32 pair = __byte_perm(x[j], x[j + 1], 0x5410);
    best.words[j / 2] = __vmaxs2(first ? 0x80008000 : best.words[j / 2], pair);
  }
}

template <class T, int V>
INLINE void pool(bool first, Stored<T, V>& best, const Numbers<T, V>& x) {
  UNROLL for (int j = 0; j < V; ++j) {
    if constexpr (IS_FLOAT<T>) best.set(j, first ? x[j] : max_or_nan(best[j], x[j]));
    else best.set(j, first ? x[j] : max(best[j], x[j]));
  }
}

template <int V>
INLINE void add_up(bool first, bool repeated, Stored<float, V>& total, const Numbers<float, V>& x) {
  UNROLL for (int j = 0; j < V; ++j) total.set(j, (first ? 0 : total[j]) + (repeated ? 0 : x[j]));
}

template <int V>
INLINE auto mean(const Stored<float, V>& total, float cells) {
  const float share = 1 / cells;
  FOR_CHANNELS(float, total[j] * share);
}

template <class T, int V>
INLINE void add_up(bool first, bool repeated, Numbers<long long, V>& total, const Numbers<T, V>& x) {
  UNROLL for (int j = 0; j < V; ++j) total.at[j] = (first ? 0 : total[j]) + (repeated ? 0 : x[j]);
}

// The total is lifted above 0, where division floors.
template <unsigned long long TAPS, int V>
INLINE auto rounded_mean(const Numbers<long long, V>& total) {
  constexpr u32 LIFT = 1u << 31;
  FOR_CHANNELS(int, (total[j] + LIFT * TAPS + TAPS / 2) / TAPS - LIFT);
}

// What another lane holds, where lanes share out a pool's taps. `fetch` is the shuffle.
template <class T, int V, class Fetch>
INLINE auto fetched(Stored<T, V> x, Fetch fetch) {
  UNROLL for (u32& word : x.words) word = fetch(word);
  return widen(x);
}

template <int V, class Fetch>
INLINE auto fetched(const Numbers<long long, V>& x, Fetch fetch) {
  FOR_CHANNELS(long long, (unsigned long long)fetch(u32(x[j] >> 32)) << 32 | fetch(u32(x[j])));
}

template <int V, class Fetch>
INLINE Bits<V> fetched(Bits<V> x, Fetch fetch) { return {fetch(x.word)}; }
