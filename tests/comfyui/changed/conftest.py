import pytest

from support import edited
from support.places import COMFYUI
from support.versions import COMFYUI_VERSION, TESTED


@pytest.fixture
def changed(tmp_path):
    """Makes a copy of ComfyUI with these edits."""
    if COMFYUI_VERSION != TESTED:
        pytest.skip("edits of the tested ComfyUI's source")
    return lambda *edits, **options: edited.copy_with(COMFYUI, tmp_path, edits, **options)
