"""Real Ray clusters, on loopback alone."""

import contextlib
import ipaddress
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from popcnn.bulk.loopback import loopback_only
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

PREDICT = """
import json, sys, popcnn, ray
from popcnn.bulk import Predictor

ray.init(sys.argv[1])
images = ray.data.read_images(sys.argv[3:], include_paths=True, override_num_blocks=2)
answers = images.map_batches(
    Predictor,
    batch_size=2,
    fn_constructor_args=(popcnn.load(sys.argv[2]),),
    fn_constructor_kwargs={"device": "cpu"},
    compute=ray.data.ActorPoolStrategy(size=1),
)
with open("predicted.json", "w") as file:
    json.dump(answers.take_all(), file, default=lambda array: array.tolist())
"""

DEADLY_CHUNK = """
import os, sys, warnings, popcnn
from popcnn.bulk import cluster, job, reading

def die(results):
    with open("deaths", "a") as file:
        file.write("x")
    os._exit(1)

cluster._RETRIES = 0
deadly = job.Job(popcnn.load(sys.argv[1]), die, "reference", 1)
with cluster.run_on_ray(deadly, [reading.Chunk(("photos/00.png",))], "local", []) as results:
    warnings.filterwarnings("error", ".*ray_remote_args")
    try:
        list(results)
    except popcnn.DeviceError as error:
        print(error)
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


@pytest.fixture
def two_nodes():
    with loopback_only() as options:
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1, **options)
            yield cluster
        finally:
            cluster.shutdown()


def addresses_of(family):
    found = set()
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            found |= {
                end.ip for x in process.net_connections() for end in (x.laddr, x.raddr) if end
            }
    return {ipaddress.ip_address(text.removeprefix("::ffff:")) for text in found}


def workers_under(node):
    (raylet,) = node.all_processes["raylet"]
    family = psutil.Process(raylet.process.pid).children(recursive=True)
    return [process for process in family if "_Worker" in " ".join(process.cmdline())]


def test_two_nodes_give_the_same_results_though_workers_are_killed(run, start, gate, two_nodes):
    process = start(*INPUTS, "--output=ray.parquet", f"--ray={two_nodes.address}")
    with gate.reached(process):
        assert all(x.is_loopback for x in addresses_of(psutil.Process().children(recursive=True)))
        workers = []
        while not (workers and all(workers)):
            assert process.poll() is None
            workers = list(map(workers_under, two_nodes.list_all_nodes()))
            time.sleep(0.05)
        for (worker,) in workers:  # one of them is in the middle of a chunk
            worker.kill()
        printed, errors = process.communicate(timeout=120)
    result = run(*INPUTS, "--output=one.parquet", "--threads=1")
    assert (process.returncode, printed) == (1, "")
    assert [x for x in errors.splitlines() if x.startswith("error: ")] == result.err.splitlines()
    assert Path("ray.parquet").read_bytes() == Path("one.parquet").read_bytes()

    images = [str(Path(f"photos/{n:02}.png").resolve()) for n in range(5)]
    command = [sys.executable, "-c", PREDICT, two_nodes.address, MODEL, *images]
    subprocess.run(command, check=True, timeout=120)
    rows = sorted(json.loads(Path("predicted.json").read_text()), key=lambda row: row["path"])
    expected = map(json.loads, run(*images, "--json").out.splitlines())
    assert [row | {"index": None} for row in rows] == list(expected)


def test_a_chunk_that_always_kills_its_worker_ends_the_run(run):
    out = subprocess.check_output([sys.executable, "-c", DEADLY_CHUNK, MODEL], timeout=120)
    assert b"die each time they have the 1 input(s) from photos/00.png" in out
    assert Path("deaths").read_text() == "x"


def test_an_address_with_no_cluster_is_refused_at_once(start):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        process = start("photos", f"--ray=127.0.0.1:{unused.getsockname()[1]}")
        errors = process.communicate(timeout=60)[1]
    assert (process.returncode, errors.startswith("error: cannot use Ray at 127")) == (1, True)


def test_a_local_cluster_stays_on_loopback_and_resumes_a_run(run, start, gate):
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
    assert "Traceback" not in process.communicate(timeout=120)[1]
    run(*flags, "--output=one.csv", model="toy.popcnn")
    assert Path("ray.csv").read_bytes() == Path("one.csv").read_bytes()
    assert not psutil.wait_procs(family, timeout=30)[1]
