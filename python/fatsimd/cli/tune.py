import argparse
import math
import sys
from collections import Counter
from typing import Any

from fatsimd._errors import ArgumentError
from fatsimd.cli.common import add_model_options, open_engine, print_json, progress_bar
from fatsimd.core.caches import cache_folder
from fatsimd.llm.tuning.batch_stats import batch_stats
from fatsimd.llm.tuning.tuner import BUDGET, checked_budget, rollback, tune
from fatsimd.tuning.profiles.cache import subject_of
from fatsimd.tuning.profiles.profile import Profile, stored_profile
from fatsimd.tuning.settings import enabled

_PHASES = {"vector": "generation", "few": "small batches", "tile": "prompt"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--budget", metavar="SECONDS", type=float, default=BUDGET, help="default: 60")
    parser.add_argument(
        "--rollback", action="store_true", help="undo the latest tuning, or with -m the latest of that model"
    )
    parser.add_argument("--json", action="store_true", help="print every candidate and its fate, as JSON")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--profile", metavar="FILE", help="tune for this work (default: the stored profile)")
    source.add_argument("--no-profile", action="store_true", help="tune for a long prompt and one answer")
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.rollback:
        _roll_back(arguments)
        return
    budget = checked_budget(arguments.budget)  # before a download
    if not enabled():
        print("note: FATSIMD_TUNE is off, so the result will not be stored", file=sys.stderr)
    profile = None if arguments.profile is None else Profile.read(arguments.profile)
    if profile:
        batch_stats(profile)  # refuses a profile that is not a model's, before any download
    engine = open_engine(arguments)
    if not profile and not arguments.no_profile:
        profile = stored_profile(subject_of(engine.checkpoint.name))
    if profile:
        print(f"Following a profile of {profile.calls:,} batches of {profile.subject}.", file=sys.stderr)
    print(f"Tuning for up to {budget:g} s. Keep the machine idle.", file=sys.stderr)
    with progress_bar("Tuning") as advance:
        report = tune(
            engine, budget, profile=profile, progress=lambda share: advance(round(100 * share), 100)
        )
    if enabled() and not report["stored"]:
        cause = f"{cache_folder()} is not writable; set FATSIMD_CACHE"
        print(f"note: nothing was stored: {cause}", file=sys.stderr)
    if arguments.json:
        print_json(report)
    else:
        shapes = [shape for shape in _PHASES if shape in report["gains"]]
        print("\n".join(line for shape in shapes for line in _summary(report, shape)))


def _roll_back(arguments: argparse.Namespace) -> None:
    subject = rollback(arguments.model)
    if subject is None:
        raise ArgumentError(f"there is no tuning of {arguments.model or 'any model'} to roll back")
    if arguments.json:
        print_json({"rolled_back": subject})
    else:
        print(f"Restored the choices from before the latest tuning of {subject}")


def _summary(report: dict[str, Any], shape: str) -> list[str]:
    verdict = "no candidate was promoted"
    if gain := report["gains"][shape]:
        verdict = "{estimate:.3f} times as fast (95% interval {low:.3f} to {high:.3f})".format(**gain)
    elif needed := report["budget_needed"][shape]:
        verdict = f"not tuned; that needs about --budget {math.ceil(needed)}"
    seen = report["profile"].get(shape)
    work = " ({rows} at depth {depth}, {share:.0%} of the time)".format(**seen) if seen else ""
    lines = [f"{_PHASES[shape]}{work}: {verdict}"]
    for site, fields in report["choices"][shape].items():
        lines.append(f"  {site}: " + ", ".join(f"{name} {value}" for name, value in fields.items()))
    rejected = [row for row in report["rejected"] if row["shape"] == shape]
    if reasons := Counter(row["reason"] for row in rejected):
        lines.append("  rejected: " + ", ".join(f"{count} {reason}" for reason, count in reasons.items()))
    wrong = [row for row in rejected if row["reason"] == "wrong_result" and "isa" in row]
    return lines + [f"  WRONG RESULT from {row['site']} on {row['isa']}; please report it" for row in wrong]
