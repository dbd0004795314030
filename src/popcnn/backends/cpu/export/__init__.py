"""A network as code that runs without Python, made of the same kernels as an engine's.

`object_file` compiles it for one of the `platforms`. It lays out the `workspace`, adds a detector's
`detection`, and counts a microcontroller's `stack`. `header` and `wasm_module` describe the result
to a C program and to a web page.
"""
