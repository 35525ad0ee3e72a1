"""A program as one C file and its header: the library's own kernels and executor, the fused loops, and the
image. The kernels and loops are there once for each instruction set."""

import re
import string
from collections.abc import Iterable
from importlib import resources

import numpy as np

from fatsimd._errors import ArgumentError
from fatsimd.dsp.backends import c_source
from fatsimd.dsp.backends.c_source import AVX2, AVX512, BASELINE, Target, library_file
from fatsimd.dsp.backends.image import Image
from fatsimd.dsp.ir import Graph
from fatsimd.dsp.passes.loops import Schedule

_CALL = "    const struct fs_dsp_call *call = args->more;"
_BODIES = "maps_vector.h", "recurrences_vector.h", "moves_vector.h", "convolve_vector.h"


def _version(schedule: Schedule, image: Image, target: Target) -> str:
    """One instruction set's code, ending in a table with each step's function."""
    steps = [step for task in image.steps for step in task]
    loops = {step: c_source.loop_body(schedule, step, target) for step in steps if step.kernel == "compiled"}
    names = {body: f"loop{number}_{target.name}" for number, body in enumerate(dict.fromkeys(loops.values()))}
    kernels = "\n".join(map(library_file, _BODIES))
    parts = []
    for own in dict.fromkeys([target, target.narrow]):
        functions = [
            f"KERNEL void {name}(FS_KERNEL_PARAMETERS) {{\n{_CALL}\n{body}\n}}\n"
            for (used, body), name in names.items()
            if used == own
        ]
        parts.append(c_source.section(own, "\n".join([kernels if own == target else "", *functions])))
    table = _rows(
        names[loops[step]] if step in loops else f"dsp_{step.kernel}_{target.name}" for step in steps
    )
    return "\n".join([*parts, f"static fs_kernel *const kernels_{target.name}[] = {{\n{table}}};"])


def _rows(items: Iterable[object]) -> str:
    words = [f"{item}," for item in items]
    step = max(1, 106 // (max(map(len, words)) + 1))
    return "".join(f"    {' '.join(words[start : start + step])}\n" for start in range(0, len(words), step))


def _literal(value: float) -> str:
    if np.isfinite(value):
        return re.sub(r"\.?0*p", "p", value.hex()) + "f"
    return '__builtin_nanf("")' if np.isnan(value) else f"{'-' * (value < 0)}__builtin_inff()"


def export(graph: Graph, schedule: Schedule, image: Image, name: str) -> tuple[str, str]:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise ArgumentError(f"the name {name!r:.60} cannot start C names; use letters, digits and _")
    lanes = [(each, lane) for each in graph.parameters.values() for lane in range(len(each.default))]
    enumerators, listing = [], []
    for key, each in graph.parameters.items():
        if not key.isascii():
            raise ArgumentError(f"the parameter {key} cannot be named in C; give it an ASCII name")
        enumerators.append(f"    {name.upper()}_PARAM_{key} = {image.first_lanes[key]},")
        listing.append(f" /* {len(each.default)} lane(s), from {each.low:g} to {each.high:g} */\n")
    memory, places, steps = image.header.memory, image.header.places, image.header.steps
    baseline, avx2, avx512 = (_version(schedule, image, target) for target in (BASELINE, AVX2, AVX512))
    fields = {
        "name": name,
        "NAME": name.upper(),
        "rate": repr(float(graph.sample_rate)),
        "inputs": graph.channels,
        "outputs": graph.output_channels,
        "latency": graph.latency,
        "parameters": "".join(a + b for a, b in zip(enumerators, listing, strict=True)),
        "lanes": len(lanes),
        "bytes": 4 * memory + 16 * places + 64 * steps + 12 * len(lanes) + 512,
        "memory": memory,
        "places": places,
        "steps": steps,
        "common": c_source.PREAMBLE + library_file("dsp.h") + library_file("executor.h"),
        "intrinsics": c_source.INTRINSICS,
        "versions": c_source.with_suffixes(f"{baseline}\n\n#ifdef FS_VERSIONS\n{avx2}\n{avx512}\n#endif"),
        "image": _rows(image.words.tolist()),
        "constants": _rows(map(_literal, image.constants.tolist())),
        "bounds": _rows(
            ["{0, 0}", *(f"{{{_literal(each.low)}, {_literal(each.high)}}}" for each, _ in lanes)]
        ),
    }
    folder = resources.files("fatsimd.dsp.backends")
    source, interface = (string.Template((folder / f"export.{end}.in").read_text("utf-8")) for end in "ch")
    return source.substitute(fields), interface.substitute(fields)
