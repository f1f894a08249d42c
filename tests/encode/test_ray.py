"""`encode --ray`, on a real cluster on this machine."""

import contextlib
import importlib.util
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from lazygguf.encode import ray_job
from lazygguf.errors import GGUFError
from support import marks, pack
from support.folders import captions, contents, shards_in
from support.originals import FIXTURES

GEMMA = FIXTURES / "gemma2.gguf"

needs_ray = pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs ray[data]")


def workers_of(process):
    found = []
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "".join(child.cmdline()).startswith("ray::MapWorker"):
                found.append(child)
    return found


def is_busy(worker):
    return "submit" in "".join(worker.cmdline())


@marks.ray
@needs_ray
def test_with_a_worker_killed_the_folder_equals_an_unbroken_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prompts = [f"{n} {text} " * 12 for n, text in enumerate(captions(500))]
    (tmp_path / "p.txt").write_text("\n".join([*prompts, "fox " * 9000]))
    (tmp_path / "m.gguf").write_bytes(GEMMA.read_bytes())
    # The last bits depend on the number of threads, and a worker has only its share of the CPUs.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    program = [pack.__file__, "encode", "m.gguf", "-f", "p.txt", "--device", "cpu", "--output-dir"]
    without_ray = subprocess.run(
        [sys.executable, "-X", "importtime", *program, "unbroken"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in without_ray.stderr.splitlines()}
    assert without_ray.returncode == 1 and "torch" in imported and "ray" not in imported
    total, out = len(shards_in(tmp_path / "unbroken")), tmp_path / "out"

    on_ray = [sys.executable, *program, out, "--ray", "local", "--workers", "2"]
    with (tmp_path / "log").open("w") as log:
        process = psutil.Popen(on_ray, stdout=log, stderr=log)
    try:
        deadline, busy = time.monotonic() + 300, []
        while not busy:
            assert process.poll() is None and time.monotonic() < deadline
            workers = workers_of(process) if shards_in(out) else []
            busy = list(filter(is_busy, workers))
            time.sleep(0.01)
        busy[0].kill()
        assert len(workers) == 2 and len(shards_in(out)) < total
        cluster = process.children(recursive=True)
        assert process.wait(300) == 1
    finally:
        if process.poll() is None:
            process.terminate()
    said = (tmp_path / "log").read_text()
    assert "500 encoded" in said and "p.txt: line 501: it has" in said, said
    assert contents(out) == contents(tmp_path / "unbroken")
    _, left = psutil.wait_procs(cluster, 10)
    assert [each for each in left if each.status() != psutil.STATUS_ZOMBIE] == []


@marks.ray
@needs_ray
def test_an_address_where_nothing_listens_is_refused(tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        options = ["--output-dir", tmp_path, "--ray", f"127.0.0.1:{silent.getsockname()[1]}"]
        command = [sys.executable, pack.__file__, "encode", GEMMA, "a fox", *options]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "Ray cannot use this address" in done.stderr


@marks.ray
@needs_ray
def test_a_ray_that_may_start_its_api_server_is_refused_and_not_started(tmp_path):
    program = f"""
import os, runpy, sys
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
import ray._private.node
del ray._private.node.Node.start_api_server
ray.init = lambda *args, **options: sys.exit("started")
runpy.run_path({pack.__file__!r}, run_name="__main__")
"""
    options = ["encode", GEMMA, "a fox", "--output-dir", tmp_path, "--ray", "local"]
    done = subprocess.run([sys.executable, "-c", program, *options], capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "cannot be kept from probing" in line and "ray[data]==" in line


@marks.ray
@needs_ray
def test_local_workers_find_this_copy_without_pythonpath(tmp_path):
    """Portable ComfyUI's Python ignores it."""
    (tmp_path / "ask.py").write_text(f"""
import os, runpy
runpy.run_path({pack.__file__!r})["import_pack"]()
from lazygguf.encode import ray_job

def ask():
    import lazygguf.errors
    return os.environ.get("PYTHONPATH", ""), lazygguf.__file__, lazygguf.errors.__file__

with ray_job._connected("local", 1) as ray:
    print(*ray.get(ray.remote(ask).remote()), sep="\\n")
""")
    printed = subprocess.check_output([sys.executable, "ask.py"], cwd=tmp_path, text=True)
    search_path, package, module = printed.split("\n")[-4:-1]
    assert "lazygguf-" not in search_path and "lazygguf-" in package
    assert module == str(pack.ROOT / "errors.py")


def cluster_of(*machines):
    """What `_pool` asks of Ray, for these machines and one that has died."""
    nodes = [{"Alive": True, "Resources": resources} for resources in machines]
    return SimpleNamespace(nodes=lambda: [*nodes, {"Alive": False, "Resources": {"CPU": 9.0}}])


@pytest.mark.parametrize(
    ("workers", "on_gpu", "pool"),
    [
        (None, True, (3, {"num_gpus": 1})),
        (2, True, (2, {"num_gpus": 1})),
        (None, False, (2, {"num_cpus": 4})),
        (1, False, (1, {"num_cpus": 8})),
        (5, False, (5, {"num_cpus": 2})),
    ],
)
def test_workers_share_the_cluster(workers, on_gpu, pool):
    cluster = cluster_of({"CPU": 8.0, "GPU": 2.0}, {"CPU": 4.0, "GPU": 1.0}, {})
    assert ray_job._pool(cluster, workers, on_gpu) == pool


@pytest.mark.parametrize(("on_gpu", "lack"), [(True, "GPU, .* has 1"), (False, "CPU, .* has 2")])
def test_too_many_workers_are_refused(on_gpu, lack):
    with pytest.raises(GGUFError, match=f"each worker needs a {lack}"):
        ray_job._pool(cluster_of({"CPU": 2.0, "GPU": 1.0}), 3, on_gpu)


def test_without_ray_it_says_what_to_install(command, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr("os.environ", {})
    status, _, errors = command("encode", GEMMA, "a", "--output-dir", tmp_path, "--ray", "local")
    assert status == 1 and 'pip install "ray[data]"' in errors
