"""The parts of a Markdown report. Columns are aligned, so that it also reads in a terminal."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from fatsimd.core.statistics import percentile
from fatsimd.devtools.bench.report import Record


def table(title: str, text: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Yields the blocks of a table with its title and text, or nothing if there are no rows."""
    cells = [[str(cell).replace("|", "\\|") for cell in row] for row in (header, *rows)]
    if len(cells) > 1:
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        yield from filter(None, (f"## {title}", text))
        yield "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def missing_figures(pairs: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Yields a list that explains the gaps in a table. Each pair is what is missing, and why."""
    by_reason: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for what, reason in pairs:
        by_reason[reason][what] = None
    if by_reason:
        yield "\n".join(f"- No figure for {', '.join(what)}: {reason}." for reason, what in by_reason.items())


def number(value: float) -> str:
    """To about three digits."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"


def ratio_cell(found: Record | None) -> str:
    if not found:
        return "-"
    interval = " [{:.2f}, {:.2f}]".format(*found["interval"]) if found["interval"] else ""
    return f"{found['ratio']:.2f}{interval}"


def samples_cell(samples: Sequence[float] | None, unit: float = 1) -> str:
    """The median, followed by the range if there is more than one sample."""
    if not samples:
        return "-"
    median, least, most = (number(percentile(samples, percent) / unit) for percent in (50, 0, 100))
    return f"{median} ({least}-{most})" if len(samples) > 1 else median


def describe_machine(report: Record) -> str:
    return "{cpu}, {cpus} CPUs, {isa}, {system}".format(**report["machine"])


def describe_threads(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"
