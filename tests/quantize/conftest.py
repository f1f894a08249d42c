import pytest

from support.sources import hugging_face_folder


@pytest.fixture
def quantized(command, tmp_path):
    """Run `lazygguf quantize`, and return the file."""

    def run(source, mix="BF16", *options, name="out.gguf"):
        path = tmp_path / name
        status, _, errors = command(
            "quantize", source, "-o", path, "--type", mix, "--device", "cpu", "--force", *options
        )
        assert status == 0, errors
        return path

    return run


@pytest.fixture
def refusal(command, tmp_path):
    """Its message. It must have left nothing behind."""

    def run(source, *options):
        folder = tmp_path / "refused"
        folder.mkdir(exist_ok=True)
        status, _, errors = command("quantize", source, "-o", folder / "out.gguf", *options)
        assert status == 1 and list(folder.iterdir()) == []
        return errors

    return run


@pytest.fixture
def llama(tmp_path):
    return hugging_face_folder("llama", tmp_path / "llama")
