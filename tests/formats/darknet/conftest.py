import numpy as np
import pytest

import popcnn
from benchmarks import darknet


@pytest.fixture
def load_text(tmp_path, monkeypatch):
    """Loads layers, given as words, under a [net] of four lines. `values` follow the header."""
    monkeypatch.chdir(tmp_path)

    def load(layers, values=None, shape=(2, 4, 6), header=darknet.HEADER, net="", **options):
        sizes = "channels={} height={} width={}".format(*shape)
        (tmp_path / "net.cfg").write_text("\n".join(f"[net] {sizes} {net} {layers}".split()))
        if values is not None:
            parts = [np.asarray(part, "<f4").tobytes() for part in values]
            (tmp_path / "net.weights").write_bytes(b"".join([header, *parts]))
        return popcnn.load("net.cfg", weights=None if values is None else "net.weights", **options)

    return load
