"""Writes a schedule's fused loops as C functions, which take what the library's kernels take."""

import functools
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from fatsimd.dsp import ir
from fatsimd.dsp.backends.steps import KERNELS, Step
from fatsimd.dsp.ir import GROUP
from fatsimd.dsp.passes import templates
from fatsimd.dsp.passes.branches import exclusive_cone
from fatsimd.dsp.passes.loops import Schedule


class Target(NamedTuple):
    name: str
    lanes: int
    features: str = ""  # for the target attribute, on x86

    @property
    def narrow(self) -> "Target":
        """For signals of up to four lanes."""
        return self._replace(name=f"{self.name}_4", lanes=4) if self.lanes > 4 else self


SCALAR, BASELINE = Target("scalar", 1), Target("baseline", 4)
SSE41, AVX2 = Target("sse41", 4, "sse4.1"), Target("avx2", 8, "avx2")
AVX512 = Target("avx512", 16, "avx2,avx512f,avx512bw,avx512dq,avx512vl")

PREAMBLE = """\
#if defined(__FAST_MATH__)
#error "-ffast-math would change the results"
#elif defined(__clang__)
#pragma STDC FP_CONTRACT OFF
#define UNROLLED(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (int)(count); i++)
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#pragma GCC optimize("fp-contract=off", "no-strict-aliasing", "no-tree-ter")
#define UNROLLED(i, count) _Pragma("GCC unroll 64") for (int i = 0, i##_end = (int)(count); i < i##_end; i++)
#if defined(__x86_64__) && (defined(_WIN64) || defined(__CYGWIN__))
/* Here gcc spills AVX vectors with aligned moves to a stack that it aligns only to 16 bytes (GCC bug 54412).
 * These assembler macros replace each such move with its unaligned twin. */
#define FS_RENAME(from, to) ".macro " #from " operands:vararg\\n" #to " \\\\operands\\n.endm\\n"
__asm__(".ifndef .Lfs_unaligned\\n.set .Lfs_unaligned, 1\\n"
        FS_RENAME(vmovaps, vmovups) FS_RENAME(vmovapd, vmovupd) FS_RENAME(vmovdqa, vmovdqu)
        FS_RENAME(vmovdqa32, vmovdqu32) FS_RENAME(vmovdqa64, vmovdqu64) ".endif");
#endif
#endif
#define INLINE static inline __attribute__((always_inline, unused)) TARGET
#define KERNEL static __attribute__((noinline, unused)) TARGET
"""

INTRINSICS = """\
#include <immintrin.h>
#if defined(__clang__) && defined(_MSC_VER) /* its immintrin.h may leave out sets that no flag asks for */
#include <smmintrin.h>
#include <avxintrin.h>
#include <avx2intrin.h>
#include <avx512fintrin.h>
#endif"""

_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}
_EXPRESSIONS = {
    "copy": "{0}",
    "lanes": "{0}",
    "neg": "-{0}",
    "abs": "vf_abs({0})",
    "sqrt": "vf_sqrt({0})",
    "floor": "vf_floor({0})",
    "clean": "(vf)((vi){0} & (vf_abs({0}) < __builtin_inff()) & (vf_abs({0}) >= FS_DSP_TINY))",
    "pow2": "(vf)((vu)({0} + (0x1.8p23f + 127)) << 23)",
    "exponent": "vf_from_int((vi)((vu){0} >> 23 & 0xff) - 127)",
    "mantissa": "(vf)(((vi){0} & 0x7fffff) | 0x3f800000)",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "min": "vf_min({0}, {1})",
    "max": "vf_max({0}, {1})",
    "select": "vf_select({0} == 0, {2}, {1})",
    **{f"select{op}": f"vf_select({{0}} {sign} {{1}}, {{2}}, {{3}})" for op, sign in _COMPARISONS.items()},
    **{op: f"(vf)(({{0}} {sign} {{1}}) & 0x3f800000)" for op, sign in _COMPARISONS.items()},
}


@functools.cache
def library_file(name: str) -> str:
    """A file of libsimd/kernels/audio. A wheel has them beside vocabulary.h."""
    path = resources.files("fatsimd.dsp.backends") / name
    if not path.is_file():
        path = Path(__file__).resolve().parents[4] / "libsimd/kernels/audio" / name
    return path.read_text("utf-8")


