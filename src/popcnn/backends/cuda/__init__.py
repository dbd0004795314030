"""Stages to CUDA C++ to a cubin, and their launches."""
