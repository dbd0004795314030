import os
import shutil
from pathlib import Path

import pytest

from popcnn.backends.cuda.driver import gpu_count


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party test data and recorded outputs, which is not in the repository."""
    folder = Path(os.environ.get("POPCNN_SHARED") or Path(__file__).parents[2] / "shared")
    if not folder.is_dir():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"no test data at {folder}; POPCNN_SHARED names another place")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    """One for the run: each worker's own folder lies in the run's."""
    own = tmp_path_factory.getbasetemp()
    folder = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        if "POPCNN_CACHE" not in os.environ:
            patch.setenv("POPCNN_CACHE", str(folder / "kernels"))
        yield


@pytest.fixture
def cxx_compiler():
    if not shutil.which("g++"):
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("emulating the CUDA kernels needs g++")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        stop = pytest.fail if os.environ.get("POPCNN_REQUIRE_GPU") else pytest.skip
        stop("no NVIDIA GPU")
