"""The cache's folder, and the digests that its keys are made of."""

import hashlib
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from lazygguf.errors import GGUFError
from lazygguf.storage import fingerprints
from lazygguf.storage.cache import EncodingCache
from lazygguf.storage.fingerprints import NotData, file_digest, fingerprint
from support.originals import FIXTURES, seeded

CPU = torch.device("cpu")
KEYS = [f"{number:064x}" for number in range(9)]


def result(number=0):
    cond = seeded(f"cond {number}", (1, 5, 8))
    extra = {
        "mask": torch.ones(1, 5, dtype=torch.bool),
        "first": cond[:, 0],
        "tags": [1, (0.5, "a")],
    }
    return {"cond": cond, "pooled_output": None, "half": cond.bfloat16().mT, **extra}


def assert_same(found, expected):
    assert list(found) == list(expected)
    for key, value in expected.items():
        if torch.is_tensor(value):
            assert found[key].dtype == value.dtype and torch.equal(found[key], value)
        else:
            assert found[key] == value


@pytest.fixture
def cache(tmp_path):
    return EncodingCache(tmp_path / "cache")


def test_an_entry_is_safetensors_and_comes_back_the_same(cache):
    assert cache.get(KEYS[0], CPU) is None
    cache.put(KEYS[0], result())
    assert_same(cache.get(KEYS[0], CPU), result())
    assert torch.equal(load_file(cache.folder / f"{KEYS[0]}.safetensors")["cond"], result()["cond"])


def test_a_stored_entry_of_format_version_1_opens(cache):
    cache.folder.mkdir()
    shutil.copy(FIXTURES / "released/cache-1.safetensors", cache.folder / f"{KEYS[0]}.safetensors")
    expected = {"cond": torch.arange(6.0).view(1, 2, 3), "pooled_output": None}
    assert_same(cache.get(KEYS[0], CPU), expected)


def test_no_damage_gives_a_wrong_result(cache):
    cache.put(KEYS[0], result())
    (path,) = cache.folder.iterdir()
    whole = path.read_bytes()
    cut = [whole[:length] for length in range(0, len(whole), 37)]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in (*cut, *flipped, bytes(len(whole))):
        path.write_bytes(damaged)
        assert cache.get(KEYS[0], CPU) is None
    path.with_stem(KEYS[1]).write_bytes(whole)
    assert cache.get(KEYS[1], CPU) is None


def test_the_least_recently_used_go_first(cache):
    size = cache.put(KEYS[0], result())
    small = EncodingCache(cache.folder, 3 * size)
    for age, key in enumerate(KEYS[:3]):
        small.put(key, result())
        os.utime(cache.folder / f"{key}.safetensors", (1000 + age, 1000 + age))
    other, abandoned = cache.folder / "model.safetensors", cache.folder / ".lazygguf-2.partial"
    for path in (other, abandoned):
        path.write_bytes(bytes(9 * size))
    assert small.get(KEYS[0], CPU)
    small.put(KEYS[3], result())
    small.trim()
    assert list(map(small.holds, KEYS[:4])) == [True, False, True, True]
    assert other.exists() and not abandoned.exists()
    assert EncodingCache(cache.folder, size - 1).put(KEYS[4], result()) == 0


def test_writers_that_share_a_folder_never_see_half_an_entry(cache):
    limit, together = 3 * cache.put(KEYS[0], result()), threading.Barrier(3)

    def serve(first):
        own, hits = EncodingCache(cache.folder, limit), 0
        together.wait()
        for number in (step % 5 for step in range(first, first + 100)):
            own.put(KEYS[number], result(number))
            own.trim()
            if found := own.get(KEYS[number], CPU):
                assert_same(found, result(number))
                hits += 1
        return hits

    with ThreadPoolExecutor(3) as pool:
        assert min(pool.map(serve, range(3))) > 0
    assert sum(path.stat().st_size for path in cache.folder.glob("*.safetensors")) <= limit


def test_unlike_values_have_unlike_fingerprints():
    x = torch.arange(6.0)
    values = [None, 0, 1, 1.5, True, "1", [1], (1,), [[1]], [1, 1], {1: 1}, {"1": 1}, torch.float16]
    values += [x, x.view(2, 3), x.view(2, 3).T, x.view(torch.int32), x[:0], x[1], x[1:2], -x]
    assert len(set(map(fingerprint, values))) == len(values)
    assert fingerprint({"a": x[::2], "b": 1}) == fingerprint({"b": 1, "a": x[::2].clone()})
    with pytest.raises(NotData, match="function"):
        fingerprint([lambda: 0])


def test_a_file_is_read_once_until_it_changes(tmp_path, monkeypatch):
    path, read = tmp_path / "m.gguf", []
    for data, reads in ((b"one", 1), (None, 0), (b"two", 1)):
        monkeypatch.setattr(fingerprints, "_digests", {})  # As after a restart.
        if data:
            path.write_bytes(data)
            os.utime(path, (5, 5))
        read.clear()
        digest = file_digest(str(path), tmp_path / "notes", read.append)
        assert digest == hashlib.sha256(path.read_bytes()).hexdigest() and len(read) == reads


def test_the_default_keeps_a_larger_limit_that_the_folder_was_given(cache, monkeypatch):
    size = cache.put(KEYS[0], result())
    monkeypatch.setattr("lazygguf.storage.cache.DEFAULT_LIMIT", 2 * size)

    def held_after(chosen_entries):
        own = EncodingCache(cache.folder, chosen_entries and chosen_entries * size)
        for key in KEYS:
            own.put(key, result())
        own.trim()
        return sum(map(own.holds, KEYS))

    assert list(map(held_after, [None, 6, None, 4, None, 1, None])) == [2, 6, 6, 4, 4, 1, 2]
    (cache.folder / "lazygguf-cache.json").write_text("{")
    with pytest.raises(GGUFError, match="size limit cannot be read"):
        cache.trim()
    assert held_after(5) == held_after(None) == 5


@pytest.mark.parametrize("remove", [EncodingCache.empty, EncodingCache.trim])
def test_only_our_own_entries_are_removed(remove, cache):
    for key in ("a" * 64, "b" * 64):
        cache.put(key, torch.ones(4))
    (cache.folder / f"{'c' * 64}.safetensors").write_bytes(b"an entry that was cut short")
    others = {cache.folder / name for name in (f"{'d' * 64}.safetensors", "lora.safetensors")}
    for path in others:
        save_file({"weight": torch.ones(4)}, path)
    remove(EncodingCache(cache.folder, 1))
    assert set(cache.folder.glob("*.safetensors")) == others
