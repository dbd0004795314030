"""The CPU back end: stages to LLVM IR to machine code. Each line imports only from those below it.

backend               the device, as the engine sees it
runtime/              detects the host, caches and loads object code, and calls it
codegen/              from a plan and a target to object code, without looking at the host
kernels/              the IR of one stage; `table.py` chooses each convolution's microkernel
target, memory, ir    instruction sets; layouts and buffers; a vocabulary for writing IR
"""
