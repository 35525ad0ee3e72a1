"""The package in a process of its own: the library reads its environment only once."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap

COMMAND = (sys.executable, "-m", "fatsimd")


def heed_ctrl_c():
    """A `preexec_fn`: a job in a shell's background ignores SIGINT, and so would its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def run(*words, env=(), **options):
    environment = os.environ | {"PYTHONUTF8": "1"} | dict(env)
    words = [str(word) for word in words]
    return subprocess.run(
        words, env=environment, capture_output=True, encoding="utf-8", timeout=900, check=False, **options
    )


def output(*words, **options):
    done = run(*words, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def python(script, *arguments, under=(), **options):
    """The JSON that a script prints."""
    return json.loads(output(*under, sys.executable, "-c", textwrap.dedent(script), *arguments, **options))


def refusal(done):
    """The message of a command that failed as it should: one or two lines, and nothing on stdout."""
    assert done.returncode in (1, 2), done.stderr
    message = re.sub(
        r"note: \S+ is given more than once.*\n", "", done.stderr
    )  # tests override their defaults
    assert 1 <= len(message.splitlines()) <= 2, done.stderr
    assert message.startswith("fatsimd"), done.stderr
    assert not done.stdout
    return message
