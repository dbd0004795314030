import os
import runpy
import shutil
import time

import pytest

from popcnn import source_digest


@pytest.fixture
def package(tmp_path):
    shutil.copy(source_digest.__file__, tmp_path)
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/direct.py").write_text("ROWS = 6")
    return tmp_path


def imported(package):
    return runpy.run_path(package / "source_digest.py")["source_digest"]


def test_the_digest_follows_the_content_alone(package):
    digests = []
    for text in ("ROWS = 6", "ROWS = 4", "ROWS = 6"):
        (package / "kernels/direct.py").write_text(text)
        digests.append(imported(package)())
    assert digests[0] == digests[2] != digests[1]
    assert None not in digests


@pytest.mark.parametrize("asked_before", [False, True])
def test_a_process_that_outlives_its_source_has_no_digest(package, asked_before):
    digest, path = imported(package), package / "kernels/direct.py"
    assert not asked_before or digest()
    time.sleep(0.02)  # a file's time is that of the system's last tick
    path.write_text("ROWS = 4")
    os.utime(path, (0, 0))
    assert digest() is None


def test_a_removed_file_leaves_no_digest(package):
    digest = imported(package)
    assert digest()
    (package / "kernels/direct.py").unlink()
    assert digest() is None
