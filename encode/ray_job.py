"""`encode --ray`: the shards are encoded by a pool of Ray Data actors, each with one encoder.

The results come back to this process, which alone writes. So the machines need no shared disk.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import pickle
import pkgutil
import signal
import socket
import tempfile
import urllib.parse
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from ..errors import GGUFError, brief, is_out_of_memory
from .bulk import Encoder, Finished, Run, Shard, encode_shard

LOCAL = "local"

# Ray starts a worker that has died again, and would give it the same shard for ever.
_MOST_ATTEMPTS = 3
_CONNECT_SECONDS = 10

# Ray reads these as it is imported. The first keeps a local cluster on the loopback address, and
# the defaults keep Ray's own output and signal handlers out of the command's way.
_LOCAL_SETTINGS = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_DEFAULTS = {
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_BACKEND_LOG_LEVEL": "fatal",
}
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}

_START_API_SERVER, _TESTED_RAY = "ray._private.node.Node.start_api_server", "2.61.0"


class _Attempts:
    """An actor that counts how often each shard was begun, and outlives the workers."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def begin(self, first_prompt: str) -> int:
        self.counts[first_prompt] += 1
        return self.counts[first_prompt]


class _Worker:
    """An actor that encodes shards.

    Errors go back as data, since Ray would bury them in a traceback.
    """

    def __init__(
        self, make_encoder: Callable[[], Encoder], settings: dict[str, Any], attempts: Any
    ) -> None:
        self.make_encoder, self.settings, self.attempts = make_encoder, settings, attempts
        self.encoder: Encoder | None = None

    def _encode(self, shard: Shard) -> Finished:
        import ray

        if ray.get(self.attempts.begin.remote(shard[0])) > _MOST_ATTEMPTS:
            raise MemoryError(f"{_MOST_ATTEMPTS} workers were killed while they had the same shard")
        if self.encoder is None:
            encoder = self.make_encoder()
            if encoder.settings != self.settings:
                found = "this file, or the version of ComfyUI, is not the one that the command has"
                raise GGUFError(encoder.path, found, "Give every machine the same.")
            self.encoder = encoder
        return encode_shard(self.encoder, shard)

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[bytes]]:
        outcome: Finished | Exception
        try:
            outcome = self._encode(json.loads(batch["shard"][0]))
        except Exception as error:
            on_machine = f"Worker on {socket.gethostname()}"
            if is_out_of_memory(error):
                outcome = MemoryError(f"{on_machine}: {brief(error)}")
            else:
                remedy = "Each machine needs the same files at the same paths."
                outcome = GGUFError(on_machine, brief(error, 600).rstrip("."), remedy)
        return {"outcome": [pickle.dumps(outcome)]}


def _import_ray(address: str) -> Any:
    os.environ.update(_DEFAULTS | dict(os.environ) | (_LOCAL_SETTINGS if address == LOCAL else {}))
    try:
        import ray.data
    except ImportError as error:
        found = f"Ray Data cannot be imported ({brief(error)})"
        raise GGUFError("--ray", found, 'Install it with `pip install "ray[data]"`.') from error
    return ray


def _without_api_server(ray: Any) -> contextlib.AbstractContextManager[object]:
    """Return a context in which Ray starts no API server, or refuse a Ray that has moved it.

    Even with no dashboard and no usage statistics, that server asks which cloud it is in.
    """
    try:
        pkgutil.resolve_name(_START_API_SERVER)
    except (ImportError, AttributeError) as error:
        found = f"Ray {ray.__version__} cannot be kept from probing cloud metadata addresses"
        remedy = f'Run `pip install "ray[data]=={_TESTED_RAY}"`, or leave out --ray.'
        raise GGUFError("--ray local", found, remedy) from error
    return mock.patch(_START_API_SERVER)


def _start_local_cluster(ray: Any, folder: str, workers: int | None) -> None:
    """Start a cluster on this machine, whose workers import this very copy of the package.

    The package may not be installed, so the current folder, `folder`, gets a `lazygguf` that leads
    to it. PYTHONPATH would not do, because portable ComfyUI's Python ignores that.
    """
    Path(folder, "lazygguf").mkdir()
    package = str(Path(__file__).resolve().parents[1])
    Path(folder, "lazygguf/__init__.py").write_text(f"__path__ = [{package!r}]\n", "utf-8")
    cpus = workers if workers and workers > (os.cpu_count() or 1) else None
    ray.init(LOCAL, num_cpus=cpus, include_dashboard=False, **_QUIET)


