// A float convolution on the caller's pixels, and the 3x3 max pool of stride 2 after it, on wgmma.
// codegen/stem.py has the diagrams, and packs the filters.

// The windows of two neighbouring columns, as fp16. They slide down the image in registers.
// A unit is two bytes of a row, and the lanes of a quad take neighbouring units.
template <class Pixels, class Y, class X, u32 TERMS_, u32 FILTERS_>
struct SlidingWindows {
  static constexpr u32 TERMS = TERMS_, FILTERS = FILTERS_, C = Pixels::CHANNELS, PITCH = Pixels::WIDTH * C / 2;
  static constexpr u32 LEFT = (X::PAD * C + 1) / 2, ROW_WORDS = (X::PAD * C % 2 + X::SIZE * C + 7) / 8;
  static constexpr u32 WORDS = Y::SIZE * ROW_WORDS, NEW = Y::STRIDE * ROW_WORDS, STEPS = (WORDS + 1) / 2;

  const unsigned short* image;
  u32 unit;  // this lane's first
  u32 words[2][2 * STEPS] = {}, next[2][NEW];

  INLINE SlidingWindows(const Call& call, Site at)
      : image(reinterpret_cast<unsigned short*>(&Pixels::element(call, Site{at.image}, 0))),
        unit(at.x * (X::STRIDE * C / 2) - LEFT + threadIdx.x % 4) {
    read<WORDS>(words, at.y * Y::STRIDE - Y::PAD);
    UNROLL for (u32 i = 0; i < 2 * WORDS; ++i) words[i % 2][i / 2] = centred(words[i % 2][i / 2]);
  }

  // Asks for the rows that the windows of line `y` have and those of the line above lack.
  INLINE void fetch(u32 y) { read<NEW>(next, y * Y::STRIDE - Y::PAD + Y::SIZE - Y::STRIDE); }

  // For a whole warp's windows, in `count` lines from `y` on. A lane takes a row.
  INLINE void prefetch(u32 y, u32 count) const {
    const u32 middle = min(__shfl_sync(~0u, unit, 16), PITCH - 1);
    UNROLL for (u32 i = Y::SIZE; i < (count - 1) * Y::STRIDE + Y::SIZE; i += 32)
      if (const u32 row = y * Y::STRIDE - Y::PAD + i + threadIdx.x % 32; row < Pixels::HEIGHT)
        prefetch_to_l2(image + row * PITCH + middle);
  }

  INLINE void slide() {
    UNROLL for (u32 i = 0; i < 2 * WORDS; ++i)
      words[i % 2][i / 2] = i / 2 + NEW < WORDS ? words[i % 2][i / 2 + NEW] : centred(next[i % 2][i / 2 + NEW - WORDS]);
  }

 private:
  template <u32 COUNT, class Words>
  INLINE void read(Words& to, u32 top) const {
    const unsigned short* start = image + int(top * PITCH + unit);
    UNROLL for (u32 i = 0; i < 2 * COUNT; ++i) {
      const u32 row = i / 2 / ROW_WORDS, across = i % 2 * (X::STRIDE * C / 2) + i / 2 % ROW_WORDS * 4;
      to[i % 2][i / 2] = top + row < Pixels::HEIGHT && unit + across < PITCH ? start[row * PITCH + across] : 0;
    }
  }

  // 0x6400 is 1024 in fp16, where the last bit is worth 1. Then 1024 + 128 is subtracted.
  static INLINE u32 centred(u32 bytes) { return subtract_fp16_pairs(__byte_perm(bytes, 0x64, 0x4140), 0x64806480); }
};

// One line's sums in both columns, for 4 V filters in shared memory. `meanwhile` runs beside the products.
template <int V, class Windows, class Work>
INLINE void stem_multiply(Raw<V> (&raw)[2], const Windows& windows, Work meanwhile) {
  u32 a[Windows::STEPS][4], sums[2 * V];
  UNROLL for (u32 i = 0; i < 4 * Windows::STEPS; ++i) a[i / 4][i % 4] = windows.words[i % 2][i / 2], pin(a[i / 4][i % 4]);
  const unsigned long long filters = matrix_descriptor(shared_memory());
  wgmma_begin();
  wgmma_f16<0>(sums, a[0], filters);
  UNROLL for (u32 i = 1; i < Windows::STEPS * Windows::TERMS; ++i)
    wgmma_f16<1>(sums, a[i / Windows::TERMS], filters + i * 8 * V);
  meanwhile();
  wgmma_finish();
  UNROLL for (int i = 0; i < 2 * V; ++i) pin(sums[i]), raw[i / 2 % 2].part[i / 4 * 2 + i % 2] = sums[i];
}

