// The built-ins that only the kernels for pictures and boxes use. It follows emulated_ptx.h.

using std::isfinite;

#define atomicAdd(COUNTER, AMOUNT) ((*(COUNTER) += (AMOUNT)) - (AMOUNT))
#define __syncwarp() emulation::exchange({})