def _join_cluster(ray: Any, address: str) -> None:
    if address != "auto":  # Where nothing listens, Ray would try for many minutes.
        head = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        socket.create_connection((head.hostname, head.port or 0), _CONNECT_SECONDS).close()
    ray.init(address, **_QUIET)


@contextlib.contextmanager
def _connected(address: str, workers: int | None) -> Iterator[Any]:
    """Start or join a cluster, and yield the `ray` module until it is shut down."""
    ray = _import_ray(address)
    no_server = _without_api_server(ray) if address == LOCAL else contextlib.nullcontext()
    here, on_sigterm = os.getcwd(), signal.getsignal(signal.SIGTERM)
    with tempfile.TemporaryDirectory(prefix="lazygguf-") as folder:
        try:
            # Ray puts this folder on the workers' import path. ComfyUI's must not be there early.
            os.chdir(folder)
            try:
                if address == LOCAL:
                    with no_server:
                        _start_local_cluster(ray, folder, workers)
                else:
                    _join_cluster(ray, address)
            except (OSError, ValueError) as error:
                found = f"Ray cannot use this address ({brief(error, 300)})"
                raise GGUFError(address, found, "Give the head's HOST:PORT, or local.") from error
            finally:
                os.chdir(here)
                signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put in its own.
            yield ray
        finally:
            ray.shutdown()


def _pool(ray: Any, workers: int | None, on_gpu: bool) -> tuple[int, dict[str, float]]:
    """Return the number of workers, and the resources that each takes.

    By default there is one for each GPU, or for each machine.
    """
    machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if on_gpu:
        gpus = int(sum(machine.get("GPU", 0) for machine in machines))
        if gpus < (workers or 1):
            found = f"each worker needs a GPU, and the cluster has {gpus}"
            raise GGUFError("--ray", found, "Give fewer --workers, or --device cpu.")
        return workers or gpus, {"num_gpus": 1}
    cpus = [int(machine["CPU"]) for machine in machines if machine.get("CPU", 0) >= 1]
    size = workers or len(cpus)
    # torch takes as many threads as its worker has CPUs.
    fitting = [n for n in range(1, max(cpus, default=0) + 1) if sum(c // n for c in cpus) >= size]
    if not fitting:
        found = f"each worker needs a CPU, and the cluster has {sum(cpus)}"
        raise GGUFError("--ray", found, "Give fewer --workers.")
    return size, {"num_cpus": fitting[-1]}


def encode_on_ray(
    address: str,
    shards: Sequence[Shard],
    settings: dict[str, Any],
    make_encoder: Callable[[bool], Encoder],
    workers: int | None,
    on_gpu: bool | None,
) -> Run:
    """Encode the shards on a Ray cluster, and yield them in any order.

    `make_encoder` is told whether its worker has a GPU. If `on_gpu` is None, the workers take GPUs
    wherever the cluster has any.
    """
    with _connected(address, workers) as ray:
        on_gpu = bool(ray.cluster_resources().get("GPU")) if on_gpu is None else on_gpu
        size, resources = _pool(ray, workers, on_gpu)
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        attempts = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_Attempts).remote()
        items = [{"shard": json.dumps(shard)} for shard in shards]
        dataset = ray.data.from_items(items, override_num_blocks=len(items)).map_batches(
            _Worker,
            batch_size=1,
            fn_constructor_args=(lambda: make_encoder(on_gpu), settings, attempts),
            compute=ray.data.ActorPoolStrategy(size=min(size, len(shards))),
            **resources,
        )
        try:
            for row in dataset.iter_rows():
                outcome = pickle.loads(row["outcome"])
                if isinstance(outcome, Exception):
                    raise outcome
                yield outcome
        except ray.exceptions.RayError as error:
            found = f"Ray gave up ({brief(' '.join(str(error).split()), 300)})"
            remedy = "Each machine needs the same Python, Ray and lazygguf."
            raise GGUFError("--ray", found, remedy) from error
