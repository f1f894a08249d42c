"""Every command that writes a file keeps inputs and other files, and leaves nothing half done."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from lazygguf.encode import encoder
from lazygguf.errors import GGUFError
from lazygguf.quantize import compare, export, importance
from lazygguf.storage.atomic import replacing
from lazygguf.storage.inputs import InputFiles
from lazygguf.storage.new_file import new_file
from support.files import Model
from support.folders import contents
from support.originals import FIXTURES
from support.sources import as_wan, hugging_face_folder

needs_links = pytest.mark.skipif(os.name == "nt", reason="needs links")

# Each command, which the output follows, and that output's ending.
WRITERS = {
    "encode": ("encode m.gguf -f p.txt -o", ".safetensors"),
    "quantize": ("quantize m.gguf --type Q8_0 -o", ".gguf"),
    "export": ("export m.gguf -o", ".safetensors"),
    "compare": ("compare m.gguf m.gguf --prompts p.txt --plot", ".svg"),
}


@pytest.fixture(autouse=True)
def in_a_folder_of_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FIXTURES / "llama.gguf", "m.gguf")
    (tmp_path / "p.txt").write_text("a fox")


@pytest.mark.parametrize("name", WRITERS)
def test_another_file_is_replaced_only_with_force(name, command, tmp_path):
    words, ending = WRITERS[name]
    save_file({"weight": torch.ones(3)}, path := tmp_path / f"mine{ending}")
    before = contents(tmp_path)
    status, _, errors = command(*words.split(), path)
    assert status == 1 and "give --force" in errors and contents(tmp_path) == before
    assert command(*words.split(), path, "--force")[0] == 0
    assert path.read_bytes() != before[path.name] and contents(tmp_path).keys() == before.keys()


def test_encode_replaces_its_own_kind_alone(command, tmp_path):
    shutil.copy(FIXTURES / "released/encoding-1.safetensors", "old.safetensors")
    assert command("encode", "m.gguf", "a", "-o", "old.safetensors")[0] == 0
    assert len(load_file("old.safetensors")) == 2
    assert "--force" in command("export", "m.gguf", "-o", "old.safetensors")[2]
    shard = shutil.copy(next(FIXTURES.glob("released/shards-1/shard-*")), tmp_path)
    assert "--force" in command("encode", "m.gguf", "a", "-o", shard)[2]


@needs_links
@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("words", "read"),
    [
        ("encode m.gguf -f p.txt -o out.safetensors", "p.txt"),
        ("encode m.gguf -f captions -o out.safetensors", "captions/a.txt"),
        ("encode s-00001-of-00002.gguf a -o out.safetensors", "s-00002-of-00002.gguf"),
        ("quantize m.gguf -o out.gguf", "m.gguf"),
        ("quantize s-00001-of-00002.gguf -o out.gguf", "s-00002-of-00002.gguf"),
        ("quantize m.gguf --calibrate p.txt -o out.gguf", "p.txt"),
        ("quantize hf -o out.gguf", "hf/model.safetensors"),
        ("quantize hf -o out.gguf", "hf/config.json"),
        ("quantize hf -o out.gguf", "hf/tokenizer.json"),
        ("quantize hf --like s-00001-of-00002.gguf -o out.gguf", "s-00002-of-00002.gguf"),
        ("export m.gguf -o out.safetensors", "m.gguf"),
        ("compare hf m.gguf --plot out.svg", "m.gguf"),
        ("compare hf m.gguf --plot out.svg", "hf/config.json"),
        ("compare hf m.gguf --prompts p.txt --plot out.svg", "p.txt"),
    ],
)
def test_no_option_and_no_link_replaces_an_input(words, read, link, command, tmp_path):
    Model.fixture("llama").write(tmp_path / "s.gguf", split_max_tensors=12)
    if "hf" in words.split():
        hugging_face_folder("llama", tmp_path / "hf")
    (tmp_path / "captions").mkdir()
    (tmp_path / "captions/a.txt").write_text("a cat")
    before = (tmp_path / read).read_bytes()
    link(read, words.split()[-1])
    status, _, errors = command(*words.split(), "--force")
    assert status == 1 and "would replace" in errors and (tmp_path / read).read_bytes() == before


@needs_links
def test_a_folders_index_replaces_no_input_and_follows_no_link(command, tmp_path):
    assert command("encode", "m.gguf", "a", "--output-dir", "out")[0] == 0
    own = ["-f", "out/index.jsonl", "--column", "prompt"]
    assert "a file that is read" in command("encode", "m.gguf", *own, "--output-dir", "out")[2]
    os.remove("out/index.jsonl")
    os.symlink("../p.txt", "out/index.jsonl")
    assert "is a link" in command("encode", "m.gguf", "a", "--output-dir", "out")[2]
    assert (tmp_path / "p.txt").read_text() == "a fox"


def in_place(path):
    """As `cp -p` of a file that has the same size and time."""
    before = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(b"\1\2\3\4")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def by_another(path):
    os.replace(shutil.copy(path, "other"), path)


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file change")
@pytest.mark.parametrize("change", [in_place, by_another, os.remove])
@pytest.mark.parametrize(
    ("words", "module", "step"),
    [
        ("encode m.gguf a -o out/a", encoder, "hidden_states_of_batch"),
        ("encode m.gguf a --output-dir out", encoder, "hidden_states_of_batch"),
        ("quantize m.gguf -o out/a.gguf", importance, "quantize_rows"),
        ("quantize m.safetensors -o out/a.gguf", importance, "quantize_rows"),
        ("export m.gguf -o out/a.safetensors", export, "bytes_of"),
        ("compare m.gguf m.gguf --prompts p.txt --plot out/a.svg", compare, "conditioning_error"),
    ],
)
def test_a_source_that_changes_leaves_no_output(words, module, step, change, command, monkeypatch):
    save_file(as_wan({"img_in.weight": torch.ones(64, 64)}), "m.safetensors")
    os.mkdir("out")
    source, run, changes = words.split()[1], getattr(module, step), [change]

    def changing(*arguments, **options):
        result = run(*arguments, **options)
        while changes:
            changes.pop()(source)
        return result

    monkeypatch.setattr(module, step, changing)
    status, _, errors = command(*words.split())
    assert status == 1 and f"{source}: the file changed" in errors and os.listdir("out") == []


DIES_WHILE_WRITING = """
import os, sys, filelock
lock = filelock.FileLock(".lazygguf-1.lock")
lock.acquire()
open(".lazygguf-1.partial", "w").close()
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("name", WRITERS)
def test_the_next_write_removes_only_the_partial_files_of_the_dead(name, command, tmp_path):
    words, ending = WRITERS[name]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", DIES_WHILE_WRITING], **pipes) as other:
        other.stdout.readline()
        (tmp_path / ".lazygguf-0.partial").touch()  # Version 0.1.0 had no lock files.
        with replacing(tmp_path / "ours") as ours:
            assert command(*words.split(), f"a{ending}")[0] == 0
            assert set(tmp_path.glob(".*.partial")) == {ours, tmp_path / ".lazygguf-1.partial"}
        other.kill()
    assert command(*words.split(), f"b{ending}")[0] == 0 and list(tmp_path.glob(".*")) == []