def with_suffixes(sections: str) -> str:
    """Lets sections define the same names: within each, a macro adds the target's name to them."""
    lines = (line for line in library_file("names.txt").splitlines() if not line.startswith("#"))
    names = [*" ".join(lines).split(), *(f"dsp_{kernel}" for kernel in KERNELS)]
    defines = "".join(f"#define {name} FOR_TARGET({name})\n" for name in names)
    return defines + sections + "".join(f"\n#undef {name}" for name in names)


def section(target: Target, body: str) -> str:
    """The vocabulary for a target, and then `body`, in which the target's macros hold."""
    macros = {
        "FOR_TARGET(name)": f"name##_{target.name}",
        "LANES": target.lanes,
        "TARGET": f'__attribute__((target("{target.features}")))' if target.features else "",
        "NATIVE": int(bool(target.features)),
        "MM(name)": f"_mm{32 * target.lanes if target.lanes > 4 else ''}_##name",
    }
    lines = [f"#define {name} {value}" for name, value in macros.items()]
    lines += [library_file("vocabulary.h"), body]
    return "\n".join([*lines, *(f"#undef {name.partition('(')[0]}" for name in macros), ""])


def _flattened(schedule: Schedule, step: Step) -> tuple[list[ir.Node], list[int]]:
    """The step's own nodes, after one for each input and with the fused recurrences written out, and
    those of them that are its outputs."""
    nodes, builder = schedule.graph.nodes, ir.Builder()
    new = {
        port: builder.add("input", lanes=nodes[port].lanes, attr=port)
        for port in step.ins
        if isinstance(port, int)
    }
    members = step.loop.nodes if step.loop else ()
    new |= {index: builder.add("wire", lanes=step.width) for index in members}
    seconds = {}
    for index in members:
        op, args = nodes[index].op, [new[arg] for arg in nodes[index].args]
        if op in ir.RECURRENCES:
            made, *seconds[index] = templates.inline(builder, op, args)
        else:
            made = (
                seconds[nodes[index].args[0]][0]
                if op == "second"
                else builder.add(op, *args, lanes=step.width, attr=nodes[index].attr)
            )
        builder.connect(new[index], made)
    graph = builder.finish(schedule.graph, [new[port] for port in step.outs if isinstance(port, int)])

    def masked(builder: ir.Builder, node: ir.Node, _: int) -> int | None:
        """A select takes a comparison's mask as it is."""
        if node.op == "select" and (condition := builder.nodes[node.args[0]]).op in _COMPARISONS:
            return builder.add(f"select{condition.op}", *condition.args, *node.args[1:])
        return builder.add("copy", node.args[0]) if node.op == "when" else None

    graph = ir.prune(ir.rewrite(graph, masked)[0])
    return list(graph.nodes), list(graph.outputs)


def _assignment(nodes: list[ir.Node], index: int) -> str:
    expression = _EXPRESSIONS[nodes[index].op].format(*(f"n{arg}_{{v}}" for arg in nodes[index].args))
    return f"const vf n{index}_{{v}} = {expression};"


def _rare_sides(nodes: list[ir.Node], outputs: list[int]) -> dict[int, list[int]]:
    """For each "rarely", the nodes that only it needs."""
    roots = [index for index, node in enumerate(nodes) if node.op == "rarely"]
    uses = ir.users(ir.Graph(tuple(nodes), tuple(outputs), 0, 1, {})) if roots else []
    return {root: exclusive_cone(nodes, uses, root, ()) for root in roots}


def _branch(nodes: list[ir.Node], index: int, side: list[int], lanes: int) -> str:
    """Computes the side only if some lane takes it."""
    value, condition = (f"n{arg}_{{v}}" for arg in nodes[index].args)
    taken = " | ".join(f"({condition}[{n}] {'!=' if nodes[index].attr else '=='} 0)" for n in range(lanes))
    body = " ".join([*(_assignment(nodes, each) for each in side), f"n{index}_{{v}} = {value};"])
    return f"vf n{index}_{{v}} = vf_splat(0); if (__builtin_expect({taken}, 0)) {{{{ {body} }}}}"


