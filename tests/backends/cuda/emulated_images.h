// The built-ins that only the kernels for images and boxes use. It follows emulated_ptx.h.

using std::isfinite;

#define atomicAdd(COUNTER, AMOUNT) ((*(COUNTER) += (AMOUNT)) - (AMOUNT))

u32 __ballot_sync(u32, bool vote) {
  const auto& lanes = emulation::exchange({vote});
  u32 bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= lanes[lane][0] << lane;
  return bits;
}
