"""Memory that shows any access outside it."""

import ctypes
import mmap

import numpy as np

from popcnn.backends.rounding import round_up

_CANARY = 0xFF  # as a float, NaN


class Guards:
    """Puts each buffer between two pages that fault, tight against one, with canaries on the rest.

    Buffers end at a guard page, or start at one if `at_start` is set. Their bytes start as junk.
    """

    def __init__(self):
        self.at_start = False
        self._canaries = []
        self._libc = ctypes.CDLL(None)
        self._libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

    def allocate(self, size):
        usable = round_up(size, mmap.PAGESIZE)
        pages = np.frombuffer(mmap.mmap(-1, usable + 2 * mmap.PAGESIZE), np.uint8)
        inside = pages[mmap.PAGESIZE : -mmap.PAGESIZE]
        inside[:] = _CANARY
        for offset in (0, mmap.PAGESIZE + usable):
            assert self._libc.mprotect(pages.ctypes.data + offset, mmap.PAGESIZE, 0) == 0
        start = 0 if self.at_start else usable - size
        self._canaries += [inside[:start], inside[start + size :]]
        return inside[start : start + size]

    def copy(self, array):
        copy = self.allocate(array.nbytes).view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy

    def check(self):
        assert all((canary == _CANARY).all() for canary in self._canaries), "a canary was written"
