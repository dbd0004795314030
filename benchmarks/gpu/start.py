"""Prints the seconds from a model file to its first result, in a new process, beyond CUDA's start.

python -m benchmarks.gpu.start MODEL
"""

import sys
import time

from cuda.bindings import driver

driver.cuInit(0)
driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(0)[1])
start = time.perf_counter()

import numpy as np  # noqa: E402

import popcnn  # noqa: E402

model = popcnn.load(sys.argv[1])
channels, height, width = model.input_shapes[0]
model.compile("cuda")(np.zeros((1, height, width, channels), np.uint8))
print(time.perf_counter() - start)
