"""The routes that show a process and switch its kernels."""

import json
import signal

import pytest

import children
import needs
import servers
from fatsimd import _native
from fatsimd.tuning.profiles.profile import Profile, stored_profile

pytestmark = servers.LEGACY_API


def get(server, path, **options):
    response = server.ask(path, **options)
    assert response.status == 200, response.text
    return json.loads(response.text)


@pytest.mark.skipif(_native.isa() == "scalar", reason="there are only scalar kernels")
def test_a_holder_of_the_key_watches_and_switches(tiny_gguf, tmp_path, monkeypatch):
    def answer():
        body = {"prompt": list(range(50)), "seed": 1, "logprobs": 1, "ignore_eos": True, "receipt": True}
        return get(server, "/v1/completions", body=body)["receipt"]

    def planned():
        (site,) = (row for row in get(server, "/v1/plan")["operations"] if row["site"] == "matmul.f16 64x128")
        return site["kernels"]["vector"]

    def ran(receipt):
        products = (k for k in receipt["kernels"] if (k["op"], k["format"]) == ("matmul", "f16"))
        return next((k["effective"], k["reason"]) for k in products if k["shape"] == "vector")

    monkeypatch.setenv("FATSIMD_CACHE", str(tmp_path))
    with servers.serving(tiny_gguf, "--replan", "--store-profile", key="secret") as server:
        before, kernel = answer(), planned()
        assert ran(before)[0] == kernel and before["replanning"]["swaps"] == 0
        assert answer()["prompt"]["cached_tokens"] == 49
        stranger = {"headers": {"Authorization": "Bearer guess"}}
        server.refusal(401, "/v1/profile", **stranger)
        server.refusal(401, f"/v1/kernels/{kernel}/off", method="POST", **stranger)
        server.refusal(405, f"/v1/kernels/{kernel}/off")
        server.refusal(404, "/v1/kernels/avx3/off", method="POST")
        assert "last resort" in server.refusal(400, "/v1/kernels/scalar/off", method="POST")["message"]
        assert planned() == kernel

        for name in kernel, kernel.rpartition(".")[2]:
            assert get(server, f"/v1/kernels/{name}/off", method="POST")["reason"] == "switched_off"
            after = answer()
            assert (after["output"], after["prompt"]["cached_tokens"]) == (before["output"], 0)
            assert ran(after)[0] == planned() != kernel
            assert not next(k for k in get(server, "/v1/kernels")["kernels"] if k["name"] == kernel)["usable"]
            assert get(server, f"/v1/kernels/{name}/on", method="POST")["usable"]
            assert ran(answer()) == ran(before)
        switches = [
            e["details"] for e in get(server, "/v1/events")["events"] if e["kind"] == "kernel_switched"
        ]
        assert switches[:2] == [{"name": kernel, "on": False}, {"name": kernel, "on": True}]

        (tmp_path / "served.json").write_text(server.ask("/v1/profile").text)
        profile = Profile.read(tmp_path / "served.json")
        assert profile.conditions["an answer finds a cached prefix"] == (3, 6) and stored_profile() is None
        if hasattr(signal, "SIGKILL"):  # Windows cannot ask a process to end
            server.process.terminate()
            assert server.process.wait(60) == 0 and stored_profile().shapes == profile.shapes


def test_another_process_serves_them_without_the_models():
    for name in ("starlette", "uvicorn"):
        needs.module(name)
    found = children.python("""
        import http.client, json, sys
        from fatsimd import _native
        from fatsimd.server.monitoring import MonitorHooks, serve_monitoring
        from fatsimd.server.http.config import ServerConfig

        def ask(url, method, path, key=""):
            connection = http.client.HTTPConnection(url.split("/")[2], timeout=60)
            connection.request(method, path, headers={"Authorization": f"Bearer {key}"})
            document = json.load(connection.getresponse())
            return document["error"]["code"] if "error" in document else document

        monitored, wrong = MonitorHooks(lambda: {"loops": 3}), _native.info()["isa"]["sets"][1]["name"]
        with serve_monitoring(monitored, ServerConfig(port=0)) as url:
            found = [ask(url, "GET", "/v1/plan"), ask(url, "GET", "/v1/profile")]
            found.append(ask(url, "POST", f"/v1/kernels/{wrong}/off"))
        _native.switch(wrong, False)
        with serve_monitoring(monitored, ServerConfig(port=0, api_key="k")) as url:
            found.append(ask(url, "POST", f"/v1/kernels/{wrong}/on", "k"))
        print(json.dumps([*found, "fatsimd.llm" in sys.modules]))
    """)
    assert found == [{"schema": 1, "loops": 3}, "not_profiling", "api_key_required", "kernel_wrong", False]
