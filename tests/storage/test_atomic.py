"""Writing a file that another process may remove at any time."""

import os
import shutil

import pytest

from lazygguf.storage.atomic import replacing, write_whole


@pytest.mark.parametrize("looks", [1, 2, 3, 4])
def test_a_file_that_is_removed_meanwhile_still_appears_whole(looks, tmp_path, monkeypatch):
    """It is removed just after the writer has looked at it so many times."""
    path, real_stat, seen = tmp_path.resolve() / "entry", os.stat, []
    path.write_bytes(b"old")

    def stat(name, **options):
        found = real_stat(name, **options)
        if str(name) == str(path):
            seen.append(name)
            if len(seen) == looks:
                path.unlink()
        return found

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", stat)
        with replacing(path) as partial:
            assert partial.parent == path.parent  # So it is renamed, and not copied.
            partial.write_bytes(b"new")
    assert seen and path.read_bytes() == b"new" and list(tmp_path.iterdir()) == [path]


def test_a_folder_that_is_gone_is_an_os_error(tmp_path):
    """The cache's callers go on after those."""
    shutil.rmtree(tmp_path)
    with pytest.raises(FileNotFoundError) as caught:
        write_whole(tmp_path / "entry", b"new")
    assert caught.value.filename == str(tmp_path / "entry")
