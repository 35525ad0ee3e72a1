"""Dependencies point one way, and the two sides of the C boundary agree."""

import ast
import ctypes
import re

import pytest

import children
import needs
from fatsimd._native import library
from fatsimd.llm.generate import sampler

PACKAGE, LIBRARY = needs.ROOT / "python/fatsimd", needs.ROOT / "libsimd"
FRONT_ENDS = ["llm", "exact", "dsp"]  # none imports another
PYTHON_LAYERS = [
    "_errors",
    "_native",
    "core",
    "tuning",
    "gpu",
    "arrays",
    *FRONT_ENDS,
    "server",
    "devtools",
    "cli",
]
C_LAYERS = ["include", "base", "cpu", "isa", "kernels", "runtime", "state", "cases", "ops", "exact", "audio", "verify"]


def imported(source):
    """Also within functions, and for type checking."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names)


def python_breaches(layer, source):
    allowed = ["__version__", *PYTHON_LAYERS[: PYTHON_LAYERS.index(layer) + 1]]
    if layer in FRONT_ENDS:
        allowed = [name for name in allowed if name == layer or name not in FRONT_ENDS]
    for name in imported(source):
        top, inner, *_ = [*name.split("."), None]
        if not top or (top == "fatsimd" and inner not in allowed) or (top == "ctypes" and layer != "_native"):
            yield name


def c_breaches(layer, source):
    allowed = C_LAYERS[: C_LAYERS.index(layer) + 1]
    return [name for name in re.findall(r'#\s*include "([^"/]+)/', source) if name not in allowed]


def test_python_imports_point_down():
    files = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE or path.stem[:2] != "__"]
    layers = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in files}
    assert set(layers.values()) | set(FRONT_ENDS) == set(PYTHON_LAYERS)
    assert not [(path, name) for path in files for name in python_breaches(layers[path], path.read_bytes())]


def test_c_includes_point_down():
    layers = {path: path.relative_to(LIBRARY).parts[0] for path in LIBRARY.rglob("*.[ch]")}
    assert set(layers.values()) == set(C_LAYERS)
    assert not [path for path, layer in layers.items() if c_breaches(layer, path.read_text("utf-8"))]


def test_a_breach_is_seen():
    for source in ("import ctypes", "from fatsimd import load", "from .. import cli", "import fatsimd.llm.x"):
        assert list(python_breaches("core", f"def later(): {source}"))
    assert list(python_breaches("exact", "from fatsimd.llm import model"))
    assert c_breaches("kernels", '#include "runtime/pool.h"') and c_breaches("cpu", '#include "../isa/x.h"')


def header():
    names = "include/fatsimd.h", "ops/constants.h", "audio/stream.h"
    text = "".join((LIBRARY / name).read_text() for name in names)
    return re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)


def compiled_layout(struct, folder):
    """The struct's size, and the offset and size of each field by name, as the C compiler has them."""
    body = re.search(rf"struct {struct} {{(.*?)}}", header(), re.DOTALL)[1]
    names = re.findall(r"(\w+)(?:\[\d+\])?[,;]", body)
    lines = [f'printf(" %zu %zu", offsetof({struct}, {name}), sizeof s.{name});' for name in names]
    (folder / "layout.c").write_text(
        f'#include "fatsimd.h"\n#include <stdio.h>\n{struct} s;\n'
        f'int main(void) {{ printf("%zu", sizeof s); {" ".join(lines)} }}\n'
    )
    children.output(needs.program("cc"), "-I", LIBRARY / "include", "layout.c", "-o", "layout", cwd=folder)
    size, *numbers = map(int, children.output(folder / "layout").split())
    return size, dict(zip(names, zip(numbers[::2], numbers[1::2], strict=True), strict=True))


@pytest.mark.parametrize(
    ("struct", "mirror"),
    [
        ("fatsimd_operand", library.OperandStruct),
        ("fatsimd_op", library.OpStruct),
        ("fatsimd_factor", library.FactorStruct),
        ("fatsimd_product_spec", library.ProductSpecStruct),
        ("fatsimd_timing", library.TimingStruct),
        ("fatsimd_cache_shape", library.CacheShapeStruct),
    ],
)
def test_ctypes_structs_have_the_headers_layout(struct, mirror, tmp_path):
    fields = {"in" if name == "inputs" else name: getattr(mirror, name) for name, _ in mirror._fields_}
    layout = {name: (field.offset, field.size) for name, field in fields.items()}
    assert compiled_layout(struct, tmp_path) == (ctypes.sizeof(mirror), layout)


def test_sampling_settings_have_the_headers_layout(tmp_path):
    size, layout = compiled_layout("fatsimd_sampling", tmp_path)
    assert list(layout) == ["seed", "choice", "position", "top_k", "top_p", "min_p", "reserved"]
    assert size == sampler._SETTINGS.size == sum(nbytes for _, nbytes in layout.values())


def test_prototypes_have_the_headers_arguments():
    declared = dict(re.findall(r"FATSIMD_API [^(;#]*\bfatsimd_(\w+)\(([^)]*)\)", header()))
    scalars = {"int": "c_int", "double": "c_double", "size_t": "c_size_t", "uint64_t": "c_uint64"}
    scalars["fatsimd_buffer"] = "c_uint32"
    assert declared.keys() >= library._PROTOTYPES.keys()
    for name, (_, *types) in library._PROTOTYPES.items():
        parameters = [] if declared[name] == "void" else declared[name].split(",")
        for parameter, type in zip(parameters, types, strict=True):
            if "*" in parameter:
                assert issubclass(type, ctypes._Pointer | ctypes.c_void_p | ctypes.c_char_p), name
            else:
                assert type is getattr(ctypes, scalars[parameter.split()[0]]), name
