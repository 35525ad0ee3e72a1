"""The limits and sizes that the library was compiled with. The first call loads the library."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fatsimd._native.library import library, read_json


class Constants(NamedTuple):
    max_threads: int
    max_dimension: int  # the bound on every size that the library is given
    max_head_size: int
    cache_line: int  # bytes; also the alignment of packed weights
    panel_pair_rows: int  # an expert's rows must be a multiple of this
    page_positions: int  # in a page of the KV cache
    sampling_bytes: int  # of a fatsimd_sampling
    kv_formats: Sequence[str]
    by_request: Mapping[str, int]  # instruction sets that run only if a plan asks, and their fewest rows
    helpers: Mapping[str, str]  # see `helper_kernel`
    inputs: Mapping[str, int]  # the most that each public operation takes


class AudioConstants(NamedTuple):
    """libsimd/kernels/audio/ explains each."""

    image_version: int
    tick: int  # frames between two cleanings of the states
    group: int  # the most lanes of a signal
    slack: int  # frames past the last that a kernel may touch
    tiny_exponent: int  # inputs and states below 2 to this power become 0
    cascade: int  # the most sections times lanes in one cascade
    instruction_words: int  # of the interpreter
    shared_from: int  # a block of fewer frames gets no second thread
    maps: Sequence[str]  # these three are in the order of their numbers in an image
    kernels: Sequence[str]
    spaces: Sequence[str]


@functools.cache
def constants() -> Constants:
    return Constants(**read_json(library().fatsimd_constants))


@functools.cache
def audio_constants() -> AudioConstants:
    return AudioConstants(**read_json(library().fatsimd_stream_constants))


def helper_kernel(operation: str) -> str | None:
    """The kernel that lowering adds for an operation, such as "quantize.a32" for "matmul.q4_0"."""
    helpers = constants().helpers
    return helpers.get(operation) or helpers.get(operation.partition(".")[0])
