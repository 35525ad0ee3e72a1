"""The section serve, against a fake llama-server whose answers depend on its cache."""

import json
import os
import sys

import pytest

import needs
from fatsimd import cli

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the fake peer is a script with a #! line")

FAKE = """
import http.server, json, sys
if "--fail" in sys.argv:
    sys.exit("no such flag")
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.do_GET()
        text = str(body["cache_prompt"] and body["prompt"][0] in "BSG")
        usage = {"prompt_tokens": 5, "completion_tokens": body["max_tokens"]}
        self.wfile.write(f"data: {json.dumps({'choices': [{'text': text}], 'usage': usage})}\\n\\n".encode())
http.server.ThreadingHTTPServer.request_queue_size = 16
http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


def test_streams_are_timed_and_changed_answers_counted(tiny_gguf, tmp_path, capsys):
    needs.module("uvicorn")
    peer = tmp_path / "llama-server"
    peer.write_text(f"#!{sys.executable} -S{FAKE}")
    peer.chmod(0o755)
    words = ["bench", "--only", "serve", "-m", str(tiny_gguf), "--threads", "1", "--generate", "3", "-r", "1"]
    assert cli.main([*words, "--peer-server", f"{peer} -fa on", "--out", str(tmp_path)]) == 0
    assert "llama-server -fa on" in capsys.readouterr().out
    report = json.loads((tmp_path / "bench.json").read_text())
    ours, theirs = report["serving"][0]["sides"].values()
    assert [(side["changed_together"], side["changed_cached"]) for side in (ours, theirs)] == [(0, 0), (0, 3)]
    assert min(ours["prompt_tokens"]) > 100 and (ours["8"]["uncached"], theirs["8"]["uncached"]) == ([1], [5])
    ratio = report["summary"]["serving"][0]["llama-server"]["generation"]["8"]["ratio"]
    assert ratio == pytest.approx(ours["8"]["generation"][0] / theirs["8"]["generation"][0])

    assert cli.main([*words, "--peer-server", f"{peer} --fail"]) == 1
    assert "the server of llama-server did not start: no such flag" in capsys.readouterr().err
