"""For `lazygguf doctor`: checks every feature of `host.py` now, and describes its state."""

from __future__ import annotations

from collections.abc import Iterator

from . import host


def _skipping_rows() -> Iterator[tuple[str, str]]:
    from .text_encoders import skipping
    from .text_encoders.skipping import verdicts

    if not skipping.is_switched_on():
        yield "proofs of skipping", f"not needed, since {skipping.SWITCH} turns it off"
    elif verdicts.is_tested_source():
        yield "proofs of skipping", "not needed, since these are the tested encoders"
    else:
        yield "proofs of skipping", "each runs at its first use"
        for key, verdict in verdicts.known().items():
            yield "", f"{'on' if verdict else 'OFF'}: {key}"


def feature_rows() -> list[tuple[str, str]]:
    """Return each feature's title and state. Without the nodes, no other can be checked."""
    if host.NODES.fault():
        return [(host.NODES.title, host.NODES.state())]
    # These give their features self-checks.
    from .patching import patcher  # noqa: F401
    from .text_encoders import type_advice  # noqa: F401

    rows = [(feature.title, feature.state()) for feature in host.FEATURES]
    return rows if host.SKIPPING.fault() else [*rows, *_skipping_rows()]


def is_anything_refused() -> bool:
    features = [host.NODES] if host.NODES.fault() else host.FEATURES
    return any(each.is_expected and not each.plain_path and each.fault() for each in features)
