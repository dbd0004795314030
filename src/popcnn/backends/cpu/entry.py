"""A program as a built-in Python function of its arrays: inputs, then outputs.

Reading the arrays' addresses in Python and calling through `ctypes` takes longer than a small
network does. This uses only CPython's stable interface and the first fields of NumPy's arrays.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from enum import IntEnum

import numpy as np

from popcnn.backends.cpu import memory
from popcnn.backends.cpu.ir import I64, POINTER, Function
from popcnn.backends.cpu.record import Record, address_of_function

# `PyArray_DATA` and `PyArray_DIMS`, which follow the object's header.
_DATA, _LENGTHS = object.__basicsize__, object.__basicsize__ + 2 * POINTER.size
_METH_FASTCALL = 0x80
_NAME = ctypes.create_string_buffer(b"run")

_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class _Field(IntEnum):
    """Of the array that is the function's `self`. It starts with a `PyMethodDef`."""

    NAME = 0
    CODE = 1
    FLAGS = 2
    DOC = 3
    CALL = 4
    RELEASE_GIL = 5
    TAKE_GIL = 6
    NEW_BOOL = 7


def write_entry(first_array: int) -> Function:
    """It notes where each array's address is, from that field of the call on, and calls `run`."""
    code = Function(POINTER, POINTER, I64, returns=POINTER)
    owner, arrays, count = code.parameters
    fields = Record((owner + _DATA).load(POINTER))
    call = Record(fields.pointer(_Field.CALL))

    with code.loop(0, count) as index:
        call[index + first_array] = arrays.item(index, POINTER) + _DATA
    batch = (arrays.load(POINTER) + _LENGTHS).load(POINTER).item(0)
    thread = code.call(fields.pointer(_Field.RELEASE_GIL), returns=POINTER)
    code.call("run", call.start, batch)
    code.call(fields.pointer(_Field.TAKE_GIL), thread)
    code.leave(code.call(fields.pointer(_Field.NEW_BOOL), 1, returns=POINTER))
    return code


def as_builtin(entry: int, call: int) -> Callable[..., object]:
    """The entry at this address, on one call's record. Both must outlive the function."""
    python = ctypes.pythonapi
    helpers = (python.PyEval_SaveThread, python.PyEval_RestoreThread, python.PyBool_FromLong)
    method = (ctypes.addressof(_NAME), entry, _METH_FASTCALL, 0)
    fields = np.array([*method, call, *map(address_of_function, helpers)], np.uint64)
    function: Callable[..., object] = _new_function(memory.address(fields), fields, None)
    return function
