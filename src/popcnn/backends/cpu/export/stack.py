"""The stack that Thumb-2 code needs, read from its assembly. LLVM gives no other account of it."""

from __future__ import annotations

import re

# Without it, a frame could grow by an amount that depends on the caller's stack pointer.
FIXED_FRAMES = '"no-realign-stack"'

_FUNCTION = re.compile(r"^(\w+):\n\s*\.fnstart$(.*?)\.fnend$", re.MULTILINE | re.DOTALL)
_PUSHED = re.compile(r"\b(v?push)\S*\s+\{(.*)\}")
_RESERVED = re.compile(r"(?:\bsub\S*\s+(?:sp, )+#|\[sp, #-)(\d+)")
_CALLED = re.compile(r"^\s*b\S*\s+([A-Za-z_]\w*)$", re.MULTILINE)  # labels start with a dot
_REGISTER_BYTES = {"push": 4, "vpush": 8}


def deepest_stack(assembly: str) -> int:
    """In bytes, over all chains of calls. No function is recursive."""
    bodies = dict(_FUNCTION.findall(assembly))

    def depth(name: str) -> int:
        body = bodies[name]
        frame = sum(
            _REGISTER_BYTES[x] * len(names.split(",")) for x, names in _PUSHED.findall(body)
        )
        frame += sum(map(int, _RESERVED.findall(body)))
        return frame + max(map(depth, bodies.keys() & _CALLED.findall(body)), default=0)

    return max(map(depth, bodies))
