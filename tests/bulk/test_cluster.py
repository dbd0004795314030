"""Real Ray clusters, on loopback alone. Each start is slow, so there are only two."""

import contextlib
import ipaddress
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from popcnn.demo.samples import MODEL
from tests.support.detectors import toy_detector

INPUTS = ("photos", "gate.png", "photos")

# For every Python process of a cluster: notes and stops any attempt to leave this machine.
GUARD = """
import os, sys

def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        with open(os.path.join(os.path.dirname(__file__), "attempts"), "a") as file:
            print(event, host, sys.argv[0], file=file)
        raise OSError("only loopback")

sys.addaudithook(guard)
"""

# On two nodes: a job whose last chunk kills its worker, then `Predictor` in a user's own pipeline.
TWO_NODES = """
import json, os, sys, time, warnings
from pathlib import Path

import popcnn
from popcnn.bulk import Predictor, cluster, inputs, job, loopback, rows

options = loopback.keep_ray_on_loopback()
import ray.cluster_utils

model, images = popcnn.load(sys.argv[1]), sys.argv[2:]

class Rows(rows.RowFormat):
    def encode(self, batch, predictions):
        Path("node-" + ray.get_runtime_context().get_node_id()).touch()
        while len(list(Path().glob("node-*"))) < 2:  # so that both nodes get work
            time.sleep(0.05)
        if batch.origins[0].path == images[-1]:
            with open("deaths", "a") as file:
                file.write("x")
            os._exit(1)
        return super().encode(batch, predictions)

nodes, report = ray.cluster_utils.Cluster(), {"rows": []}
try:
    for _ in range(2):
        nodes.add_node(num_cpus=1, **options)
    cluster._RETRIES = 0
    work = job.Job(model, Rows("json", False), "cpu")
    chunks = [inputs.Chunk((path,)) for path in images]
    with cluster.run_on_ray(work, chunks, nodes.address, []) as results:
        warnings.filterwarnings("error", ".*ray_remote_args")
        try:
            report["rows"].extend(json.loads(result.text) for result in results)
        except popcnn.DeviceError as error:
            report["error"] = str(error)

    ray.init(nodes.address)
    pixels = ray.data.read_images(images, include_paths=True, override_num_blocks=2)
    report["predicted"] = pixels.map_batches(
        Predictor,
        batch_size=2,
        fn_constructor_args=(model,),
        fn_constructor_kwargs={"device": "cpu"},
        compute=ray.data.ActorPoolStrategy(size=1),
    ).take_all()
finally:
    ray.shutdown()
    nodes.shutdown()
Path("report.json").write_text(json.dumps(report, default=lambda array: array.tolist()))
"""


@pytest.fixture(autouse=True)
def private_ray(tmp_path, monkeypatch):
    (guard := tmp_path / "guard").mkdir()
    (guard / "sitecustomize.py").write_text(GUARD)
    (guard / "attempts").touch()
    monkeypatch.setenv("PYTHONPATH", str(guard), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path))  # where Ray keeps a token
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as short:
        monkeypatch.setenv("RAY_TMPDIR", short)  # a socket's path has at most 107 bytes
        yield
    assert (guard / "attempts").read_text() == ""


def addresses_of(family):
    found = set()
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            found |= {
                end.ip for x in process.net_connections() for end in (x.laddr, x.raddr) if end
            }
    return {ipaddress.ip_address(text.removeprefix("::ffff:")) for text in found}


def test_two_nodes_give_this_machines_results_and_end_at_a_chunk_that_kills_workers(run):
    images = [str(Path(f"photos/{n}.png").resolve()) for n in range(10, 22)]
    subprocess.run([sys.executable, "-c", TWO_NODES, MODEL, *images], check=True, timeout=240)
    report = json.loads(Path("report.json").read_text())
    expected = list(map(json.loads, run(*images, "--json").out.splitlines()))
    assert report["rows"] == expected[:-1]
    assert f"die each time they have the 1 input(s) from {images[-1]}" in report["error"]
    assert Path("deaths").read_text() == "x"
    predicted = sorted(report["predicted"], key=lambda row: row["path"])
    assert [row | {"index": None} for row in predicted] == expected


def test_an_address_with_no_cluster_is_refused_at_once(start):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        process = start("photos", f"--ray=127.0.0.1:{unused.getsockname()[1]}")
        errors = process.communicate(timeout=60)[1]
    assert (process.returncode, errors.startswith("error: cannot use Ray at 127")) == (1, True)


def test_a_local_cluster_stays_on_loopback_resumes_a_run_and_outlives_a_worker(run, start, gate):
    toy_detector().save("toy.popcnn")
    flags = (*INPUTS, "--threshold=0.8", "--threads=1", "--resume")
    first = start(*flags, "--output=ray.csv", model="toy.popcnn")
    with gate.reached(first):
        first.kill()
    first.wait()
    assert b'"chunks": 10' in Path(".ray.csv.progress").read_bytes()

    gate.close()
    process = start(*flags, "--output=ray.csv", "--ray=local", model="toy.popcnn")
    with gate.reached(process):
        family = psutil.Process(process.pid).children(recursive=True)
        addresses = addresses_of([psutil.Process(process.pid), *family])
        assert addresses and all(address.is_loopback for address in addresses)
        assert not any("dashboard.py" in " ".join(member.cmdline()) for member in family)
        (worker,) = (member for member in family if "_Worker" in " ".join(member.cmdline()))
        worker.kill()  # in the middle of a chunk
        printed, errors = process.communicate(timeout=120)
    assert (process.returncode, printed) == (1, "")
    alone = run(*flags, "--output=one.csv", model="toy.popcnn").err.splitlines()
    reported = [line for line in errors.splitlines() if line.startswith("error: ")]
    assert reported == ["error: 1 input(s) failed before; their rows say why", *alone[1:]]
    assert Path("ray.csv").read_bytes() == Path("one.csv").read_bytes()
    assert not psutil.wait_procs(family, timeout=30)[1]