def loop_body(schedule: Schedule, step: Step, target: Target) -> tuple[Target, str]:
    """The statements of a fs_dsp_loop, and the target whose vocabulary they use. No constant's value is in
    the text, so programs of one shape share their machine code."""
    nodes, outputs = _flattened(schedule, step)
    width, framed = step.width, step.loop is not None and step.loop.kind == "framed"
    target = target.narrow if framed and width <= 4 else target
    lanes = target.lanes
    across = max(width, lanes) if framed else GROUP  # the floats from one turn of the time loop to the next
    vectors = range(min(step.loop.vectors if step.loop else 1, across // lanes))
    stride = width if framed else GROUP
    before, inside, updates, after = list[str](), list[str](), list[str](), list[str]()
    in_control = step.loop is not None and step.loop.nodes[0] in schedule.control

    def each(lines: list[str], line: str) -> None:
        lines += [line.format(v=v, at=v * lanes) for v in vectors]

    def load(address: str) -> str:
        return f"vf_splat(*({address}))" if framed and width == 1 else f"vf_load({address})"

    loads: dict[int, str] = {}  # each is made just before its first use
    states = 0
    for index, node in enumerate(nodes):
        name = f"n{index}_{{v}}"
        if node.op == "input":
            port, source = len(outputs) + step.ins.index(node.attr), schedule.graph.nodes[node.attr]
            before.append(
                f"const float *p{port} = call->ports[{port}].data{' + lane' * (node.lanes == width)};"
            )
            control = not in_control and (source.op == "param" or node.attr in schedule.control)
            if control and not any("mask" in line for line in before):
                before.append(f"const size_t mask = call->ports[{port}].mask;")
            i = "0" if source.op == "const" else "(i & mask)" if control else "i"
            value = (
                load(f"p{port} + {i} + {{at}}")
                if node.lanes == width
                else f"vf_splat(p{port}[{i} / {width}])"
            )
            if source.op == "const":
                same = source.attr.tobytes() == source.attr[:1].tobytes() * source.lanes or (
                    not framed and width <= lanes
                )
                each(before, f"const vf {name} = {value.replace('{at}', '0') if same else value};")
            else:
                loads[index] = f"const vf {name} = {value};"
        elif node.op == "const":
            each(before, f"const vf {name} = vf_splat({float(node.attr[0]).hex()}f);")
        elif node.op == "state":
            address = f"call->state + {GROUP * states} + lane + {{at}}"
            states += 1
            each(before, f"vf s{index}_{{v}} = {load(address)};")
            loads[index] = f"const vf {name} = s{index}_{{v}};"
            each(updates, f"s{index}_{{v}} = n{node.args[0]}_{{v}};")
            each(after, f"vf_store({address}, s{index}_{{v}});")

    def need(index: int) -> None:
        if index in loads:
            each(inside, loads.pop(index))

    sides = _rare_sides(nodes, outputs)
    for index, node in enumerate(nodes):
        if node.op not in ("input", "const", "state"):
            for arg in node.args:
                need(arg)
            if index in sides:
                each(inside, _branch(nodes, index, sides[index], min(width, lanes)))
            elif not any(index in side for side in sides.values()):
                each(inside, _assignment(nodes, index))
    for index in list(loads):
        need(index)
    for port, index in enumerate(outputs):
        before.append(f"float *p{port} = call->ports[{port}].data + lane;")
        value, to = f"n{index}_{{v}}", f"p{port} + i + {{at}}"
        each(
            inside,
            f"vf_store({to}, {value});" if stride >= lanes else f"memcpy({to}, &{value}, {4 * stride});",
        )

    inside += updates
    if step.loop and not step.loop.interleaved:
        inside = [line for v in vectors for line in inside[v :: len(vectors)]]
    lines = [
        f"    for (size_t lane = 0; lane < {across}; lane += {len(vectors) * lanes}) {{",
        *(" " * 8 + line for line in before),
        f"        for (size_t i = 0, count = (last - first) * {width}; i < count; i += {stride}) {{",
        *(" " * 12 + line for line in inside),
        "        }",
        *(" " * 8 + line for line in after),
        "    }",
    ]
    return target, "\n".join(lines)
