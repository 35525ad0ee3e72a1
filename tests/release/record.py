"""Records a release's fixtures in a folder that is named after its version.

Install the released commit with the test extra. Then, in `tests/`:

    python -m release.record PATH/bench.json

The argument is the benchmark report that the release's manual publishes. The tests find every such folder.
A release is recorded once: if a later build fails a test, mend the build, and leave the fixtures alone.

Each file is as the release wrote it, except that paths are made relative and JSON is made compact.
"""

import datetime
import json
import os
import pickle
import pickletools
import runpy
import shutil
import struct
import sys
import tempfile
from pathlib import Path

import fatsimd
import needs
import servers
from fatsimd import dsp
from fatsimd.server.audio import monitoring
from release import kept, models, surface

LONG = "".join(f"{number} is the number in line {number}. " for number in range(24))
HELLO = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello, café <|im_end|>"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 8}, "days": {"enum": [1, 2, 3]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Rain?", "parameters": SCHEMA}}]
SAMPLED = {"temperature": 0.9, "seed": 7, "top_k": 50, "top_p": 0.95, "min_p": 0.01}
PENALTIES = {"presence_penalty": 0.3, "frequency_penalty": 0.2, "repetition_penalty": 1.1}
RECIPES = "f32 f16 bf16 q8_0 q6_k q5_1 q5_k q5_0 q4_1 q4_k iq4_nl q4_0 iq4_xs mxfp4 q3_k q2_k q4_k_m q5_k_m"

EFFECT = """\
from fatsimd import dsp


def effect(x):
    echo = dsp.feedback(x.lanes)
    echo.define(x + dsp.param("decay", 0.5, 0, 0.99) * dsp.delay(echo, 20.5))
    chorus = dsp.delay(echo, 30 + 9 * dsp.sine(100), longest=40)
    y = dsp.select(dsp.param("chorus", 0, 0, 1) > 0, chorus, dsp.lowpass(echo, 3000))
    y = dsp.convolve(y, [0.5, 0.25, 0.125]) + 0.01 * dsp.noise(1)
    y += dsp.table([0, 0.1, 0.3], 4 * x, interpolate=True)
    return dsp.latency(dsp.select(abs(y) > 9, dsp.tanh(dsp.exp(y) * dsp.sin(y) - y * y + 1), y), 2)
"""


class Fixtures:
    """The new folder. The work is done in another, whose path is taken out of whatever is kept."""

    def __init__(self, folder):
        self.folder, self.prefix = folder, f"{Path.cwd()}{os.sep}"

    def bytes(self, name, data):
        assert self.prefix[:-1].encode() not in data and str(Path.home()).encode() not in data, name
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(data)

    def text(self, name, text):
        self.bytes(name, text.replace(self.prefix, "").encode())

    def copy(self, name):
        self.text(name, Path(name).read_text("utf-8"))

    def json(self, name, value):
        self.text(name, json.dumps(value, separators=(",", ":")) + "\n")

    def table(self, name, rows):
        """A JSON object with a line for each key."""
        lines = (f"{json.dumps(key)}: {json.dumps(row)}" for key, row in rows.items())
        self.text(name, "{\n" + ",\n".join(lines) + "\n}\n")

    def pickle(self, name, value):
        """Protocol 3 has no frames, so a string can be shortened in place."""
        data = pickle.dumps(value, 3)
        for _, text, _ in pickletools.genops(data):
            if isinstance(text, str) and self.prefix in text:
                old, new = text.encode(), text.replace(self.prefix, "").encode()
                data = data.replace(struct.pack("<I", len(old)) + old, struct.pack("<I", len(new)) + new)
        self.bytes(name, data)


def record_surface(out):
    out.table("python.json", surface.python_names("tiny.gguf"))
    out.table("commands.json", surface.commands())


