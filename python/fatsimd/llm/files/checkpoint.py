"""A model as it is stored: its metadata and its tensors, whichever kind of file holds them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fatsimd._errors import FileError, UnsupportedError
from fatsimd.llm.files.hub import OPTIONAL, REQUIRED, Location, locate
from fatsimd.llm.files.safetensors import read_safetensors
from fatsimd.llm.files.shards import read_gguf_model
from fatsimd.llm.files.source import read_json
from fatsimd.llm.files.tensor import Tensor

# GGUF files that are published with a model but are not one, by their type or architecture.
_COMPANIONS = {
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix",
    "clip": "a projector for images or sound (mmproj)",
}


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user gave it, for messages
    kind: Literal["gguf", "safetensors"]
    architecture: str
    metadata: Mapping[str, Any] = field(repr=False)  # a GGUF's, or the contents of config.json
    tensors: dict[str, Tensor] = field(repr=False)  # under their stored names
    files: tuple[Path, ...]  # all that define the model, the tokenizer's too, in a fixed order
    location: Path  # the folder or the first file; absolute like `files`, since both are read again later
    reference: str  # an absolute path, or a repository pinned to its commit; opens the same files again
    revision: str | None  # a repository's commit


def open_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    """Opens a GGUF file, a Hugging Face folder, or a repository by its name. No weights are read yet."""
    location = locate(model)
    return (_open_folder if location.path.is_dir() else _open_gguf)(os.fspath(model), location)


def _open_gguf(name: str, location: Location) -> Checkpoint:
    path, reference, revision = location
    gguf = read_gguf_model(path)
    for key in ("general.type", "general.architecture"):
        if companion := _COMPANIONS.get(str(gguf.metadata.get(key))):
            raise UnsupportedError(f"{name}: is {companion}, not a language model; give the model's own file")
    architecture = _architecture(path, gguf.metadata, "general.architecture")
    if not gguf.tensors:
        raise FileError(f"{name}: holds no tensors, only metadata or a vocabulary; give the model's own file")
    files = tuple(path.absolute() for path in gguf.paths)
    return Checkpoint(
        name, "gguf", architecture, gguf.metadata, gguf.tensors, files, files[0], reference, revision
    )


def _open_folder(name: str, location: Location) -> Checkpoint:
    folder, reference, revision = location
    if not os.access(folder, os.R_OK | os.X_OK):
        raise FileError(f"{name}: the directory cannot be read; check its permissions")
    if not (folder / "config.json").exists():
        gguf = min(folder.glob("*.gguf"), default=None)
        remedy = f"name a file in it, such as {gguf}" if gguf else "give a model's folder or a GGUF file"
        raise FileError(f"{name}: is a directory without config.json; {remedy}")
    config = read_json(folder / "config.json")
    architecture = _architecture(folder / "config.json", config, "model_type")
    tensors = read_safetensors(folder)
    files = {folder / file for file in REQUIRED + OPTIONAL if (folder / file).exists()}
    files |= {tensor.path for tensor in tensors.values()}
    ordered = tuple(path.absolute() for path in sorted(files, key=lambda path: path.name))
    return Checkpoint(
        name, "safetensors", architecture, config, tensors, ordered, folder.absolute(), reference, revision
    )


def _architecture(path: Path, metadata: Mapping[str, Any], key: str) -> str:
    architecture = metadata.get(key)
    if not isinstance(architecture, str) or not architecture:
        raise FileError(f"{path}: has no {key}, so the architecture is unknown; convert the model again")
    return architecture
