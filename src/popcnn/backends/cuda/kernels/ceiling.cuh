// The matrix instruction alone, with no loads and no epilogue: the most that a stage could reach.

constexpr int CEILING_ROUNDS = 1024;

// Each round, a warp multiplies 32 rows by 64 channels over one step.
template <Operand KIND>
INLINE void ceiling(const Call& call) {
  const u32 noise = threadIdx.x * 0x9E3779B9 & 0x3F7F3F7F;  // finite as bfloat16
  u32 total = 0;
  if constexpr (PATH == Path::WGMMA) {
    constexpr int WORDS = WarpgroupSums<KIND, 32>::STEP_BYTES / 4;
    for (int i = threadIdx.x; i < WORDS; i += blockDim.x) reinterpret_cast<u32*>(shared_memory())[i] = noise;
    publish_to_tensor_cores();
    __syncthreads();
    WarpgroupSums<KIND, 32> sums = {};
    u32 a[4] = {noise, noise >> 8, noise >> 16, noise << 8};
    _Pragma("unroll 1") for (int round = 0; round < CEILING_ROUNDS; round += 16) {
      UNROLL for (u32& word : a) pin(word);
      wgmma_begin();
      UNROLL for (int i = 0; i < 16; ++i) sums.template multiply<1>(a, matrix_descriptor(shared_memory()));
      sums.finish();
    }
    UNROLL for (u32 sum : sums.sums) total ^= sum;
  } else {
    WarpSums<KIND, 2, 8> sums;
    u32 a[2][4], b[8][2];
    UNROLL for (int i = 0; i < 16; ++i) a[i / 4 % 2][i % 4] = b[i / 2][i % 2] = noise + i;
    _Pragma("unroll 1") for (int round = 0; round < CEILING_ROUNDS; ++round) {
      UNROLL for (int i = 0; i < 16; ++i) pin(a[i / 4 % 2][i % 4]), pin(b[i / 2][i % 2]);
      sums.multiply(a, b);
    }
    UNROLL for (int row = 0; row < 4; ++row) UNROLL for (u32 sum : sums.raw(row).part) total ^= sum;
  }
  if (call.batch) *reinterpret_cast<u32*>(call.pointers[0]) = total;  // never true: it keeps the work alive
}

KERNEL(ceiling_BITS, 384) { ceiling<Operand::BITS>(call); }
KERNEL(ceiling_PIXELS, 384) { ceiling<Operand::PIXELS>(call); }
KERNEL(ceiling_FLOAT, 384) { ceiling<Operand::FLOAT>(call); }
