"""Measures what profiling costs the five audio examples: python profiling_overhead.py [BLOCK] [vm|c]

Streams without a profile, sampled, and profiled in full take turns. Each round makes new ones, since the
place of a stream's memory can change its speed by more than a profile does.
"""

import random
import sys
import time

import numpy as np

from fatsimd import Profile, dsp
from fatsimd.core.statistics import percentile, ratio_interval
from fatsimd.devtools.bench.sections.audio.cases import EXAMPLES
from fatsimd.devtools.bench.sections.audio.runner import clip

MODES = {"off": False, "sampled": "sampled", "full": True}
SECONDS = 2  # for each example
TURN, SPANS = 4096, 512  # a turn's frames; a round's spans, enough for sampling to time one
INTERRUPTED = 1.1  # times the median
# An empty profile changes no code, but gives all three streams one class. Otherwise Python's inline caches
# would slow the stream whose class differs.
EMPTY = Profile("nothing", ("frames",))


def one_round(program, size):
    streams = {mode: program.stream(profile=MODES[mode]) for mode in random.sample(list(MODES), len(MODES))}
    audio, out = clip(TURN, program.channels), np.empty((size, streams["off"].output_channels), np.float32)
    blocks = [block if program.channels else size for block in np.split(audio, TURN // size)]
    seconds = dict.fromkeys(MODES, 0.0)
    for turn in range(-1, SPANS * min(size, 256) // TURN):
        for mode in random.sample(list(MODES), len(MODES)):
            process, start = streams[mode].process, time.perf_counter()
            for block in blocks:
                process(block, out)
            if turn >= 0:  # the first turn only warms up
                seconds[mode] += time.perf_counter() - start
    return seconds


def main(block="256", backend="vm"):
    for name, case in EXAMPLES.items():
        program, rounds = dsp.compile(case.effect, channels=case.channels, backend=backend, profile=EMPTY), []
        end = time.perf_counter() + SECONDS
        while time.perf_counter() < end:
            rounds.append(one_round(program, int(block)))
        limit = INTERRUPTED * percentile([max(each.values()) for each in rounds], 50)
        kept = [each for each in rounds if max(each.values()) < limit]
        print(f"{name:<14}{len(kept):>4} of {len(rounds):>3} rounds", end="")
        for mode in "sampled", "full":
            ratio = ratio_interval([each[mode] for each in kept], [each["off"] for each in kept])
            low, high = ratio.low - 1, ratio.high - 1
            print(f"  {mode} {ratio.estimate - 1:+.1%} ({low:+.1%} to {high:+.1%})", end="")
        print()


if __name__ == "__main__":
    main(*sys.argv[1:])
