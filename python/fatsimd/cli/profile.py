import argparse
import contextlib
import functools
import json
import operator
import sys
from pathlib import Path
from typing import Any

from fatsimd._errors import ArgumentError, FileError
from fatsimd.cli import batch, dsp
from fatsimd.cli import run as run_command
from fatsimd.cli.common import open_engine, write_file
from fatsimd.cli.streams import text_only
from fatsimd.core.output_files import check_outputs
from fatsimd.llm.generate.engine import Engine
from fatsimd.llm.tuning.profiler import profiling
from fatsimd.tuning.profiles import cache
from fatsimd.tuning.profiles.profile import Profile, stored_profile, to_json, to_trace

_WHICH = "a profile's file, or the model or program of a stored one (default: the latest)"


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    def action(name: str, summary: str, act: Any) -> argparse.ArgumentParser:
        added = actions.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        added.set_defaults(act=act)
        return added

    for name, command in ("run", run_command), ("batch", batch):
        workload = action(name, f"profile `fatsimd {name}`", functools.partial(_profile_model, command))
        command.configure(workload)
        _add_recording_options(workload)

    effect = dsp.add_profile_command(actions)
    effect.set_defaults(act=lambda arguments: _report(dsp.record_profile(arguments), arguments))
    _add_recording_options(effect)

    show = action("show", "print a profile", lambda arguments: _print(_find(arguments.which), arguments))
    show.add_argument("which", metavar="PROFILE", nargs="?", help=_WHICH)
    show.add_argument("--json", action="store_true", help="as JSON, not as a table")

    merge = action("merge", "add profiles of one model or program up", _merge)
    merge.add_argument("sources", metavar="FILE", nargs="+", help="- is standard input")
    merge.add_argument(
        "-o", "--output", dest="sum", metavar="FILE", type=Path, help="default: standard output"
    )
    merge.add_argument("--store", action="store_true", help="add the sum to the stored profile instead")

    trace = action("trace", "export a profile's spans for chrome://tracing or Perfetto", _trace)
    trace.add_argument("which", metavar="PROFILE", nargs="?", help=_WHICH)
    trace.add_argument("-o", "--output", dest="trace", metavar="FILE", type=Path, required=True)

    forget = action("forget", "remove a stored profile", _forget)
    target = forget.add_mutually_exclusive_group(required=True)
    target.add_argument("subject", metavar="NAME", nargs="?", help="its model or program")
    target.add_argument("--all", action="store_true", help="remove them all")


def run(arguments: argparse.Namespace) -> int | None:
    status: int | None = arguments.act(arguments)
    return status


def _add_recording_options(parser: argparse.ArgumentParser) -> None:
    """For an action that runs some work. It checks that the outputs can be written, and ends in `_report`."""
    group = parser.add_argument_group("profile")
    group.add_argument(
        "-o", "--output", dest="profile", metavar="FILE", type=Path, help="also write it there"
    )
    group.add_argument("--trace", metavar="FILE", type=Path, help="write a Chrome trace")
    group.add_argument("--json", action="store_true", help="print it as JSON, not as a table")
    group.add_argument("--no-store", action="store_true", help="do not add it to the stored profile")


def _report(profile: Profile, arguments: argparse.Namespace) -> None:
    if not profile.calls:
        raise ArgumentError("nothing ran, so there is no profile; give work that is still to be done")
    if arguments.profile:
        write_file(arguments.profile, to_json(profile))
    if arguments.trace:
        write_file(arguments.trace, json.dumps(to_trace(profile)))
    if not arguments.no_store:
        try:
            profile.save()
        except FileError as error:
            print(f"note: the profile was not stored: {error}", file=sys.stderr)
    _print(profile, arguments)


def _profile_model(command: Any, arguments: argparse.Namespace) -> int | None:
    if getattr(arguments, "scheduler", None) is not None:
        raise ArgumentError("only work in this process can be profiled; leave out --scheduler")
    outputs = [path for path in (arguments.profile, arguments.trace) if path]
    recorders = []
    with contextlib.ExitStack() as stack:

        def load(arguments: argparse.Namespace) -> Engine:
            engine = open_engine(arguments)
            recorders.append(stack.enter_context(profiling(engine)))
            return engine

        answers = text_only(sys.stderr) if sys.stderr.isatty() else sys.stderr
        with contextlib.redirect_stdout(answers):  # the result is the profile, not the answer
            status: int | None = command.run(arguments, load, outputs)
    _report(recorders[0].profile(), arguments)
    return status


def _print(profile: Profile, arguments: argparse.Namespace) -> None:
    print(to_json(profile) if arguments.json else f"{profile}\n", end="")


def _find(which: str | None) -> Profile:
    if profile := stored_profile(None if which is None else cache.subject_of(which)):
        return profile
    if which is not None and (which == "-" or Path(which).suffix.lower() == ".json"):
        return Profile.read(which)
    whose = "" if which is None else f" of {which}"
    raise ArgumentError(
        f"no profile{whose} is stored; make one with `fatsimd profile run`, or name a .json file"
    )


def _merge(arguments: argparse.Namespace) -> None:
    check_outputs([arguments.sum])  # it may be one of the sources, since the sum contains them
    total = functools.reduce(operator.add, map(Profile.read, arguments.sources))
    if arguments.sum:
        write_file(arguments.sum, to_json(total))
    if arguments.store:
        total.save()
    if not arguments.sum and not arguments.store:
        print(to_json(total), end="")


def _trace(arguments: argparse.Namespace) -> None:
    check_outputs([arguments.trace], [arguments.which])
    write_file(arguments.trace, json.dumps(to_trace(_find(arguments.which))))


def _forget(arguments: argparse.Namespace) -> None:
    count = cache.forget(None if arguments.all else cache.subject_of(arguments.subject))
    if not count and not arguments.all:
        raise ArgumentError(
            f"no profile of {arguments.subject} is stored; `fatsimd profile show` has the latest"
        )
    print("Removed 1 profile" if count == 1 else f"Removed {count} profiles")
