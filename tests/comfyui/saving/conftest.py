import shutil

import folder_paths
import pytest

from lazygguf.nodes import SaveAsGGUF


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Run the node, and move its files to a folder of models. Returns their names."""
    output = tmp_path / "output"
    monkeypatch.setattr(folder_paths, "output_directory", str(output))

    def run_node(folder, mix="F32", prefix="gguf/tuned", **inputs):
        (text,) = SaveAsGGUF().save(mix, prefix, **inputs)
        written = sorted(path for path in output.rglob("*") if path.is_file())
        assert sorted(output / line.split(",")[0] for line in text.splitlines()) == written
        return [shutil.move(path, folder / path.name).name for path in written]

    return run_node
