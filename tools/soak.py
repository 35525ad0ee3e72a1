#!/usr/bin/env python3
"""Runs many audio streams at once, and fails if memory grows or a bit changes.

See docs/internals/testing.md.
"""

import argparse
import hashlib
import json
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil  # type: ignore[import-untyped, unused-ignore]

import fatsimd
from fatsimd import dsp
from fatsimd.devtools.bench.sections.audio.cases import EXAMPLES
from fatsimd.devtools.bench.sections.audio.runner import clip

_DAY = 24 * 3600
_FRAMES = 1 << 15  # of the clip that is played over and over
_BLOCKS = 1, 64, 257, 1000, 4096, 8192
_LAPS_ALIKE = 2  # after which every second stream is reset, or replaced
_LOOK_SECONDS, _PRINT_SECONDS = 0.1, 60
_COMPARED = 1 << 10  # laps are compared at the powers of two, and at the multiples of this


class Failure(Exception):
    pass


@dataclass
class Player:
    """Every second one keeps its stream for the whole run."""

    number: int
    name: str
    program: dsp.Program
    laps: int = 0
    output_bytes: int = 0


def _lap(stream: dsp.Stream, audio: Any, random: np.random.Generator) -> bytes:
    """The digest of one more playing of the clip, in blocks of random sizes."""
    digest, at = hashlib.sha256(), 0
    while at < len(audio):
        block = audio[at : at + _BLOCKS[random.integers(len(_BLOCKS))]]
        digest.update(stream.process(block if stream.channels else len(block)).data)
        at += len(block)
    if stream.faults.outputs:
        raise Failure("a stream gave NaN or infinity")
    return digest.digest()


def _play(
    player: Player, audio: Any, compare: Callable[[str, int, bytes], None], stop: threading.Event
) -> None:
    random, stream, lap = np.random.default_rng(player.number), player.program.stream(), 0
    history = b""
    while not stop.is_set():
        history = hashlib.sha256(history + _lap(stream, audio, random)).digest()
        lap += 1
        # The digest covers all earlier laps, so a few comparisons miss nothing, and take no memory.
        if lap & (lap - 1) == 0 or lap % _COMPARED == 0:
            compare(player.name, lap, history)
        player.laps += 1
        player.output_bytes += 4 * len(audio) * stream.output_channels
        if player.number % 2 and lap == _LAPS_ALIKE:
            lap, history = 0, b""
            if player.laps // _LAPS_ALIKE % 2:
                stream = player.program.stream()
            else:
                stream.reset()


def soak(
    programs: dict[str, dsp.Program], streams: int, seconds: float, gigabytes: float, slack_mb: float
) -> dict[str, Any]:
    """Ends at whichever limit comes first, once every stream has warmed up."""
    names, stop, began = list(programs), threading.Event(), time.monotonic()
    clips = {name: clip(_FRAMES, program.channels) for name, program in programs.items()}
    chosen = [names[number // 4 % len(names)] for number in range(streams)]
    players = [Player(number, name, programs[name]) for number, name in enumerate(chosen)]
    digests: dict[tuple[str, int], bytes] = {}

    def compare(name: str, lap: int, digest: bytes) -> None:
        if digests.setdefault((name, lap), digest) != digest:
            raise Failure(f"two streams of {name} differ within their first {lap} laps")

    process, printed = psutil.Process(), began
    state: dict[str, Any] = {"streams": streams}
    with ThreadPoolExecutor(streams) as pool:
        try:
            running = [pool.submit(_play, each, clips[each.name], compare, stop) for each in players]
            while not (ended := wait(running, _LOOK_SECONDS, FIRST_EXCEPTION).done):
                now, resident = time.monotonic(), process.memory_info().rss / 1e6
                state |= {"seconds": now - began, "gigabytes": sum(p.output_bytes for p in players) / 1e9}
                if min(player.laps for player in players) <= 2 * _LAPS_ALIKE:
                    continue
                growth = resident - state.setdefault("warm_mb", resident)
                state |= {"last_mb": resident, "most_growth_mb": max(growth, state.get("most_growth_mb", 0))}
                if growth > slack_mb:
                    raise Failure(f"memory grew by {growth:.1f} MB in {now - began:.0f} s")
                if state["seconds"] >= seconds or state["gigabytes"] >= gigabytes:
                    return state
                if now - printed >= _PRINT_SECONDS:
                    printed = now
                    print(json.dumps(state), file=sys.stderr, flush=True)
            raise ended.pop().exception() or Failure("a stream stopped")
        finally:
            stop.set()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seconds", type=float, help=f"up to {_DAY} (default: 60, or no limit with --gigabytes)"
    )
    parser.add_argument("--gigabytes", type=float, default=float("inf"), help="end after this much output")
    parser.add_argument("--streams", type=int, default=100, help="each on a thread (default: %(default)s)")
    parser.add_argument("--example", choices=EXAMPLES, action="append", help="default: all; may be repeated")
    parser.add_argument("--backend", choices=("vm", "c"), default="vm")
    parser.add_argument("--slack-mb", type=float, default=32, help="of growth (default: %(default)s)")
    arguments = parser.parse_args()
    seconds = arguments.seconds
    if seconds is None:
        seconds = _DAY if arguments.gigabytes < float("inf") else 60
    if not (0 <= seconds <= _DAY and arguments.gigabytes > 0 and arguments.slack_mb >= 0):
        parser.error(f"--seconds must be from 0 to {_DAY}, and --gigabytes and --slack-mb positive")
    if not 4 <= arguments.streams <= 1000:
        parser.error("--streams must be from 4 to 1000")
    try:
        programs = {
            name: dsp.compile(case.effect, channels=case.channels, backend=arguments.backend)
            for name, case in EXAMPLES.items()
            if name in (arguments.example or EXAMPLES)
        }
        print(json.dumps(soak(programs, arguments.streams, seconds, arguments.gigabytes, arguments.slack_mb)))
    except (Failure, fatsimd.Error) as error:
        print(f"soak: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
