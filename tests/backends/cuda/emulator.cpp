// Runs each CUDA thread as a fiber. It is built once, with optimisation, for all tests' kernels.

#include "emulated_ptx.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cstdlib>
#include <vector>

Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

struct Barrier { u32 arrived = 0, generation = 0; };
struct Warp { Barrier barrier; Lanes words[2]; };
struct Block { Barrier barriers[16]; Warp warps[32]; std::vector<uint4> shared; };
struct Fiber { ucontext_t entry; jmp_buf pause; Barrier* awaited; u32 generation, exchanges; bool started, done; };

std::vector<Block> blocks;
Fiber* current;
jmp_buf scheduler;
void (*kernel)(const void*);
const void* argument;

// Jumps, since `swapcontext` makes a system call each time.
__attribute__((noinline)) void yield() {
  if (!_setjmp(current->pause)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) void resume() {
  if (_setjmp(scheduler)) return;
  if (current->started) _longjmp(current->pause, 1);
  current->started = true;
  setcontext(&current->entry);
}

void sync(Barrier& barrier, u32 threads) {
  if (++barrier.arrived == threads) {
    barrier.arrived = 0, ++barrier.generation;
    return;
  }
  current->awaited = &barrier, current->generation = barrier.generation;
  yield();
}

// Two sets alternate, so that a fast lane cannot overwrite a slow one's view.
const Lanes& exchange(std::initializer_list<u32> mine) {
  Warp& warp = blocks[blockIdx.x].warps[threadIdx.x / 32];
  auto& words = warp.words[current->exchanges++ % 2];
  std::copy(mine.begin(), mine.end(), words[threadIdx.x % 32]);
  sync(warp.barrier, 32);
  return words;
}

void sync_block(int barrier, u32 threads) { sync(blocks[blockIdx.x].barriers[barrier], threads); }

uint4& shared_at(size_t index) { return blocks[blockIdx.x].shared.at(index); }

template <auto DOT>
void multiply_16x8(u32* d, const Lanes& a, Columns b) {
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 8; ++k) {
      const u32 filter = b.words[(lane % 4 * 2 + i % 2) * b.column + k / 4 * b.half + k % 4 * b.word];
      d[i] = DOT(a[lane / 4 * 4 + k % 4][k / 4 * 2 + i / 2], filter, d[i]);
    }
}

template void multiply_16x8<dot_and>(u32*, const Lanes&, Columns);
template void multiply_16x8<dot_u8_s8>(u32*, const Lanes&, Columns);
template void multiply_16x8<dot_bytes<int8_t>>(u32*, const Lanes&, Columns);
template void multiply_16x8<dot_bf16>(u32*, const Lanes&, Columns);
template void multiply_16x8<dot_f16>(u32*, const Lanes&, Columns);

void run_fiber() { kernel(argument), current->done = true, yield(); }

}  // namespace emulation

// Returns false if the threads deadlock.
extern "C" bool launch(void (*function)(const void*), const void* call, u32 grid, u32 threads, u32 shared) {
  using namespace emulation;
  constexpr size_t STACK = 1 << 16;
  kernel = function, argument = call, gridDim.x = grid, blockDim.x = threads;
  blocks.assign(grid, {});
  for (Block& block : blocks) block.shared.assign(shared / 16, {0xDEADBEEF, 0xDEADBEEF, 0xDEADBEEF, 0xDEADBEEF});
  std::vector<Fiber> fibers(grid * threads);
  char* stacks = static_cast<char*>(malloc(fibers.size() * STACK));
  for (size_t i = 0; i < fibers.size(); ++i) {
    getcontext(&fibers[i].entry);
    fibers[i].entry.uc_stack = {stacks + i * STACK, 0, STACK};
    makecontext(&fibers[i].entry, run_fiber, 0);
  }
  for (bool ran = true; ran;) {
    ran = false;
    for (size_t i = 0; i < fibers.size(); ++i) {
      current = &fibers[i];
      if (current->done || (current->awaited && current->awaited->generation == current->generation)) continue;
      current->awaited = nullptr, blockIdx.x = i / threads, threadIdx.x = i % threads, ran = true;
      resume();
    }
  }
  free(stacks);
  return std::all_of(fibers.begin(), fibers.end(), [](const Fiber& fiber) { return fiber.done; });
}

uint4* shared_memory() { return emulation::blocks[blockIdx.x].shared.data(); }
