"""Exports: native, for the Cortex-M4, and as WebAssembly."""
