"""The order of the simulated device's work, as CUDA's streams and cudaMallocAsync would keep it.

Streams run side by side, apart from their waits. Memory is freed on the stream that allocated it,
and any stream may have it next. So another stream's use of it must be waited for before the free,
and must itself wait for the copy that fills it.
"""

import traceback
from dataclasses import dataclass, field


class Stream:
    def __init__(self):
        self.queued = 0
        self.waited = {}  # By stream: how much of its work is done before this one goes on.

    def __enter__(self):
        ORDER.entered.append(self)

    def __exit__(self, *_):
        ORDER.entered.pop()

    def wait_stream(self, other):
        for stream, count in (*other.waited.items(), (other, other.queued)):
            self.waited[stream] = max(self.waited.get(stream, 0), count)

    def synchronize(self):
        ORDER.host_waits_for(self)

    def comes_after(self, other, count):
        done = max(self.waited.get(other, 0), ORDER.host.waited.get(other, 0))
        return other is self or count <= done


@dataclass
class Uses:
    """The last use of one allocation on each stream."""

    owner: Stream
    span: range
    last: dict = field(default_factory=dict)


class Order:
    def __init__(self):
        self.compute, self.host, self.entered = Stream(), Stream(), []
        self.of_offload_streams = {}
        self.races = []

    @property
    def current(self):
        return self.entered[-1] if self.entered else self.compute

    def host_waits_for(self, stream):
        self.host.wait_stream(stream)

    def allocate(self, address, nbytes):
        """Follow an offload stream's memory. ComfyUI manages the rest in buffers of its own."""
        if self.current is self.compute or not nbytes:
            return None
        uses = self.of_offload_streams[address] = Uses(
            self.current, range(address, address + nbytes)
        )
        return uses

    def use(self, uses):
        stream = self.current
        stream.queued += 1
        if uses is not None:
            if not stream.comes_after(uses.owner, uses.last.get(uses.owner, 0)):
                self._race("read before its copy has arrived")
            uses.last[stream] = stream.queued

    def use_address(self, address):
        """A generated kernel is given bare pointers."""
        for uses in list(self.of_offload_streams.values()):
            if address in uses.span:
                self.use(uses)

    def free(self, uses):
        if uses is not None:
            self.of_offload_streams.pop(uses.span.start, None)
            if not all(uses.owner.comes_after(*last) for last in uses.last.items()):
                self._race("freed while another stream may read it")

    def _race(self, what):
        self.races.append(what + "\n" + "".join(traceback.format_stack(limit=8)))


ORDER = Order()
