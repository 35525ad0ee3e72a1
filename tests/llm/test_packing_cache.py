import gc
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import fatsimd
import ggufs
from fatsimd import _native
from fatsimd.cli import main
from fatsimd.core import packing_cache

IDS = [5, 6, 7]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FATSIMD_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("FATSIMD_PACKED_LIMIT", raising=False)
    return tmp_path / "cache/packed"


def cached(path, **options):
    """The receipt's section, after checking that the model computes what an uncached one does."""
    model = fatsimd.load(path, cache_packed=True, **options)
    assert model.logits(IDS).tobytes() == fatsimd.load(path, **options).logits(IDS).tobytes()
    return model.generate(IDS, 1).receipt["packing_cache"]


def test_nothing_is_cached_unasked(tiny_gguf, folder):
    assert fatsimd.load(tiny_gguf).generate(IDS, 1).receipt["packing_cache"]["status"] == "off"
    assert not folder.exists()


def test_each_quantization_misses_once(tiny_gguf):
    statuses = [cached(tiny_gguf, quant=quant)["status"] for quant in (None, "q8_0", None, "q8_0")]
    assert statuses == ["miss", "miss", "hit", "hit"]


def test_a_hit_packs_nothing(tiny_gguf, monkeypatch, tmp_path):
    words = ["run", "Hi", "-n", "1", "-m", str(tiny_gguf), "--cache-packed", "--receipt", str(tmp_path / "r")]
    assert main(words) == 0
    monkeypatch.delattr(_native.Matrix, "fill")
    assert main(words) == 0
    assert json.loads((tmp_path / "r").read_text())["packing_cache"]["status"] == "hit"


def test_a_replaced_model_misses(tmp_path):
    path = ggufs.write_llama(tmp_path / "m.gguf")
    cached(path)
    ggufs.write_llama(tmp_path / "new.gguf", seed=1).replace(path)
    assert cached(path)["status"] == "miss"


def test_another_packing_version_misses(tiny_gguf, monkeypatch):
    cached(tiny_gguf)
    info = _native.info()
    monkeypatch.setattr(_native, "info", lambda: info | {"build": info["build"] | {"packing": 0}})
    assert cached(tiny_gguf)["status"] == "miss"


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:20],
        lambda data: data[:-64],
        lambda data: data + b"\0",
        lambda data: bytes(len(data)),
        lambda data: data.replace(b"packed 2", b"packed 3"),
        lambda data: data[:16] + b"0" * 32 + data[48:],
        lambda data: data.replace(b"[0, ", b"[64,"),
        lambda data: data[:-999] + bytes([data[-999] ^ 1]) + data[-998:],
    ],
    ids=["empty", "header", "truncated", "longer", "zeros", "version", "foreign", "index", "weights"],
)
def test_a_damaged_file_is_a_miss_and_is_replaced(damage, tiny_gguf, folder):
    cached(tiny_gguf)
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(UserWarning, match=f"{path.name}: .* packed cache is damaged"):
        assert cached(tiny_gguf)["reason"] == "unsound_file"
    assert cached(tiny_gguf)["status"] == "hit"


def test_the_weights_are_read_only_after_another_program_wrote(tiny_gguf, folder, monkeypatch):
    path = folder / f"{cached(tiny_gguf)['key']}.packed"
    with monkeypatch.context() as patch:
        patch.delattr(packing_cache, "_checksum")
        assert cached(tiny_gguf)["status"] == "hit"
    path.write_bytes(path.read_bytes())
    assert cached(tiny_gguf)["status"] == "hit"
    monkeypatch.delattr(packing_cache, "_checksum")
    assert cached(tiny_gguf)["status"] == "hit"


def test_silent_damage_is_blamed_on_the_cache_and_repaired(tiny_gguf, folder, capsys):
    path, other = (folder / f"{cached(tiny_gguf, quant=quant)['key']}.packed" for quant in (None, "q8_0"))
    before, sound = path.stat(), path.read_bytes()
    path.write_bytes(sound[:-8192] + b"\xff" * 8192)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    for options in ({}, {"logprobs": 1}):
        with pytest.raises(fatsimd.Error, match=f"NaN.*{path.name}.*`fatsimd cache`"):
            fatsimd.load(tiny_gguf, cache_packed=True).generate(IDS, 1, **options)
    gc.collect()
    assert main(["cache", "-m", str(tiny_gguf)]) == 0
    lines = {f"{path}: damaged; removed", f"{other}: sound", f"{path}: rebuilt from {tiny_gguf}"}
    assert set(capsys.readouterr().out.splitlines()) == lines and path.read_bytes() == sound


def test_the_least_recently_used_goes_first(tmp_path, folder, monkeypatch):
    a, b, c = (ggufs.write_llama(tmp_path / f"{seed}.gguf", seed=seed) for seed in range(3))
    for age, path in enumerate((a, b)):
        file = folder / f"{cached(path)['key']}.packed"
        os.utime(file, (age, age))
    (abandoned := folder / ".killed.partial").touch()
    os.utime(abandoned, (0, 0))
    monkeypatch.setenv("FATSIMD_PACKED_LIMIT", f"{2.5 * file.stat().st_size / 1024}K")
    kept = {cached(a)["key"], cached(c)["key"]}
    assert {path.stem for path in folder.iterdir()} == kept


def test_what_cannot_be_stored_is_a_note(tiny_gguf, folder, monkeypatch):
    folder.parent.write_text("a file where the folder would be")
    with pytest.warns(UserWarning, match="not cached"):
        assert cached(tiny_gguf)["stored_reason"] == "unwritable"
    monkeypatch.setenv("FATSIMD_PACKED_LIMIT", "1k")
    with pytest.warns(UserWarning, match="not cached"):
        assert cached(tiny_gguf)["stored_reason"] == "over_limit"
    monkeypatch.setenv("FATSIMD_PACKED_LIMIT", "plenty")
    with pytest.raises(fatsimd.Error, match="FATSIMD_PACKED_LIMIT"):
        cached(tiny_gguf)


@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be replaced or removed")
def test_concurrent_writers_leave_one_sound_file(tiny_gguf, folder):
    with ThreadPoolExecutor(4) as pool:
        (key,) = {section["key"] for section in pool.map(cached, [tiny_gguf] * 4)}
    assert [path.stem for path in folder.iterdir()] == [key]
    model = fatsimd.load(tiny_gguf, cache_packed=True)
    (folder / f"{key}.packed").unlink()
    gc.collect()
    assert model.generate(IDS, 4).tokens == fatsimd.load(tiny_gguf).generate(IDS, 4).tokens


def test_borrowed_bytes_are_checked_and_never_written():
    packed = _native.Matrix("f32", 32, 16).packed()
    longer = _native.Matrix("f32", 64, 16).packed()
    for unfit in (packed[:-64], longer[4 : 4 + len(packed)]):
        with pytest.raises(fatsimd.Error, match="2048 bytes aligned to 64"):
            _native.Matrix("f32", 32, 16, unfit)
    with pytest.raises(fatsimd.Error, match="borrowed"):
        _native.Matrix("f32", 32, 16, packed).fill(0, 1, "f32", bytes(64))
