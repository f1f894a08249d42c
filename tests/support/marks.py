"""The marks of the tests that run only with `--all`, by what makes them slow."""

import pytest

compilers = pytest.mark.slow("compilers")
browser = pytest.mark.slow("the browser")
ray = pytest.mark.slow("Ray")
other_programs = pytest.mark.slow("other programs and packs")
servers = pytest.mark.slow("further servers")
full_size = pytest.mark.slow("real weights and full sizes")
matrix = pytest.mark.slow("the full matrix of modes, formats and dtypes")

# The short list that `--all` runs against older releases of ComfyUI too.
oldest = pytest.mark.oldest


def everyday(values, chosen, mark=matrix, ids=None):
    """Parameters of which only `chosen` run every day. `ids` names a value."""
    assert all(value in values for value in chosen), "an everyday case is not among the cases"
    return [
        pytest.param(value, marks=() if value in chosen else mark, id=ids and ids(value))
        for value in values
    ]
