import ctypes
import functools
import struct
import sys
from types import SimpleNamespace

import pytest

import children
import fatsimd
from fatsimd._native import system_memory
from fatsimd.core import machine

MB = 1_000_000
MEMINFO = {"proc/meminfo": "MemTotal: 9000000 kB\nMemAvailable: 1000000 kB\nSwapFree: 0 kB\n"}
V2 = MEMINFO | {"proc/self/cgroup": "0::/pod/job\n"}
SWAP = {"proc/meminfo": "MemAvailable: 1000 kB\nSwapFree: 1000 kB\n"}
linux = pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such files")


def fake_root(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        (MEMINFO, 1024 * MB),
        ({"proc/meminfo": "MemAvailable: 1000 kB\nSwapFree: 500 kB\n"}, 1500 * 1024),
        (V2 | {"sys/fs/cgroup/pod/job/memory.max": "max\n"}, 1024 * MB),
        (
            V2  # a parent's limit binds, and the page cache can be reclaimed
            | {
                "sys/fs/cgroup/pod/job/memory.max": f"{500 * MB}\n",
                "sys/fs/cgroup/pod/memory.max": f"{300 * MB}\n",
                "sys/fs/cgroup/pod/memory.stat": f"anon {100 * MB}\nfile {190 * MB}\n",
            },
            200 * MB,
        ),
        (V2 | {"sys/fs/cgroup/memory.max": "5\n", "sys/fs/cgroup/memory.stat": "anon 9\n"}, 0),
        (
            MEMINFO  # version 1, in a container that sees its own group as the root
            | {
                "proc/self/cgroup": "5:cpu,cpuacct:/x\n4:memory:/docker/a:b\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{64 * MB}\n",
                "sys/fs/cgroup/memory/memory.stat": f"total_rss {4 * MB}\n",
            },
            60 * MB,
        ),
        (
            V2  # the host's swap is only the group's as far as a limit allows, and tmpfs stays
            | SWAP
            | {
                "sys/fs/cgroup/pod/job/memory.max": "900\n",
                "sys/fs/cgroup/pod/job/memory.stat": "anon 100\nfile 300\nshmem 200\n",
                "sys/fs/cgroup/pod/memory.swap.max": "50\n",
                "sys/fs/cgroup/pod/memory.swap.current": "20\n",
            },
            630,
        ),
        (
            SWAP
            | {
                "proc/self/cgroup": "4:memory:/\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "900\n",
                "sys/fs/cgroup/memory/memory.memsw.limit_in_bytes": "1000\n",
                "sys/fs/cgroup/memory/memory.stat": "total_rss 100\ntotal_swap 30\n",
            },
            870,
        ),
    ],
)
@linux
def test_available_memory(tmp_path, files, expected):
    assert machine.available_memory(fake_root(tmp_path, files)) == expected


def test_available_memory_on_windows(monkeypatch):
    def status(pointer):
        assert bytes(pointer.contents)[:4] == struct.pack("<I", 64)
        ctypes.memmove(pointer, struct.pack("<II7Q", 64, 50, 16, 8, 24, 12, 1 << 47, 1 << 46, 0), 64)
        return 1

    monkeypatch.setattr(system_memory, "_library", lambda name: SimpleNamespace(GlobalMemoryStatusEx=status))
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="win32"))
    assert machine.available_memory() == 12
    assert machine.require_memory("weights that are committed already", 20) == 0


def test_available_memory_on_macos(monkeypatch):
    values = {b"hw.memsize": struct.pack("<Q", 16 << 30), b"kern.memorystatus_level": struct.pack("<i", 25)}

    def sysctl(name, value, *_):
        return -1 if name not in values else ctypes.memmove(value, values[name], len(values[name])) * 0

    monkeypatch.setattr(system_memory, "_library", lambda name: SimpleNamespace(sysctlbyname=sysctl))
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="darwin"))
    assert machine.available_memory() == 4 << 30
    assert machine.require_memory("a model that needs swap", 5 << 30) == 0
    values.popitem()
    assert machine.available_memory() is None


@linux
def test_a_model_too_large_for_the_cgroup_is_refused(tmp_path, tiny_gguf):
    root = fake_root(tmp_path, V2 | {"sys/fs/cgroup/pod/memory.max": "4096\n"})
    script = (
        "import pathlib, sys; from fatsimd import cli; from fatsimd.core import machine;"
        "machine.available_memory.__defaults__ = (pathlib.Path(sys.argv.pop()),); sys.exit(cli.main())"
    )
    done = children.run(children.COMMAND[0], "-c", script, "run", "Hi", "-m", tiny_gguf, root)
    assert "not enough memory" in children.refusal(done) and tiny_gguf.name in done.stderr


@linux
def test_too_many_logits_are_refused(tmp_path, tiny_gguf, monkeypatch):
    model = fatsimd.load(tiny_gguf)
    root = fake_root(tmp_path, {"proc/meminfo": "MemAvailable: 100 kB\n"})
    monkeypatch.setattr(machine, "available_memory", functools.partial(machine.available_memory, root))
    with pytest.raises(fatsimd.Error, match=r"not enough memory.*1000 by 272") as caught:
        model.logits([0] * 1000)
    assert isinstance(caught.value, MemoryError)