def record_routes(out):
    """A new route or parameter needs a line here."""
    common = {"model": "m", "max_tokens": 6, "stop": ["zz"], "logit_bias": {"101": 2}, **SAMPLED, **PENALTIES}
    common |= {"ignore_eos": True, "speculate": False, "cache_prompt": False, "user": "u", "receipt": True}
    chat = {"messages": HELLO, "date": "2025-01-02", "chat_template_kwargs": {"unused": 1}, **common}
    forced = {"messages": HELLO, "date": "2025-01-02", "seed": 1, "cache_prompt": False}
    schema = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
    monitor = [("GET", f"/v1/{name}") for name in ("plan", "profile", "events", "kernels")]
    monitor += [("POST", f"/v1/kernels/{{isa}}/{state}") for state in ("off", "on")]
    requests = [
        ("POST", "/v1/completions", {"prompt": "Hello", "echo": True, "logprobs": 1, "n": 2, **common}),
        ("POST", "/v1/completions", {"prompt": [1, 2], "regex": "[a-c]{4}", "seed": 1, "speculate": False}),
        ("POST", "/v1/chat/completions", chat | {"logprobs": True, "top_logprobs": 1}),
        ("POST", "/v1/chat/completions", chat | {"stream": True, "stream_options": {"include_usage": True}}),
        ("POST", "/v1/chat/completions", forced | {"response_format": schema, "max_completion_tokens": 60}),
        ("POST", "/v1/chat/completions", forced | {"tools": TOOLS, "tool_choice": "required"}),
        *(
            ("GET", path)
            for path in ("/v1/models", "/v1/models/tiny", "/v1/receipts/{id}", "/health", "/metrics")
        ),
        *monitor,
    ]
    requests[3][2]["receipt"], requests[5][2]["parallel_tool_calls"] = False, False

    def exchanges(url, requests):
        rows = [{"request": request, "response": kept.exchange(url, *request)} for request in requests]
        for row in rows:
            assert row["response"]["status"] == 200, row
        return {f"{index} {row['request'][1]}": row for index, row in enumerate(rows)}

    with servers.serving("tiny.gguf", key=kept.API_KEY) as server:
        out.table("routes.json", exchanges(f"http://127.0.0.1:{server.port}", requests))
    stream = dsp.compile(lambda: dsp.saw(110)).stream(profile=True)
    stream.process(64)
    with monitoring(stream, port=0, api_key=kept.API_KEY) as url:
        out.table("audio-routes.json", exchanges(url.removesuffix("/v1"), monitor))


def record_receipts(out):
    """Most ask for log-probabilities, since their digest then holds the logits' very bits."""

    def keep(name, model, prompt, *, quant=None, kv_cache="f16", **options):
        loaded = fatsimd.load(model, quant, kv_cache=kv_cache)
        generate = loaded.generate if isinstance(prompt, str) or isinstance(prompt[0], int) else loaded.chat
        result = generate(prompt, **{"max_tokens": 24, "logprobs": 2, "record_prompt": True, **options})
        out.json(f"receipts/{name}.json", result.receipt)
        return result

    assert len(fatsimd.load_tokenizer(needs.SMALL_MODEL).tokenize(LONG)) > 2 * 128  # more in the tiny models
    keep("greedy-f16-long-prompt", "tiny.gguf", LONG, prompt_logprobs=1)
    long_answer = {"max_tokens": 300, "ignore_eos": True, **SAMPLED, **PENALTIES}
    keep("sampled-q4_0-kv-q8_0-long-answer", "tiny.gguf", HELLO, quant="q4_0", kv_cache="q8_0", **long_answer)
    keep("greedy-q4_k_m-kv-f32", "wide.gguf", LONG, quant="q4_k_m", kv_cache="f32")
    keep("sampled-iq4_xs-ids", "wide.gguf", [5, 6, 7, 8] * 70, quant="iq4_xs", choice=2, **SAMPLED)
    result = keep("schema", "tiny.gguf", HELLO, quant="q8_0", json_schema=SCHEMA, max_tokens=99, **SAMPLED)
    assert list(json.loads(result.text)) == SCHEMA["required"]
    keep("regex", "tiny.gguf", "Call ", quant="q5_1", regex=r"[0-9]{3}-(the|in)+ Hello", **SAMPLED)
    result = keep(
        "normal-end-token", "normal-end.gguf", HELLO, logit_bias={models.END: 3}, max_tokens=400, **SAMPLED
    )
    assert result.finish_reason == "stop" and result.tokens, result
    keep("real-greedy-q8_0", needs.SMALL_MODEL, [{"role": "user", "content": LONG}], quant="q8_0")

    flags = ("--temperature", 0.8, "-n", 24, "--record-prompt", "--receipt", "run.json")  # it draws a seed
    kept.fatsimd("run", "Hello", "-m", "tiny.gguf", *flags)
    out.json("receipts/run-command.json", kept.read(Path("run.json")))

    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}}
    turns = [*HELLO, {"role": "assistant", "tool_calls": [call]}]
    turns += [{"role": "tool", "tool_call_id": "a", "content": "Sun"}, {"role": "user", "content": "Oslo?"}]
    body = {"messages": turns, "tools": TOOLS, "tool_choice": "required", "seed": 3, "max_tokens": 90}
    body |= {"parallel_tool_calls": False, "receipt": True, "record_prompt": True}
    # The first model's template takes tools, and the second has them described in its system message.
    for name, model, quant in ("tools", "tiny.gguf", "q8_0"), ("real-tools-q4_0", needs.SMALL_MODEL, "q4_0"):
        with servers.serving(model, "--quant", quant) as server:
            response = json.loads(server.ask("/v1/chat/completions", body).text)
        assert response["choices"][0]["finish_reason"] == "tool_calls", response
        out.json(f"receipts/{name}.json", response)


