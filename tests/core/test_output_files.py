"""How any output is written: its mode, its links, and what other runs have left beside it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fatsimd._errors import FileError
from fatsimd.core.output_files import writing

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs modes, links and pipes as POSIX has them")

WRITER = """
import sys
from fatsimd.core.output_files import writing
with writing(sys.argv[1]) as file:
    print(flush=True)
    file.write(sys.stdin.buffer.read())
"""


def write(path, data=b"new"):
    with writing(path) as file:
        file.write(data)


def writer(path):
    """A process that is in the middle of writing."""
    child = subprocess.Popen(
        [sys.executable, "-c", WRITER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    child.stdout.readline()
    return child


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o775])
def test_the_mode_and_a_link_are_kept(tmp_path, mode):
    (path := tmp_path / "file").touch()
    path.chmod(mode)
    (link := tmp_path / "link").symlink_to(path)
    with writing(link) as file:
        assert not os.fstat(file.fileno()).st_mode & 0o077
        file.write(b"new")
    assert link.is_symlink() and (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", mode)


def test_a_new_file_follows_the_umask_and_may_have_the_longest_name(tmp_path):
    (tmp_path / "plain").touch()
    write(path := tmp_path / ("模" * 85))
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_killed_runs_file_is_removed_and_a_live_ones_is_not(tmp_path):
    with writer(path := tmp_path / "out") as live:
        with writer(path) as killed:
            killed.kill()
        assert len(list(tmp_path.iterdir())) == 2
        write(path)
        assert len(list(tmp_path.glob(".*"))) == 1
        live.communicate(b"live")
    assert (live.returncode, path.read_bytes(), list(tmp_path.iterdir())) == (0, b"live", [path])


def test_another_files_leftover_goes_once_it_is_old(tmp_path):
    young, old, foreign = (
        tmp_path / f".{name}.partial" for name in ("a." + "0" * 12, "b." + "0" * 12, "out.1")
    )
    for path in young, old, foreign:
        path.touch()
    for path in old, foreign:
        os.utime(path, (0, 0))
    write(tmp_path / "out")
    assert set(tmp_path.glob(".*")) == {young, foreign}


def test_a_pipe_and_a_descriptor_are_written_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(pipe)
        assert reader.read() == b"new"
    with pytest.raises(FileError, match="not a regular file"), writing(pipe, seekable=True):
        pass
    with (tmp_path / "log").open("ab", buffering=0) as log:
        log.write(b"old ")
        (link := tmp_path / "link").symlink_to(f"/dev/fd/{log.fileno()}")
        write(link)
    assert (tmp_path / "log").read_bytes() == b"old new"


def test_a_loop_of_links_is_an_error(tmp_path):
    (loop := Path(tmp_path, "loop")).symlink_to("loop")
    with pytest.raises(FileError, match="cannot be written"):
        write(loop)
