"""The examples in the README and the manual run, page by page, and the links lead somewhere.

A page's blocks run in order, in a folder that has the files which they name. Placeholders become a tiny
model, and the default model the smaller one that the other tests use.
"""

import contextlib
import os
import re
import shlex
import sys
import wave

import pytest

import children
import ggufs
import needs
import servers
from fatsimd import cli

REPORTS = needs.ROOT / "docs" / "results" / "bench"  # written by `fatsimd bench`
PAGES = [
    needs.ROOT / "README.md",
    *(page for page in sorted((needs.ROOT / "docs").rglob("*.md")) if REPORTS not in page.parents),
]


def path_of(page):
    return page.relative_to(needs.ROOT).as_posix()


each_page = pytest.mark.parametrize("page", PAGES, ids=path_of)

# Commands that are not run here, and what covers them. Those of fatsimd are still parsed.
ELSEWHERE = {
    r"pip |apt |dpkg |python -m pytest|pytest |FATSIMD_WHEELS=|\.ci/run|python tools/|meson ": ".ci/run",
    r"CC=clang meson|ninja |build/fuzz/": "fuzzing is done by hand",
    r"fatsimd (bench|tune|gate)|PEERS=|git |python examples/(?!dsp/demo)": "too slow; tests/devtools",
    r"dask |fatsimd batch .*--scheduler": "tests/llm/batch/test_cluster.py",
    r"fatsimd serve|lm_eval ": "tests/server; a page that uses a server is given one",
    r"tools/soak\.py": "tests/dsp/test_soak.py",
    r"fatsimd chat": "tests/cli/test_chat_command.py",
    r"fatsimd run .*ollama": "tests/llm/test_checkpoint.py",
}
PLACEHOLDERS = {
    r"\bMODEL\b(\.gguf)?": "model.gguf",
    r"\bIN\.jsonl": "in.jsonl",
    "SmolLM2-360M": "SmolLM2-135M",
    r"^(fatsimd run (?!.* -m ))": r"\1-m model.gguf ",
}


def blocks(text):
    return re.findall(r"^```(python|sh)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands(block):
    lines = (re.sub(r"\s+# .*", "", line) for line in block.replace("\\\n", " ").splitlines())
    return [part for line in lines if line for part in ([line] if "'" in line else line.split(" && "))]


def prepare(folder):
    ggufs.write_llama(folder / "model.gguf", formats="q4_0")
    (folder / "in.jsonl").write_text('{"prompt": "Once", "max_tokens": 5}\n')
    with wave.open(str(folder / "in.wav"), "wb") as file:
        file.setparams((2, 2, 48_000, 0, "NONE", ""))
        file.writeframes(bytes(range(16)) * 1200)
    for name in ("examples", "python"):
        (folder / name).symlink_to(needs.ROOT / name)


def run_page(text, folder, address=""):
    """Returns how many examples ran."""
    script, count = "", 0
    env = {"FATSIMD_API_KEY": "none"}
    if "opencl" not in "".join(code for _, code in blocks(text)):
        env["FATSIMD_GPU"] = "off"  # a driver on the CPU compiles for long

    def filled(code):
        for placeholder, value in PLACEHOLDERS.items():
            code = re.sub(placeholder, value, code)
        return re.sub(r"(localhost|127\.0\.0\.1):8000", address, code)

    for language, code in blocks(text):
        if language == "python":
            script, count = script + filled(code), count + 1
            if named := re.match(r"# (\w+\.py)\n", code):
                (folder / named[1]).write_text(code)
            continue
        for command in commands(code):
            if not any(re.match(pattern, command) for pattern in ELSEWHERE):
                curl = 'curl() { command curl --fail -H "Authorization: Bearer none" "$@"; }'
                fatsimd = f'fatsimd() {{ {shlex.join(children.COMMAND)} "$@"; }}'
                python = f'python() {{ {shlex.quote(sys.executable)} "$@"; }}'
                line = f"set -o pipefail; {curl}; {fatsimd}; {python}; {filled(command)}"
                children.output(needs.program("bash"), "-c", line, cwd=folder, env=env)
                count += 1
    if script:
        (folder / "page.py").write_text(script)
        children.output(sys.executable, "page.py", cwd=folder, env=env)
    return count


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="the commands are for a POSIX shell")
@each_page
def test_the_examples_run(page, tmp_path):
    text = page.read_text(encoding="utf-8")
    prepare(tmp_path)
    if "HuggingFaceTB" in text:
        needs.small_model()
    with contextlib.ExitStack() as stack:
        address = ""
        if any(":8000" in code for _, code in blocks(text)):
            server = stack.enter_context(servers.serving(tmp_path / "model.gguf", key="none"))
            address = f"127.0.0.1:{server.port}"
        assert run_page(text, tmp_path, address) >= text.count("```python")


@pytest.mark.parametrize("block", ["python\nimport fatsimd.absent\n", "sh\nfatsimd absent | cat\n"])
def test_a_broken_example_would_fail(tmp_path, block):
    with pytest.raises(AssertionError, match="absent"):
        run_page(f"```{block}```", tmp_path)


@each_page
def test_the_commands_have_such_options(page):
    for language, code in blocks(page.read_text(encoding="utf-8")):
        for command in commands(code) if language == "sh" else ():
            if command.startswith("fatsimd "):
                cli._parse([word for word in shlex.split(command)[1:] if not word.startswith("$")])


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists() and (not anchor or anchor in anchors(path)), target


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert not [path for path in map(path_of, PAGES[1:]) if f"({path}" not in readme]
