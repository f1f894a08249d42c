"""llama.cpp's programs and its quantizer, if they are on PATH."""

import contextlib
import ctypes
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

from .loopback import LoopbackServer


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


def run(name, *arguments):
    """Run a program for the files that it writes. For a model's answer, see `serving`."""
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=600)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]


@contextlib.contextmanager
def serving(model, *options):
    """Yield llama-server with the model loaded.

    The other programs print from a thread that they do not wait for at exit, so on a busy machine
    the end of their answer is lost or doubled.
    """
    command = [program("llama-server"), "--host", "127.0.0.1", "--offline", "-m", model, *options]
    with LoopbackServer.started([*command, "--ctx-size", 512], model.parent) as server:
        server.until(lambda: _has_loaded(server))
        yield server


def _has_loaded(server):
    with contextlib.suppress(AssertionError):  # It refuses every request as it loads.
        return server.call("/health")


def completion(model, prompt, tokens):
    with serving(model) as server:
        request = {"prompt": prompt, "n_predict": tokens, "temperature": 0}
        return server.call("/completion", request)["content"]


def ggml_quantize_chunk(values, qtype, importance=None):
    folder = Path(program("llama-quantize")).resolve().parent
    libraries = [*folder.glob("libggml-base.so"), *folder.glob("../lib/libggml-base.so")]
    if not libraries:
        pytest.skip("there is no libggml-base beside llama-quantize")
    function = ctypes.CDLL(str(libraries[0])).ggml_quantize_chunk
    function.argtypes = [
        ctypes.c_int,
        *[ctypes.c_void_p] * 2,
        *[ctypes.c_int64] * 3,
        ctypes.c_void_p,
    ]
    packed = np.empty(gguf.quant_shape_to_byte_shape(values.shape, qtype), np.uint8)
    by_column = None if importance is None else importance.data_ptr()
    function(qtype, values.data_ptr(), packed.ctypes.data, 0, *values.shape, by_column)
    return packed
