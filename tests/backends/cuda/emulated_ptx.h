// Stands in for kernels/ptx.cuh and CUDA's built-ins, so that the kernels run on a CPU. The matrix
// instructions follow the fragment layouts of the PTX manual. emulator.cpp runs the threads.

#include <algorithm>
#include <cmath>
#include <cstdint>

#define INLINE inline
#define UNROLL
#define KERNEL(NAME, THREADS) extern "C" void NAME(const Call& call)
#define PAIRED_KERNEL(NAME, THREADS, CALL) extern "C" void NAME(const CALL& call)

using u32 = unsigned;
using std::isfinite;
using std::max;
using std::min;

struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct Index { u32 x; };
extern Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

using Lanes = u32[32][6];
// The operand B, with the distances between its columns, a column's halves, and a half's words.
struct Columns { const u32* words; int column, half, word; };

void yield();
void sync_block(int barrier, u32 threads);
const Lanes& exchange(std::initializer_list<u32> mine);  // gives every lane's words
uint4& shared_at(size_t index);                          // checks its bounds
template <auto DOT> void multiply_16x8(u32* d, const Lanes& a, Columns b);

}  // namespace emulation

// ---- Built-ins.

template <class T> T __ldg(const T* address) { return *address; }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fmaf_rn(float a, float b, float c) { return std::fma(a, b, c); }
inline int __float2int_rz(float x) { return x != x ? 0 : std::clamp<double>(x, INT32_MIN, INT32_MAX); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
template <class T> T atomicAdd(T* total, T x) { return (*total += x) - x; }
template <class T> void atomicMax(T* total, T x) { *total = max(*total, x); }
inline u32 __popc(u32 word) { return __builtin_popcount(word); }
inline u32 __funnelshift_l(u32 low, u32 high, u32 shift) { return (uint64_t(high) << 32 | low) << shift >> 32; }
inline u32 __vadd2(u32 a, u32 b) { return uint16_t(a + b) | (a >> 16) + (b >> 16) << 16; }
inline u32 __vmaxs2(u32 a, u32 b) { return uint16_t(max<short>(a, b)) | u32(max<short>(a >> 16, b >> 16)) << 16; }
inline u32 __shfl_sync(u32, u32 value, int lane) { return emulation::exchange({value})[lane][0]; }
inline u32 __shfl_xor_sync(u32, u32 value, int mask) { return emulation::exchange({value})[threadIdx.x % 32 ^ mask][0]; }
inline u32 __vmaxu2(u32 a, u32 b) { return max<uint16_t>(a, b) | max(a >> 16, b >> 16) << 16; }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf
inline void __syncwarp() { emulation::exchange({}); }
inline void __syncthreads() { emulation::sync_block(0, blockDim.x); }

inline u32 __ballot_sync(u32, bool vote) {
  const auto& lanes = emulation::exchange({vote});
  u32 bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= lanes[lane][0] << lane;
  return bits;
}

inline u32 __byte_perm(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i)
    result |= u32((uint64_t(high) << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

template <class Byte>
u32 dot_bytes(u32 a, u32 b, u32 sum) {
  for (int i = 0; i < 32; i += 8) sum += Byte(a >> i) * int8_t(b >> i);
  return sum;
}

inline int __dp4a(int a, int b, int sum) { return dot_bytes<int8_t>(a, b, sum); }

// ---- ptx.cuh.

uint4* shared_memory();

inline u32 spread_sign_bits(u32 low, u32 high) {
  return 255 * ((low >> 15 & 1) | low >> 31 << 8 | (high >> 15 & 1) << 16 | high >> 31 << 24);
}

inline u32 select_bits(u32 mask, u32 a, u32 b) { return (mask & a) | (~mask & b); }

inline u32 widen_bytes(u32 word, bool high) {
  return uint16_t(int8_t(word >> 16 * high)) | u32(int8_t(word >> 16 * high + 8)) << 16;
}

inline long long multiply_wide(int a, int b) { return 1ll * a * b; }
inline int subtract(int a, int b) { return a - b; }

inline int max_over_warp(int x) {
  for (const auto& lane : emulation::exchange({u32(x)})) x = max(x, int(lane[0]));
  return x;
}

inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }
// The compiler's own conversion is a slow call on a CPU without half precision.
inline float fp16_to_float(unsigned short bits) {
  if ((bits & 0x7C00) == 0x7C00) return __builtin_bit_cast(_Float16, bits);
  return __uint_as_float((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13) * 0x1p112f;
}

inline float fast_exp(float x) { return expf(x); }
inline float fast_divide(float a, float b) { return a / b; }

inline u32 round_to_bytes(float a, float b, float c, float d) {
  const auto byte = [](float x) { return u32(fminf(fmaxf(rintf(x), 0), 255)); };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}

inline u32 truncate_to_bytes(float a, float b, float c, float d) {
  const auto byte = [](float x) { return u32(uint8_t(std::clamp(__float2int_rz(x), -128, 127))); };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}

inline u32 pack_fp16(float low, float high) {
  const auto bits = [](float x) { return u32(__builtin_bit_cast(uint16_t, _Float16(x))); };
  return bits(low) | bits(high) << 16;
}

inline u32 subtract_fp16_pairs(u32 a, u32 b) {
  return pack_fp16(fp16_to_float(a) - fp16_to_float(b), fp16_to_float(a >> 16) - fp16_to_float(b >> 16));
}

inline void start_copy(uint4* to, const uint4* from) { emulation::shared_at(to - shared_memory()) = *from; }
inline void finish_copies() {}

inline void load_matrices(u32 (&words)[4], const uint4* first) {
  for (int i = 0; i < 4; ++i) words[i] = reinterpret_cast<const u32*>(first)[32 * i + threadIdx.x % 32];
}

inline u32 dot_f16(u32 a, u32 b, u32 sum) {
  const float low = fp16_to_float(a) * fp16_to_float(b), high = fp16_to_float(a >> 16) * fp16_to_float(b >> 16);
  return __float_as_uint(double(__uint_as_float(sum)) + low + high);
}

inline u32 dot_u8_s8(u32 a, u32 b, u32 sum) { return dot_bytes<uint8_t>(a, b, sum); }
inline u32 dot_and(u32 a, u32 b, u32 sum) { return sum + __popc(a & b); }
inline u32 dot_xor(u32 a, u32 b, u32 sum) { return sum + __popc(a ^ b); }

inline u32 dot_bf16(u32 a, u32 b, u32 sum) {
  const auto term = [](u32 word, int half) { return __uint_as_float(word >> 16 * half << 16); };
  return __float_as_uint(__uint_as_float(sum) + term(a, 0) * term(b, 0) + term(a, 1) * term(b, 1));
}

template <auto DOT>
void mma_16x8(u32 (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  const auto& lanes = emulation::exchange({a[0], a[1], a[2], a[3], b[0], b[1]});
  emulation::multiply_16x8<DOT>(d, lanes, {&lanes[0][4], 4 * 6, 1, 6});
}

template <auto DOT>
void mma_8x8(u32& d0, u32& d1, u32 a, u32 b) {
  const auto& lanes = emulation::exchange({a, b});
  const int lane = threadIdx.x % 32;
  for (int t = 0; t < 4; ++t) {
    d0 = DOT(lanes[lane / 4 * 4 + t][0], lanes[lane % 4 * 8 + t][1], d0);
    d1 = DOT(lanes[lane / 4 * 4 + t][0], lanes[lane % 4 * 8 + 4 + t][1], d1);
  }
}

constexpr auto mma_and = mma_16x8<dot_and>, mma_u8_s8 = mma_16x8<dot_u8_s8>, mma_bf16 = mma_16x8<dot_bf16>;
constexpr auto mma_16x8_s8_s8 = mma_16x8<dot_bytes<int8_t>>;
constexpr auto mma_8x8_s8_s8 = mma_8x8<dot_bytes<int8_t>>;
constexpr auto mma_f16 = mma_16x8<dot_f16>;
inline void mma_f16_half_step(u32 (&d)[4], u32 upper, u32 lower, u32 b) { mma_f16(d, {upper, lower, 0, 0}, {b, 0}); }
constexpr auto mma_8x8_xor = mma_8x8<dot_xor>, mma_8x8_u8_s8 = mma_8x8<dot_u8_s8>;

inline unsigned long long matrix_descriptor(const void* start) { return static_cast<const uint4*>(start) - shared_memory(); }

#define WGMMA(NAME, DOT)                                                                          \
  template <int ACCUMULATE, int COUNT>                                                            \
  void NAME(u32 (&d)[COUNT], const u32 (&a)[4], unsigned long long b) {                           \
    const auto& lanes = emulation::exchange({a[0], a[1], a[2], a[3]});                            \
    if (!ACCUMULATE) std::fill(d, d + COUNT, 0);                                                  \
    const u32* filters = &emulation::shared_at(b).x;                                              \
    emulation::shared_at(b + 4 * COUNT - 1);                                                      \
    for (int group = 0; group < COUNT / 4; ++group)                                               \
      emulation::multiply_16x8<DOT>(d + 4 * group, lanes, {filters + 64 * group, 4, 32, 1});      \
  }
WGMMA(wgmma_and, dot_and)
WGMMA(wgmma_u8_s8, dot_u8_s8)
WGMMA(wgmma_bf16, dot_bf16)
WGMMA(wgmma_f16, dot_f16)

inline void pin(u32&) {}
template <class T> void load_past_l1(T& value, const char* address) { value = *reinterpret_cast<const T*>(address); }
template <class T> void store_past_l1(char* address, T value) { *reinterpret_cast<T*>(address) = value; }
inline uint4 load_with_line(const char* address) { return *reinterpret_cast<const uint4*>(address); }
inline void prefetch_to_l2(const void*) {}
inline void wgmma_begin() {}
inline void wgmma_finish() {}
inline void publish_to_tensor_cores() {}
inline void release_next_kernel() {}
inline void await_previous_kernel() {}
inline void sync_team(int barrier, int threads) { emulation::sync_block(barrier, threads); }
inline void mbarrier_init(uint2* barrier, u32 count) { *barrier = {0, count}; }
inline void mbarrier_arrive(uint2* barrier) { ++barrier->x; }
inline void mbarrier_wait(uint2* barrier, u32 parity) { while (barrier->x / barrier->y % 2 == parity) emulation::yield(); }
inline void add_release(u32* counter, u32 amount) { *counter += amount; }
inline u32 load_relaxed(const u32* counter) { return emulation::yield(), *counter; }
inline u32 load_acquire(const u32* counter) { return *counter; }
