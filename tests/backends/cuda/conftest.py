import os
import shutil

import pytest


@pytest.fixture
def cxx_compiler():
    if not shutil.which("g++"):
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("emulating the CUDA kernels needs g++")
