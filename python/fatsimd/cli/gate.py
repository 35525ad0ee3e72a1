import argparse
import sys
from pathlib import Path

from fatsimd._errors import Error
from fatsimd.cli.common import print_json
from fatsimd.core.caches import cache_folder
from fatsimd.core.statistics import percentile
from fatsimd.devtools.bench.report import Record
from fatsimd.devtools.gate import state
from fatsimd.devtools.gate.candidate import CANNOT_JUDGE, Failed, Verdict
from fatsimd.devtools.gate.judge import GATES, GateConfig, judge, record_baseline
from fatsimd.devtools.gate.performance import LONGEST_WAIVER, PROCESSES, checked_waiver

_PASSED_ON = "source", "model", "quant", "threads", "threshold", "repetitions"
_OUTCOMES = {
    1: "The gate is closed: a check failed.",
    CANNOT_JUDGE: "The gate is closed: evidence is missing.",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"Exits with 0 if all passed, 1 if a gate failed, and {CANNOT_JUDGE} if none failed but one "
        "could not be judged. To `git bisect run` those are good, bad and skip."
    )
    parser.add_argument("-m", "--model", help="the model to run (default: SmolLM2-360M-Instruct at q8_0)")
    parser.add_argument("--quant", metavar="Q", help="quantize on load")
    parser.add_argument("--json", action="store_true")
    group = parser.add_argument_group("performance")
    for place, name, metavar, kind, summary in (
        (parser, "only", "GATES", str, f"some of {','.join(GATES)}, for a bisection; that clears no release"),
        (parser, "source", "DIR", Path, "the checkout, for the sanitizers (default: .)"),
        (parser, "state", "DIR", Path, "keeps baselines, waivers and history (default: gate/ in the cache)"),
        (group, "threads", "N", int, "default: the physical performance cores"),
        (group, "threshold", "PERCENT", float, "the drop that fails (default: %(default)g)"),
        (group, "repetitions", "N", int, f"in each of {PROCESSES} processes (default: %(default)s)"),
    ):
        default = getattr(GateConfig, name, None)
        place.add_argument(f"--{name}", metavar=metavar, type=kind, default=default, help=summary)
    actions = group.add_mutually_exclusive_group()
    actions.add_argument(
        "--record-baseline", action="store_true", help="make this build the baseline, and judge nothing"
    )
    actions.add_argument("--history", action="store_true", help="show the earlier runs, and judge nothing")
    actions.add_argument(
        "--waive", metavar="REASON", help="accept a drop in speed; no other gate can be waived"
    )
    group.add_argument(
        "--until", metavar="YYYY-MM-DD", help=f"the waiver's last day, within {LONGEST_WAIVER.days} days"
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        return _run(arguments)
    except (Error, OSError) as error:  # status 1 would tell a bisection that the commit is bad
        print(f"fatsimd: {error}", file=sys.stderr)
        return 1 if isinstance(error, Failed) else CANNOT_JUDGE


def _run(arguments: argparse.Namespace) -> int:
    waiving = arguments.waive is not None or arguments.until
    config = GateConfig(
        arguments.state or cache_folder() / "gate",
        gates=GATES if arguments.only is None else tuple(arguments.only.split(",")),
        waiver=checked_waiver(arguments.waive, arguments.until, state.today()) if waiving else None,
        **{name: getattr(arguments, name) for name in _PASSED_ON},
    )
    if arguments.history:
        _show_history(state.history(config.folder), arguments.json)
        return 0
    if arguments.record_baseline:
        baseline = record_baseline(config)
        if arguments.json:
            print_json(baseline)
        else:
            print(f"Recorded a baseline in {config.folder}: {_speeds(baseline)}")
        return 0

    def announce(gate: str, verdict: Verdict) -> None:
        status = verdict.status if verdict.status == "passed" else verdict.status.upper()
        stream = sys.stderr if arguments.json else sys.stdout
        print(f"{gate:<14}{status:<10}{verdict.detail}", file=stream, flush=True)

    result = judge(config, announce)
    if arguments.json:
        print_json(result)
    else:
        for flag in result["flags"]:
            print(f"flag: {flag}")
        opened = "The gate is open." if result["release"] else "These passed. A release needs all the gates."
        print(_OUTCOMES.get(result["exit"], opened))
    return int(result["exit"])


def _speeds(record: Record) -> str:
    speeds = record.get("speeds", {})
    return ", ".join(f"{name} {percentile(samples, 50):.1f} tokens/s" for name, samples in speeds.items())


def _show_history(runs: list[Record], as_json: bool) -> None:
    if as_json:
        print_json(runs)
        return
    if not runs:
        print("note: the gate has not run yet", file=sys.stderr)
    for run in runs:
        troubles = [
            f"{gate} {each['status']}" for gate, each in run["gates"].items() if each["status"] != "passed"
        ]
        outcome = ", ".join(troubles) or ("open" if run["release"] else f"{', '.join(run['gates'])} passed")
        parts = [run["time"], (run["commit"] or "unknown")[:12], outcome, _speeds(run)]
        print(" | ".join([*filter(None, parts), *(f"flag: {flag}" for flag in run["flags"])]))
