import argparse
from collections.abc import Iterator
from pathlib import Path

from fatsimd.cli.common import print_json, write_file
from fatsimd.core.output_files import check_outputs
from fatsimd.devtools.bench.report import Record
from fatsimd.devtools.tme.plot import render_plot
from fatsimd.devtools.tme.report import NAMES, SIZES, make_report

_METHOD = """
Emulated time is max(alpha W / narrow, beta Q / bandwidth) + gamma R, for W float64 operations on Q bytes
that give R results. On this machine the first two add up. The GPUs' rows are projections from peak
figures; none was measured.
"""
_COLUMNS = "  {:<17}{:>10}{:>11} {:<9}{:>10} {:<11}{:>9}{:>11}"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _METHOD
    add = parser.add_argument
    summary = f"one of {', '.join(NAMES)}; may be repeated (default: all). local is this machine, measured"
    add("--device", metavar="NAME", action="append", default=[], help=summary)
    add("--json", action="store_true", help="print every figure, in place of the tables")
    add("--plot", metavar="SVG", type=Path, help="also write the rooflines there")
    add = parser.add_argument_group("this machine").add_argument
    summary = f"of the products to predict and then time (default: {' '.join(map(str, SIZES))})"
    add("--sizes", metavar="N", type=int, nargs="+", default=SIZES, help=summary)
    add("--threads", metavar="N", type=int, help="default: the physical performance cores")


def run(arguments: argparse.Namespace) -> None:
    check_outputs([arguments.plot])
    report = make_report(arguments.device, arguments.sizes, arguments.threads)
    if arguments.plot:
        write_file(arguments.plot, render_plot(report))
    if arguments.json:
        print_json(report)
        return
    blocks = ["\n".join(_lines(device)) for device in report["devices"]]
    if "local_reason" in report:
        blocks.append(f"Not measured: {report['local_reason']}.")
    print("\n\n".join(blocks))


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def _lines(device: Record) -> Iterator[str]:
    prefix, scale = ("G", 1e9) if device["kind"] == "measured" else ("T", 1e12)
    yield f"{device['name']}: {device['kind']}"
    for name, unit in (("float64", "FLOPS"), ("narrow", "OPS"), ("bandwidth", "B/s")):
        figure = device[name]
        yield f"  {name:<10}{_short(figure['value'] / scale):>6} {prefix + unit:<7} {figure['source']}"
    yield f"  ridge     {device['ridge']:>6.2f} FLOP per byte"
    if ratios := device.get("memory_bound_ratio"):
        yield "  Bound by memory: " + ", ".join(f"{ratio:.3g}x {name}" for name, ratio in ratios.items())
    yield ""
    yield _COLUMNS.format(
        f"In {prefix}FLOPS", "FLOP/byte", "Native", "", "Emulated", "", "Speedup", "Crossover"
    )
    for how in device["emulations"]:
        yield (
            f"  -- {how['name']}: alpha {how['alpha']:g}, beta {how['beta']:.3g}, "
            f"gamma {how['gamma'] * 1e9:.3g} ns; ceiling {_short(how['ceiling'] / scale)}"
        )
        for row in how["kernels"]:
            cells = [row["name"], _short(row["intensity"])]
            for speed in row["native"], row["emulated"]:
                cells += [_short(speed["per_second"] / scale), speed["bound"]]
            crossing = _short(row["crossover"]) if row["crossover"] else "never"
            yield _COLUMNS.format(*cells, f"{_short(row['speedup'])}x", crossing)
    if "checks" in device:
        yield "\n  exact.matmul, predicted from a product of {} x {} x {}:".format(*device["calibration"])
        for check in device["checks"]:
            yield (
                f"  n = {check['n']:<6}predicted {_short(1e3 * check['predicted_seconds']):>6} ms, "
                f"measured {_short(1e3 * check['measured_seconds']):>6} ms: {check['error']:+.0%}"
            )
