"""Reads safetensors: the length of a JSON header, the header, then the data. One file or a sharded folder."""

import json
import math
import mmap
import os
from functools import partial
from pathlib import Path
from typing import Any

from fatsimd._errors import FileError, UnsupportedError
from fatsimd.llm.files.source import damaged, map_file, read_json, truncated, wrong_format
from fatsimd.llm.files.tensor import Tensor, check_extents

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_TYPES_BY_BITS = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
    16: "U16 I16 F16 BF16",
    32: "U32 I32 F32",
    64: "U64 I64 F64 C64",
}
_BITS = {name: bits for bits, names in _TYPES_BY_BITS.items() for name in names.split()}
_MAX_HEADER = 100_000_000  # the format's own limit
_MAX_DIMENSIONS = 32


def read_safetensors(path: str | os.PathLike[str], unlisted: list[str] | None = None) -> dict[str, Tensor]:
    """The tensors of one file, or of a model's folder. `unlisted` gets those that its index leaves out."""
    path = Path(path)
    if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises where the path cannot be searched
        return _read_file(path)
    if (path / SINGLE).exists():
        return _read_file(path / SINGLE)
    if (path / INDEX).exists():
        return _read_shards(path / INDEX, [] if unlisted is None else unlisted)
    if any(path.glob("pytorch_model*.bin")):
        raise UnsupportedError(f"{path}: has only pickled PyTorch weights; convert them to safetensors")
    raise FileError(f"{path}: has neither {SINGLE} nor {INDEX}; download the model's weights")


def read_index(index: Path) -> dict[str, str]:
    """The file name of each tensor's shard."""
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise damaged(index, "has no weight_map")
    for shard in shards.values():
        if not isinstance(shard, str) or not shard.isprintable() or any(mark in shard for mark in "/\\:"):
            raise damaged(index, f"the shard {shard!r:.100} is not a file in the same folder")
    return shards


def _read_shards(index: Path, unlisted: list[str]) -> dict[str, Tensor]:
    shard_of = read_index(index)
    shards = {shard: _read_file(index.parent / shard) for shard in sorted(set(shard_of.values()))}
    for name, shard in shard_of.items():
        if name not in shards[shard]:
            raise damaged(index.parent / shard, f"lacks tensor {name!r:.100}, which {INDEX} places there")
    unlisted += (
        f"{name} in {file}" for file in shards for name in shards[file] if shard_of.get(name) != file
    )
    return {name: shards[shard][name] for name, shard in shard_of.items()}


def _read_file(path: Path) -> dict[str, Tensor]:
    contents = map_file(path)
    base = 8 + int.from_bytes(contents[:8], "little")
    if base > _MAX_HEADER or contents[8:9] not in (b"{", b""):
        raise wrong_format(path, contents, "a safetensors file")
    if base > len(contents):
        raise truncated(path, "the header", base, len(contents))
    try:
        header = json.loads(contents[8:base].decode(), object_pairs_hook=partial(_unique, path))
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"the header is not valid JSON ({error})") from None
    header.pop("__metadata__", None)
    tensors = {name: _tensor(path, contents, base, name, entry) for name, entry in header.items()}
    check_extents(tensors.values())
    return tensors


def _unique(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = {}
    for key, value in pairs:
        if key in entries:
            raise damaged(path, f"{key!r:.100} appears twice in the header")
        entries[key] = value
    return entries


def _are_sizes(value: object) -> bool:
    return isinstance(value, list) and all(type(size) is int and 0 <= size < 1 << 63 for size in value)


def _tensor(path: Path, contents: mmap.mmap, base: int, name: str, entry: object) -> Tensor:
    if not name.isprintable():
        raise damaged(path, f"a tensor is named {name!r:.60}")
    match entry:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [start, stop]} if (
            _are_sizes(shape) and len(shape) <= _MAX_DIMENSIONS and _are_sizes([start, stop])
        ):
            if dtype not in _BITS:
                raise UnsupportedError(
                    f"{path}: tensor {name} has the type {dtype!r:.40}, which fatsimd does not know; "
                    "use a BF16, F16 or F32 copy of the model"
                )
            if math.prod(shape) * _BITS[dtype] != 8 * (stop - start):
                raise damaged(path, f"tensor {name} is {dtype} {shape} but has {stop - start:,} bytes")
            return Tensor(name, dtype.lower(), tuple(shape), stop - start, path, base + start, contents)
    raise damaged(path, f"tensor {name} lacks a valid dtype, shape or data_offsets")
