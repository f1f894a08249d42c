"""The simulated device notices each race that CUDA's streams would allow, and no other."""

import pytest
import torch

from support.simulated.device import DEVICE
from support.simulated.streams import ORDER, Stream


@pytest.mark.parametrize(
    ("steps", "races"),
    [
        ("arrive read wait free", []),
        ("arrive read synchronize free", []),
        ("arrive read free wait", ["freed while another stream may read it"]),
        ("arrive wait read free", ["freed while another stream may read it"]),
        ("read arrive wait free", ["read before its copy has arrived"]),
    ],
)
def test_the_order_of_copies_waits_and_frees(steps, races, monkeypatch):
    monkeypatch.setattr(ORDER, "races", [])
    with (stream := Stream()):
        held = [torch.ones(4).to(DEVICE)]
    actions = {
        "arrive": lambda: ORDER.compute.wait_stream(stream),
        "read": lambda: held[0] * 2,
        "wait": lambda: stream.wait_stream(ORDER.compute),
        "synchronize": ORDER.compute.synchronize,
        "free": held.clear,
    }
    for step in steps.split():
        actions[step]()
    assert [race.splitlines()[0] for race in ORDER.races] == races
