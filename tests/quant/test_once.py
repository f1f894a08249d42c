"""What several threads ask for together is built once."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from lazygguf.quant.once import Once


def test_a_second_thread_waits_for_the_first_ones_result():
    both_inside = threading.Barrier(2)

    @Once
    def build():
        with contextlib.suppress(threading.BrokenBarrierError):
            both_inside.wait(timeout=0.2)
        return object()

    with ThreadPoolExecutor(2) as pool:
        first, second = [pool.submit(build) for _ in range(2)]
    assert first.result() is second.result() and both_inside.broken
