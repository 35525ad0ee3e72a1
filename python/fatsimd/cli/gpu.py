import argparse
import sys
from typing import Any

from fatsimd.cli.common import print_json
from fatsimd.devtools.gpu import SUITES, examine


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="every device, check and figure")
    parser.add_argument(
        "--size", choices=("small", "full"), help="default: full on a GPU, and small on a CPU"
    )
    parser.add_argument(
        "--only",
        choices=("devices", "verify", "bench"),
        help="the devices and their self-checks are always shown",
    )
    parser.add_argument("--suite", choices=SUITES, help="default: all")


def _show_device(device: dict[str, Any]) -> None:
    kind = "a CPU" if device["is_cpu"] else "a GPU"
    sizes = f"{device['units']} units, {device['memory'] / 2**30:.1f} GiB"
    print(f"{device['device']:<10}{device['name']}: {kind}, {sizes}")
    print(f"{'':<10}{device['driver']}")
    verdict = f"FAILED: {'; '.join(device['faults'])}" if device["faults"] else "the CPU's bits"
    print(f"{'':<10}self-check: {verdict}")
    if speeds := device["speeds"]:
        print(f"{'':<10}launch {speeds['launch'] * 1e6:.0f} µs, transfer {1e-9 / speeds['byte']:.1f} GB/s")


def _show_figure(figure: dict[str, Any]) -> None:
    ratio, notes = figure["ratio"], [] if figure["on_gpu"] else ["not a GPU"]
    if figure["met"] is not None:
        notes.append(f"the target of {figure['target']:g} is {'met' if figure['met'] else 'MISSED'}")
    elif figure["target"]:
        notes.append(f"the target of {figure['target']:g} is for a GPU at the full size")
    print(
        f"{figure['name']:<40}{figure['devices']:<20}{ratio['estimate']:.3g} times {figure['against']} "
        f"({ratio['low']:.3g} to {ratio['high']:.3g})" + "".join(f"; {note}" for note in notes)
    )


def run(arguments: argparse.Namespace) -> int:
    report = examine(
        [arguments.suite] if arguments.suite else SUITES,
        [part for part in ("verify", "bench") if arguments.only in (None, part)],
        arguments.size,
        lambda step: print(f"{step}...", file=sys.stderr),
    )
    if arguments.json:
        print_json(report)
        return not report["ok"]
    if not report["devices"]:
        print(*(f"fatsimd: {reason}" for reason in report["missing"].values()), sep="\n", file=sys.stderr)
        return 1
    for device in report["devices"]:
        _show_device(device)
    for api, reason in report["missing"].items():
        print(f"{api:<10}{reason}")
    for check in report["checks"]:
        verdict = f"FAILED: {check['fault']}" if check["fault"] else "the CPU's bits"
        print(f"{check['name']:<40}{check['devices']:<20}{verdict}")
    for figure in report["figures"]:
        _show_figure(figure)
    return not report["ok"]
