"""A server of the tests' own, in another process on the loopback address."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.error
import urllib.request

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class LoopbackServer:
    def __init__(self, base, port, process):
        self.base, self.url, self.process = base, f"http://127.0.0.1:{port}", process

    @classmethod
    @contextlib.contextmanager
    def started(cls, command, base):
        """Run the command in the folder `base`, with `--port` and a free one."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        command = [*map(str, command), "--port", str(port)]
        with (base / "server.log").open("w") as log:
            process = subprocess.Popen(command, cwd=base, stdout=log, stderr=subprocess.STDOUT)
        try:
            yield cls(base, port, process)
        finally:
            process.kill()
            process.wait()

    def log(self):
        return (self.base / "server.log").read_text(errors="replace")

    def call(self, path, body=None):
        request = urllib.request.Request(
            self.url + path, None if body is None else json.dumps(body).encode()
        )
        try:
            with _direct.open(request, timeout=60) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as refusal:
            raise AssertionError(refusal.read().decode()) from None

    def until(self, attempt, seconds=300):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and self.process.poll() is None:
            with contextlib.suppress(OSError):
                if result := attempt():
                    return result
            time.sleep(0.03)
        raise AssertionError(f"the server stopped or did not answer:\n{self.log()[-3000:]}")
