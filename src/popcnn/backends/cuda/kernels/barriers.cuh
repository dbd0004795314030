// What a step waits on before it touches a tensor. Only its first `wait` waits.

// Each step is a kernel of its own.
struct KernelBoundary {
  bool pending = true;

  INLINE KernelBoundary() { release_next_kernel(); }

  INLINE void wait() {
    if (pending) await_previous_kernel();
    pending = false;
  }
};

// All steps in one cooperative launch. Each barrier adds exactly ROUND to a counter, so the counter
// is never reset and may wrap.
struct GridBarrier {
  static constexpr u32 ROUND = 1 << 16;
  u32* counter;
  u32 target = 0;
  bool pending = false;

  INLINE GridBarrier(const Call& call) : counter(reinterpret_cast<u32*>(call.pointers[1])) {
    if (threadIdx.x == 0) target = load_relaxed(counter);
  }

  INLINE void arrive() {
    wait();  // for the warps that had no task
    __syncthreads();
    target = (target & -ROUND) + ROUND;
    if (threadIdx.x == 0) add_release(counter, blockIdx.x ? 1 : ROUND + 1 - gridDim.x);
    pending = true;
  }

  // Warps get here from different places in the code, which __syncthreads does not allow.
  INLINE void wait() {
    if (!pending) return;
    pending = false;
    if (threadIdx.x == 0) {
      while (int(load_relaxed(counter) - target) < 0) {}
      load_acquire(counter);
    }
    sync_team(15, blockDim.x);
  }
};
