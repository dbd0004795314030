"""The targets of an export, by the names that `--target` takes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from popcnn.backends.cpu.ir import F32, I32
from popcnn.backends.cpu.target import CORTEX_M4, INSTRUCTION_SETS, SIMD128, InstructionSet, Target
from popcnn.errors import InputError

NATIVE, WASM = "native", "wasm32"


@dataclass(frozen=True)
class Platform:
    target: Target
    needs: str  # for the header: what runs the code
    relocation: str = "pic"  # LLVM's model. This one suits programs and shared libraries alike
    is_bare_metal: bool = False  # then the stack is counted, as part of the RAM
    flushes_subnormals: bool = False  # whether its vectors take them for 0, unlike its scalars


_V3 = frozenset({"sse2", "ssse3", "avx", "avx2", "fma"})
_X86_V3 = Target(INSTRUCTION_SETS["avx2"], "x86_64-unknown-linux-gnu", "x86-64-v3", _V3)
_AVX512 = INSTRUCTION_SETS["avx512"]
_X86_V4 = replace(_X86_V3, isa=_AVX512, cpu="x86-64-v4", features=_V3 | _AVX512.needs)

_NEON = INSTRUCTION_SETS["neon"]
_AARCH64 = Target(_NEON, "aarch64-unknown-linux-gnu", "generic", _NEON.needs)
_AARCH64_DOT = replace(_AARCH64, features=_NEON.needs | {"dotprod"})
_APPLE = replace(_AARCH64_DOT, triple="arm64-apple-macos11", cpu="apple-m1")
# LLVM's armv7 has NEON. The feature's name is left out, since it selects AArch64's intrinsics.
# Without its machine scheduler, or with tiles that fill all 16 registers, it spills accumulators.
_ARMV7 = Target(
    InstructionSet("armv7", 16, 12, has_vpadd=True),
    "armv7-unknown-linux-gnueabihf",
    "generic",
    frozenset({"vfp3", "use-misched"}),
    index=I32,
)
# Every engine that has SIMD has these. LLVM's default adds features that older linkers reject.
_WASM_FEATURES = SIMD128.needs | {"sign-ext", "nontrapping-fptoint"}
_WASM = Target(SIMD128, "wasm32-unknown-unknown", "mvp", _WASM_FEATURES, index=I32)


def _cortex_m4(environment: str, float_abi: str) -> Platform:
    triple = f"thumbv7em-unknown-none-{environment}"
    target = Target(CORTEX_M4, triple, "cortex-m4", CORTEX_M4.needs, index=I32, widest_float=F32)
    needs = f"a Cortex-M4 with its FPU, and -mfloat-abi={float_abi}"
    return Platform(target, needs, "static", is_bare_metal=True)


def _for_windows(target: Target) -> Target:
    """Any Windows linker takes MinGW's objects. MSVC's would need the C library's `_fltused`."""
    return replace(target, triple=f"{target.triple.partition('-')[0]}-w64-windows-gnu")


PLATFORMS = {
    "x86-64-v3": Platform(_X86_V3, "Linux, on x86-64 with AVX2"),
    "x86-64-v4": Platform(_X86_V4, "Linux, on x86-64 with AVX-512"),
    "aarch64": Platform(_AARCH64, "Linux, on any 64-bit Arm"),
    "aarch64-dotprod": Platform(_AARCH64_DOT, "Linux, on 64-bit Arm with the dot product"),
    "armv7": Platform(
        _ARMV7, "Linux with the hard-float ABI, on Armv7-A with NEON", flushes_subnormals=True
    ),
    "cortex-m4": _cortex_m4("eabihf", "hard"),
    "cortex-m4-softfp": _cortex_m4("eabi", "softfp"),
    WASM: Platform(_WASM, "WebAssembly with SIMD", "static"),
    "x86-64-v3-macos": Platform(
        replace(_X86_V3, triple="x86_64-apple-macos11"), "macOS, on x86-64 with AVX2"
    ),
    "aarch64-macos": Platform(_APPLE, "macOS, on Apple silicon"),
    "x86-64-v3-windows": Platform(_for_windows(_X86_V3), "Windows, on x86-64 with AVX2"),
    "x86-64-v4-windows": Platform(_for_windows(_X86_V4), "Windows, on x86-64 with AVX-512"),
    "aarch64-windows": Platform(_for_windows(_AARCH64), "Windows, on 64-bit Arm"),
}


def platform_named(name: str) -> Platform:
    if name not in PLATFORMS:
        raise InputError(f"there is no target {name!r}. Use {NATIVE}, {', '.join(PLATFORMS)}")
    return PLATFORMS[name]


def native_platform(host: Target) -> Platform:
    if host.isa.has_tiles:  # a program would first have to ask the system for AMX's registers
        host = replace(host, isa=_AVX512)
    needs = f"{host.triple}, on a CPU with every feature of the exporting one ({host.cpu})"
    return Platform(_for_windows(host) if "windows" in host.triple else host, needs)