def record_formats(out):
    rows = {}
    for recipe in RECIPES.split():
        path = Path(f"{recipe}.gguf")
        kept.fatsimd("quantize", "wide.gguf", path, "--quant", recipe)
        logits = fatsimd.load(path).logits(range(20))
        rows[recipe] = {"file": kept.sha256(path.read_bytes()), "logits": kept.sha256(logits.tobytes())}
    out.table("quantized.json", rows)


def record_batch(out):
    body = {"messages": HELLO, "tools": TOOLS, "max_completion_tokens": 5, "temperature": 0.5}
    requests = [
        {"id": "a", "prompt": "Once", "logprobs": 1, "topic": "kept as it is", **SAMPLED, **PENALTIES},
        {"custom_id": "b", "method": "POST", "url": "/v1/chat/completions", "body": body},
        "A string alone",
        {"id": ["d"], "prompt": "A seed is derived for this", "temperature": 1, "stop": "e"},
        {"messages": HELLO, "json_schema": SCHEMA, "speculate": False, "cache_prompt": False},
    ]
    Path("batch").mkdir()
    Path("batch/in.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))
    kept.fatsimd("batch", "batch/in.jsonl", "batch/whole.jsonl", *kept.BATCH_FLAGS, "--receipts", "receipts")
    out.copy("batch/in.jsonl")
    out.copy("batch/whole.jsonl")
    lines = Path("batch/whole.jsonl").read_text().splitlines(keepends=True)
    out.text("batch/half.jsonl", "".join(lines[:2]) + lines[2][:100])  # as a kill leaves it
    out.text("batch/receipts.jsonl", "".join(Path("receipts").read_text().splitlines(keepends=True)[:2]))


def record_audio(out):
    Path("audio").mkdir()
    Path("audio/effect.py").write_text(EFFECT)
    out.copy("audio/effect.py")
    kept.fatsimd("dsp", "export", "audio/effect.py", "--channels", 1, "-o", "audio/graph.json")
    out.copy("audio/graph.json")
    kept.fatsimd("dsp", "verify", "audio/effect.py", "--seconds", 0.005, "--golden", "golden.npz", "--update")
    out.bytes("audio/golden.npz", Path("golden.npz").read_bytes())

    with fatsimd.subscribe(fatsimd.audit_log("audit.jsonl")) as subscription:
        program = dsp.compile(runpy.run_path(str(Path("audio/effect.py").resolve()))["effect"])
        assert subscription.flush()
    out.copy("audit.jsonl")
    program.profile(kept.AUDIO[:512], block=128).save("audio/profile.json")
    out.copy("audio/profile.json")
    stream = dsp.compile(runpy.run_path("audio/effect.py")["effect"], profile="audio/profile.json").stream()
    rendered = stream.process(kept.AUDIO)
    assert stream.receipt["specialized"]
    return {"samples": kept.sha256(rendered.tobytes()), "specialized": stream.receipt["specialized"]}


def record_profile_and_tuning(out):
    model = ("-m", "tiny.gguf", "--threads", 2)
    kept.fatsimd("profile", "run", "Hello", "-n", 3, *model, "--no-store", "-o", "profile.json")
    out.copy("profile.json")
    followed = kept.fatsimd_json("tune", *model, "--profile", "profile.json", "--budget", 0.01, "--json")
    kept.fatsimd("tune", "--rollback")
    for _ in range(10):  # until a candidate wins, so that the file has choices
        report = kept.fatsimd_json("tune", *model, "--budget", 5, "--json")
        if any(report["choices"].values()):
            break
        kept.fatsimd("tune", "--rollback")
    (path,) = Path("cache/tuning").glob("*/*/*.json")
    out.json(f"tuning/{path.name}", kept.read(path))
    return followed["profile"]


def record_packed(out):
    model = fatsimd.load("narrow.gguf", "q4_0", cache_packed=True)
    receipt = model.generate("Hello", 1).receipt
    key = kept.packed_key(Path("narrow.gguf"), "q4_0", receipt["build"])
    out.bytes(f"packed/{key}.packed", Path(f"cache/packed/{key}.packed").read_bytes())
    return kept.sha256(model.logits(range(20)).tobytes())


def record_reports(out, published):
    flags = ("--threads", 1, "-r", 2, "--prompt", 16, "--generate", 4, "--seconds", 0.001, "--json")
    measured = kept.fatsimd_json("bench", "--only", "model,startup,serve", "-m", "narrow.gguf", *flags)
    # Kernels take long to measure, so those sections come from the first rows of the published report.
    excerpt = kept.read(published)
    for key, rows in excerpt.items():
        if isinstance(rows, list) and key not in ("runs", "limits"):
            excerpt[key] = rows[:1]
    Path("excerpt.json").write_text(json.dumps(excerpt))
    excerpt = kept.fatsimd_json("bench", "--from", "excerpt.json", "--json")
    for name, report in ("measured", measured), ("published", excerpt):
        out.json(f"bench/{name}.json", report)
        out.text(f"bench/{name}.txt", kept.fatsimd("bench", "--from", out.folder / f"bench/{name}.json"))

    baseline = kept.fatsimd_json("gate", *kept.GATE_FLAGS, "--record-baseline")
    assert baseline["key"] == kept.gate_key(Path("narrow.gguf"))
    waiver = ("--waive", "the machine is shared", "--until", datetime.date.today() + datetime.timedelta(9))
    report = kept.fatsimd_json("gate", *kept.GATE_FLAGS, "--only", "correctness,performance", *waiver)
    out.json("gate-report.json", report)
    for path in Path("gate").rglob("*.json*"):
        out.copy(path.as_posix())


def record_pickles(out):
    model = fatsimd.load("tiny.gguf", "q8_0", 1, 200, kv_cache="q8_0")
    with model.profiling() as recorder:
        generation = model.generate("Hello", 2, logprobs=1, prompt_logprobs=0)
    results = {
        "generation": generation,
        "score": model.score("Hello", [" the"])[0],
        "prompt": model.chat_prompt(HELLO, date="2025-01-02"),
        "profile": recorder.profile(),
        "audio-batch": dsp.compile(dsp.tanh).render_batch(kept.AUDIO[:8].reshape(2, 4)),
    }
    for name, value in (results | {"model": model}).items():
        out.pickle(f"pickles/{name}.pickle", value)
    out.table("pickles/contents.json", kept.plain(results))


def record(out, published):
    models.write_all(Path())
    facts = {
        "build": kept.fatsimd_json("info", "--json")["build"],
        "models": {path.name: kept.sha256(path.read_bytes()) for path in sorted(Path().glob("*.gguf"))},
    }
    assert facts["build"]["commit"] and not facts["build"]["commit"].endswith("-dirty"), facts["build"]
    for part in record_surface, record_routes, record_receipts, record_formats, record_batch, record_pickles:
        part(out)
    facts["audio"] = record_audio(out)
    facts["packed_logits"] = record_packed(out)
    facts["tuner_sees"] = record_profile_and_tuning(out)
    record_reports(out, published)
    out.table("facts.json", facts)


def main(published):
    folder, published = (kept.FOLDER / fatsimd.__version__).resolve(), Path(published).resolve()
    if folder.exists():
        sys.exit(f"{folder} exists, and a release is recorded only once")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["FATSIMD_CACHE"] = str(Path("cache").resolve())
        try:
            record(Fixtures(Path("fixtures").resolve()), published)
            shutil.copytree("fixtures", folder)
        finally:
            os.chdir(kept.FOLDER)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
