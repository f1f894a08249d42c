"""The marks of the tests that run only with `--all`, by what makes them slow."""

import pytest

compilers = pytest.mark.slow("compilers")
browser = pytest.mark.slow("the browser")
ray = pytest.mark.slow("Ray")
other_programs = pytest.mark.slow("other programs and packs")
servers = pytest.mark.slow("further servers")
edited = pytest.mark.slow("further edits of ComfyUI")
full_size = pytest.mark.slow("real weights and full sizes")
matrix = pytest.mark.slow("the full matrix of modes, formats and dtypes")

# `--all` runs only the everyday tests against an older ComfyUI, and the slow ones with this mark.
oldest = pytest.mark.oldest


def everyday(values, chosen, mark=matrix, ids=None):
    """Parameters of which only `chosen` run every day. `ids` names a value."""
    assert all(value in values for value in chosen), "an everyday case is not among the cases"
    return [
        pytest.param(value, marks=() if value in chosen else mark, id=ids and ids(value))
        for value in values
    ]


def everyday_but(values, slow):
    """Parameters that all run every day, except `slow`. A new one thus runs every day."""
    return everyday(values, [value for value in values if value not in slow])
