"""Finds the tokenizer of a model."""

import os

from fatsimd.llm.files.checkpoint import Checkpoint
from fatsimd.llm.files.hub import locate
from fatsimd.llm.files.shards import read_gguf_model
from fatsimd.llm.tokenizer.from_folder import folder_vocabulary
from fatsimd.llm.tokenizer.from_gguf import gguf_vocabulary
from fatsimd.llm.tokenizer.tokenizer import Tokenizer


def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.kind == "gguf":
        return Tokenizer(gguf_vocabulary(checkpoint.name, checkpoint.metadata))
    return Tokenizer(folder_vocabulary(checkpoint.name, checkpoint.location))


def load_tokenizer(path: str | os.PathLike[str]) -> Tokenizer:
    """The tokenizer of a GGUF file, a Hugging Face folder or a repository. None of them needs weights."""
    location = locate(path, weights=False).path
    if location.is_dir():
        return Tokenizer(folder_vocabulary(os.fspath(path), location))
    return Tokenizer(gguf_vocabulary(os.fspath(path), read_gguf_model(location, weights=False).metadata))
