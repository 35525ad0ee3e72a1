"""Split GGUF files, as the `gguf` package writes them."""

import pytest

import fatsimd
import ggufs
from fatsimd._errors import FileError
from fatsimd.llm.files.checkpoint import open_checkpoint
from fatsimd.llm.jobs.quantize import quantize_model

IDS = [1, 50, 260, 7]


def split(folder, name="m", each=7, layers=2, **options):
    """Two layers have 20 tensors."""
    whole = open_checkpoint(ggufs.write_llama(folder / f"whole-{name}.gguf", layers=layers))
    metadata = {key: value for key, value in whole.metadata.items() if key != "general.architecture"}
    tensors = [(name, values, "f32") for name, values in ggufs.llama_weights(layers=layers).items()]
    ggufs.write(folder / f"{name}.gguf", metadata, tensors, split_max_tensors=each, **options)
    return sorted(folder.glob(f"{name}-*.gguf"))


@pytest.mark.parametrize("bare_first", [False, True])
def test_any_shard_gives_the_unsplit_logits(tmp_path, bare_first):
    shards = split(tmp_path, small_first_shard=bare_first)
    assert len(shards) == 3 + bare_first
    expected = fatsimd.load(tmp_path / "whole-m.gguf").logits(IDS).tobytes()
    for shard in shards:
        assert open_checkpoint(shard).files == tuple(shards)
        assert fatsimd.load(shard).logits(IDS).tobytes() == expected


def test_quantizing_writes_one_whole_file(tmp_path):
    quantize_model(split(tmp_path)[1], tmp_path / "a.gguf", "q8_0")
    quantize_model(tmp_path / "whole-m.gguf", tmp_path / "b.gguf", "q8_0")
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


def test_a_missing_shard_is_named(tmp_path):
    first, second, third = split(tmp_path)
    second.unlink()
    with pytest.raises(FileError, match=f"split into 3 files and lacks {second.name};"):
        open_checkpoint(first)
    assert fatsimd.load_tokenizer(third).size == len(ggufs.TOKENS)


@pytest.mark.parametrize("bare_first", [False, True])
def test_shards_joined_with_cat(tmp_path, bare_first):
    shards = split(tmp_path, small_first_shard=bare_first)
    (tmp_path / "all.gguf").write_bytes(b"".join(shard.read_bytes() for shard in shards))
    with pytest.raises(FileError, match=r"joined with cat.*--merge"):
        open_checkpoint(tmp_path / "all.gguf")


def test_wrong_names(tmp_path):
    shards = split(tmp_path)
    with pytest.raises(FileError, match=r"shard 2 of 3 .* NAME-00002-of-00003\.gguf"):
        open_checkpoint(shards[1].rename(tmp_path / "m.gguf"))
    with pytest.raises(FileError, match="join the pieces with cat"):
        open_checkpoint(shards[0].rename(tmp_path / "m.gguf.part1of2"))


@pytest.mark.parametrize(
    ("other", "taken", "replaced", "cause"),
    [
        ({}, 2, 1, "holds shard 3 of 3"),
        ({"each": 5}, 1, 1, "holds shard 2 of 4"),
        ({"each": 10, "layers": 3}, 1, 1, "a model with other tensors"),
        ({"each": 8}, 1, 1, "has tensor blk.1"),
        ({"each": 8}, 2, 2, "promises 20 tensors, but the 3 files have 18"),
    ],
)
def test_mixed_up_shards(tmp_path, other, taken, replaced, cause):
    shards = split(tmp_path)
    split(tmp_path, "other", **other)[taken].replace(shards[replaced])
    with pytest.raises(FileError, match=f"{cause}.*mixed up"):
        open_checkpoint(shards[0])