// A band is four warps' columns, from the top of their images to the bottom. The bands' pooled lines
// are shared evenly among the warpgroups that have the same filters.
template <class Stage, class Windows, int THREADS, int V, class Barrier>
INLINE void stem_conv(const Call& call, Barrier& barrier) {
  using Domain = typename Stage::Domain;
  constexpr u32 GROUPS = (Domain::CHANNELS + 4 * V - 1) / (4 * V), VECTORS = Windows::STEPS * Windows::TERMS * 8 * V;
  constexpr u32 HEIGHT = Domain::Y::POOLED, WIDTH = Domain::X::POOLED, WARPS_ACROSS = (WIDTH + 6) / 7;
  const u32 group = blockIdx.x % GROUPS, lane = threadIdx.x % 32, channel = group * 4 * V + lane % 4 * 8;
  const uint4* filters = reinterpret_cast<const uint4*>(call.pointers[0] + Windows::FILTERS) + group * VECTORS;
  for (u32 i = threadIdx.x; i < VECTORS; i += THREADS) start_copy(shared_memory() + i, filters + i);
  finish_copies();
  publish_to_tensor_cores();
  __syncthreads();
  barrier.wait();

  const u32 warps = call.batch * WARPS_ACROSS, lines = (warps + 3) / 4 * HEIGHT;
  const u32 blocks = gridDim.x / GROUPS, warpgroups = blocks * (THREADS / 128), share = (lines + warpgroups - 1) / warpgroups;
  u32 line = (__shfl_sync(~0u, threadIdx.x / 128, 0) * blocks + blockIdx.x / GROUPS) * share;
  for (const u32 end = min(line + share, lines); line < end;) {
    const u32 warp = line / HEIGHT * 4 + threadIdx.x / 32 % 4, x = warp % WARPS_ACROSS * 7 + lane / 4 - 1;
    Site pooled{min(warp, warps - 1) / WARPS_ACROSS, line % HEIGHT, min(x, WIDTH - 1), channel, warp < warps && lane >= 4 && x < WIDTH};
    const auto site = [&](u32 y, u32 column) { return Site{pooled.image, y, 2 * pooled.x + column, channel, pooled.live}; };
    const auto above = [&] { return max(2 * pooled.y, 1u) - 1; };  // at the top, the first line counts twice
    typename Stage::template Epilogue<V> epilogues[2] = {};
    const auto take = [&](const Raw<V> (&raw)[2], u32 y, bool first) {
      UNROLL for (u32 i = 0; i < 2; ++i) {
        if (!first) epilogues[i].fetch_tables(call, site(y, i));
        epilogues[i].apply(call, site(y, i), first, raw[i]);
      }
    };
    Windows windows(call, site(above(), 0));
    Raw<V> even[2], odd[2];
    windows.fetch(above() + 1);
    stem_multiply(odd, windows, [] {});
    if (pooled.y) windows.slide();

    // Each line's epilogue runs while the next line is multiplied.
    _Pragma("unroll 1") for (bool has_begun = false;; has_begun = true, ++pooled.y, ++line) {
      windows.fetch(2 * pooled.y + 1);
      stem_multiply(even, windows, [&] {
        take(odd, above(), false);
        auto whole = epilogues[0];
        const u32 left = pooled.x ? (lane - 4) % 32 : lane;
        whole.merge(epilogues[1], [](u32 word) { return word; }, true);
        whole.merge(epilogues[1], [&](u32 word) { return __shfl_sync(~0u, word, left); }, true);
        take(odd, above(), true);
        whole.finish(call, Site{pooled.image, pooled.y - 1, pooled.x, channel, pooled.live && has_begun});
      });
      if (pooled.y == HEIGHT || line == end) break;
      windows.slide();
      windows.fetch(2 * pooled.y + 2);
      stem_multiply(odd, windows, [&] { take(even, 2 * pooled.y, false); });
      windows.slide();
    }
  }
}
