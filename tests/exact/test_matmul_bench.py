"""The section `exact-matmul` of `fatsimd bench`."""

import json
import os
import re

from fatsimd.cli import main
from fatsimd.devtools.bench.sections.exact import matmul


def test_a_missing_peer_is_reported_and_a_strip_is_named(monkeypatch, tmp_path, capsys):
    (tmp_path / "xprec.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(matmul, "SIZE", 48)
    assert not main(["bench", "--only", "exact-matmul", "--threads", "1", "-r", "2", "--out", str(tmp_path)])
    printed = capsys.readouterr().out
    assert re.search("No figure for xprec.*: it is not installed", printed) and "from 16 rows" in printed

    report = json.loads((tmp_path / "bench.json").read_text())
    assert [row["details"]["out_type"] for row in report["exact_matmul"]] == [*["float64"] * 3, "int64"]
    assert set(report["summary"]["exact_matmul"][0]) == {"NumPy float64", "NumPy longdouble"}
    assert all(len(row["seconds"]) == 2 for row in report["exact_matmul"]) and not report["models"]
    assert not main(["bench", "--from", str(tmp_path / "bench.json")])
    assert capsys.readouterr().out == printed
