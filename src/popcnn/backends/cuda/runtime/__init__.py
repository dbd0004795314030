"""Compiles, loads and launches what codegen/ writes. It needs NVIDIA's packages."""
