"""`encode --ray`, on a real cluster on this machine."""

import contextlib
import importlib.util
import socket
import subprocess
import sys
import time

import psutil
import pytest

from support import pack
from support.files import error
from support.folders import captions, contents, encodings_in, shards_in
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


@needs_ray
def test_with_a_worker_killed_the_folder_equals_an_unbroken_runs(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prompts = [f"{n} {text} " * 12 for n, text in enumerate(captions(500) * 3)]
    (tmp_path / "p.txt").write_text("\n".join([*prompts, "fox " * 9000]))
    (tmp_path / "m.gguf").write_bytes(GEMMA.read_bytes())
    arguments = ["encode", "m.gguf", "-f", "p.txt", "--device", "cpu", "--output-dir"]
    assert command(*arguments, "all-threads")[0] == 1
    # The last bits depend on the number of threads, and a worker has only its share of the CPUs.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    program = [sys.executable, pack.__file__, *arguments]
    assert subprocess.run([*program, "unbroken"], capture_output=True).returncode == 1
    total, out = len(shards_in(tmp_path / "unbroken")), tmp_path / "out"

    on_ray = [*program, out, "--ray", "local", "--workers", "2"]
    with (tmp_path / "log").open("w") as log:
        process = psutil.Popen(on_ray, stdout=log, stderr=log)
    try:
        deadline, busy = time.monotonic() + 300, []
        while not (shards_in(out) and busy):
            assert process.poll() is None and time.monotonic() < deadline
            workers = workers_of(process)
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
    assert "1500 encoded" in said and "p.txt: line 1501: it has" in said, said
    assert contents(out) == contents(tmp_path / "unbroken")
    found = encodings_in(out)
    for prompt, expected in encodings_in(tmp_path / "all-threads").items():
        assert error(found[prompt]["hidden_states"], expected["hidden_states"]) < 1e-5
    _, left = psutil.wait_procs(cluster, 10)
    assert [each for each in left if each.status() != psutil.STATUS_ZOMBIE] == []


@needs_ray
def test_an_address_where_nothing_listens_is_refused(tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        options = ["--output-dir", tmp_path, "--ray", f"127.0.0.1:{silent.getsockname()[1]}"]
        command = [sys.executable, pack.__file__, "encode", GEMMA, "a fox", *options]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "Ray cannot use this address" in done.stderr


def test_ray_is_imported_only_when_it_is_asked_for(tmp_path):
    arguments = [pack.__file__, "encode", GEMMA, "a fox", "--output-dir", tmp_path]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "torch" in imported and "ray" not in imported


def test_without_ray_it_says_what_to_install(command, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr("os.environ", {})
    status, _, errors = command("encode", GEMMA, "a", "--output-dir", tmp_path, "--ray", "local")
    assert status == 1 and 'pip install "ray[data]"' in errors