@pytest.fixture
def open_files(monkeypatch):
    """Names that Windows would neither rename nor replace, since a program has them open."""
    names = set()

    def as_on_windows(move, code):
        def refusing(source, target):
            if os.path.basename(target) in names:
                error = PermissionError(13, "The file is being used by another process")
                error.winerror = code
                raise error
            move(source, target)

        return refusing

    monkeypatch.setattr(os, "rename", as_on_windows(os.rename, 32))
    monkeypatch.setattr(os, "replace", as_on_windows(os.replace, 5))
    return names


def test_an_open_output_is_refused_before_the_work(command, open_files, tmp_path, monkeypatch):
    (tmp_path / "out.gguf").write_text("loaded")
    open_files.add("out.gguf")
    monkeypatch.setattr(importance, "quantize_rows", None)
    before = contents(tmp_path)
    status, _, errors = command(*WRITERS["quantize"][0].split(), "out.gguf", "--force")
    assert status == 1 and "another program has this file open" in errors
    assert contents(tmp_path) == before


def test_the_result_is_kept_if_the_output_was_opened_meanwhile(open_files, tmp_path):
    (tmp_path / "out.gguf").write_text("old")
    with (
        pytest.raises(GGUFError, match="the new one is in") as refusal,
        new_file("out.gguf", 3, InputFiles(), force=True) as partial,
    ):
        partial.write_text("new")
        open_files.add("out.gguf")
    (kept,) = tmp_path.glob("out.*.gguf")
    assert kept.name in str(refusal.value) and kept.read_text() == "new"
    assert (tmp_path / "out.gguf").read_text() == "old"
