"""How likely a model finds given continuations."""

import math
from dataclasses import dataclass

from fatsimd.llm.generate.sequence import Answer


@dataclass(frozen=True)
class Score:
    logprob: float  # the natural logarithm of the whole continuation's probability
    tokens: list[int]
    logprobs: list[float]  # of each token
    is_greedy: bool  # every token was the likeliest


def score_of(answer: Answer) -> Score:
    scored = answer.result().prompt_logprobs or []
    logprobs = [entry.logprob for entry in scored]
    is_greedy = all(entry.top[0][0] == entry.token for entry in scored)
    return Score(math.fsum(logprobs), [entry.token for entry in scored], logprobs, is_greedy)
