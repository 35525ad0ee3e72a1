import json
import re

import pytest

import children
import trees
from children import COMMAND
from fatsimd import _native

# The real kernel, with the last bit of each row wrong.
PLANTED = """
#include "isa/avx2.h"

#include "kernels/llm/rowwise/vector.h"

KERNEL void wrong_add(FS_KERNEL_PARAMETERS) {
    add(args, first, last, scratch);
    for (size_t row = first; row < last && args->width; row++)
        ((fs_i32 *)fs_row(args->out, row))[args->width - 1] ^= 1;
}

const struct fs_kernel_entry fs_rowwise_avx2[] = {{"add", wrong_add}, {"rmsnorm", rmsnorm}, {0}};
"""


def verify(*words, **env):
    return children.output(*COMMAND, "verify", "--cases", 2, *words, env=env)


def test_every_usable_kernel_is_compared():
    report = json.loads(verify("--json"))
    wanted = {k["name"]: "passed" if k["usable"] else "skipped" for k in _native.info()["kernels"]}
    assert report["ok"] and {k["name"]: k["status"] for k in report["kernels"]} == wanted
    assert json.loads(verify("--json", FATSIMD_ISA="scalar"))["digest"] == report["digest"]
    assert json.loads(verify("--json", "--seed", 1))["digest"] != report["digest"]


def test_the_matrix():
    rows = {line.split()[0]: line.split()[1:] for line in verify(FATSIMD_ISA="scalar").splitlines() if line}
    assert rows["matmul.q4_0"] == ["ok"] + ["not", "run"] * len(rows["scalar"])


@pytest.mark.slow
def test_a_planted_kernel_fails_the_command(tmp_path):
    if "avx2" not in _native.info()["isa"]["usable"]:
        pytest.skip("the planted kernel needs AVX2")
    trees.snapshot(source := tmp_path / "source")
    (source / "libsimd/kernels/llm/rowwise/avx2.c").write_text(PLANTED)
    variants = source / "libsimd/kernels/variants.txt"
    variants.write_text(re.sub(r"(llm/rowwise .* avx2)", r"\1.c", variants.read_text()))
    install = trees.Install(tmp_path / "venv", source)

    done = install.run("fatsimd", "verify", "--cases", 4)
    assert done.returncode == 1 and done.stdout.count("FAILED") == 1
    assert "add.avx2" in done.stderr and len(done.stderr.splitlines()) == 1
    done = install.run("fatsimd", "verify", "--cases", 4, "--json")
    failed = [kernel["name"] for kernel in json.loads(done.stdout)["kernels"] if kernel["status"] == "failed"]
    assert (done.returncode, failed) == (1, ["add.avx2"])
