"""Perplexity over llama.cpp's windows, so that the two can be compared."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from fatsimd import _native
from fatsimd._errors import ArgumentError
from fatsimd.core.checks import whole
from fatsimd.llm.model import Model


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    standard_error: float | None  # None with one scored token
    window: int
    windows: int
    tokens: int
    scored_tokens: int


def perplexity(
    model: Model, text: str, window: int = 512, progress: Callable[[int, int], None] = lambda *_: None
) -> Perplexity:
    """Cuts the text into whole windows, runs each from an empty context, and scores its second half.

    If the model expects BOS, the text gets one, and it replaces the first token of every window.
    """
    window = whole("the window", window, 3, model.context)
    bos, ids = model.tokenizer.prompt_ids(""), model.tokenizer.prompt_ids(text)
    if len(ids) < window:
        raise ArgumentError(
            f"the text has {len(ids)} tokens, fewer than one window of {window}; "
            "give a longer text or a smaller window"
        )
    losses: list[float] = []
    for index in range(len(ids) // window):
        tokens, first = bos + ids[index * window + len(bos) : (index + 1) * window], window // 2 + 1
        losses += (-logprob for logprob in model.score(tokens[:first], [tokens[first:]])[0].logprobs)
        progress(index + 1, len(ids) // window)
    mean = math.fsum(losses) / len(losses)
    squares = math.fsum((loss - mean) * (loss - mean) for loss in losses)
    value = _native.exp(mean)
    error = value * math.sqrt(squares / len(losses) / (len(losses) - 1)) if len(losses) > 1 else None
    return Perplexity(value, error, window, len(ids) // window, len(ids), len(losses))
