// The steps that have no product.

// A stage that is only an epilogue and a pool. A thread takes eight channels of a pixel, and TEAM
// neighbouring threads share out a large pool's taps.
template <class Stage, int THREADS, int EACH, int TEAM, class Barrier>
INLINE void elementwise(const Call& call, Barrier& barrier) {
  using Domain = typename Stage::Domain;
  constexpr u32 OCTETS = (Domain::CHANNELS + 7) / 8, LANES = OCTETS < 4 ? OCTETS : 4, PLANES = (OCTETS + 3) / 4;
  constexpr u32 PIXELS = Domain::PIXELS, ROUNDS = (Domain::TAPS + TEAM - 1) / TEAM;
  constexpr int ITEMS_UNROLLED = Domain::TAPS > 1 ? 1 : EACH, TAPS_UNROLLED = ROUNDS <= 9 ? ROUNDS : 4;
  const u32 member = threadIdx.x % TEAM, items = call.batch * PLANES * PIXELS * LANES;
  const u32 end = TEAM == 1 ? items : (items * TEAM + 31) / 32 * 32 / TEAM;  // whole warps shuffle
  barrier.wait();
#pragma unroll ITEMS_UNROLLED
  for (u32 i = (blockIdx.x * THREADS + threadIdx.x) / TEAM; i < end; i += gridDim.x * (THREADS / TEAM)) {
    const u32 plane = i / LANES / PIXELS, octet = plane % PLANES * 4 + i % LANES;
    Site pooled = Domain::pooled_site(call, plane / PLANES * PIXELS + i / LANES % PIXELS, min(octet, OCTETS - 1) * 8);
    pooled.live &= octet < OCTETS;
    typename Stage::template Epilogue<8> epilogue;
#pragma unroll TAPS_UNROLLED
    for (u32 round = 0; round < ROUNDS; ++round) {
      const u32 tap = round * TEAM + member;
      Site at = Domain::site(pooled, min(tap, Domain::TAPS - 1));
      at.repeated |= tap >= Domain::TAPS;
      at.live &= !at.repeated;
      epilogue.fetch_tensors(call, at);
      epilogue.fetch_tables(call, at);
      epilogue.apply(call, at, round == 0, 0);
    }
    UNROLL for (int mask = 1; mask < TEAM; mask *= 2)
      epilogue.merge(epilogue, [&](u32 word) { return __shfl_xor_sync(~0u, word, mask); }, true);
    pooled.live &= member == 0;
    epilogue.finish(call, pooled);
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

// Copies pixels or floats into the haloed form that a product reads. A thread takes a few words.
template <class Step, int THREADS, int WORDS_EACH, int TEAM, class Barrier>
INLINE void stage_input(const Call& call, Barrier& barrier) {
  using Domain = typename Step::Domain;
  using From = typename Step::From;
  using To = typename Step::To;
  constexpr Operand KIND = Step::KIND;
  constexpr u32 C = Domain::CHANNELS, PER_WORD = KIND == Operand::PIXELS ? 4 : 2;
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
        if constexpr (KIND == Operand::PIXELS) words[i] |= slot < C ? u32(From::element(call, at[i], slot)) << 8 * j : 0;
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
