"""What the recorder and the tests both need."""

import hashlib
import json
import re
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np

import children

FOLDER = Path(__file__).parent
RELEASES = sorted(path for path in FOLDER.iterdir() if re.fullmatch(r"\d+\.\d+\.\d+", path.name))
API_KEY = "key"
BATCH_FLAGS = ("-m", "tiny.gguf", "--quant", "q4_0", "-n", 12, "--date", "2025-01-02", "--record-prompt")
GATE_FLAGS = ("-m", "narrow.gguf", "--threads", 1, "--repetitions", 2, "--state", "gate", "--json")
AUDIO = (np.arange(2048) % 97 / 97 - 0.5).astype(np.float32)


def read(path):
    return json.loads(path.read_bytes())


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def fatsimd(*words):
    return children.output(*children.COMMAND, *words)


def fatsimd_json(*words):
    return json.loads(fatsimd(*words))


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def missing(old, new, path=""):
    """The places where `new` lacks a value of `old`. Dictionaries may have gained keys, at any depth."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{path}.{key} is gone" for key in old if key not in new]
        return gone + [at for key in old if key in new for at in missing(old[key], new[key], f"{path}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [at for index, each in enumerate(old) for at in missing(each, new[index], f"{path}[{index}]")]
    return [] if old == new else [f"{path} was {old!r:.100}, and is {new!r:.100}"]


def plain(value):
    """An object's public data, as JSON's types."""
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, np.ndarray):
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    members = {name: getattr(value, name) for name in dir(value) if not name.startswith("_")}
    return {name: plain(each) for name, each in members.items() if not callable(each)}


def exchange(url, method, path, body=None):
    """A route's status, and as much of its response as is the same on every machine and in every run."""
    status, text = _fetch(url, method, path, body)
    if path == "/metrics":  # the times of creation are prometheus_client's own, and can be switched off
        metrics = re.findall(r"^# TYPE (fatsimd_\S+(?<!_created) \w+)", text, re.M)
        return {"status": status, "keys": dict.fromkeys(metrics)}
    if text.startswith("data: "):
        *chunks, end = re.findall(r"^data: (.*)", text, re.M)
        chunks = [json.loads(chunk) for chunk in chunks]
        pieces = [choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"]]
        return {"status": status, "text": "".join(pieces), "usage": chunks[-1]["usage"], "end": end}
    response = json.loads(re.sub(r'"id": ?"call_\w+"', '"id": "call"', text))
    fixed = ("object", "schema", "choices", "usage", "system_fingerprint") if body else ("object", "schema")
    answer = {key: response[key] for key in fixed if key in response}
    return {"status": status, "keys": dict.fromkeys(keys_of(response)), **answer}


def keys_of(record):
    """Without those that say why a machine could not measure something."""
    return [key for key in record if not key.endswith("_reason")]


def _fetch(url, method, path, body):
    if "{id}" in path:
        answer = _fetch(url, "POST", "/v1/completions", {"prompt": "Receipt", "max_tokens": 1})[1]
        path = path.format(id=json.loads(answer)["id"])
    if "{isa}" in path:
        path = path.format(isa=fatsimd_json("info", "--json")["isa"]["sets"][-1]["name"])
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url + path, data, {"Authorization": f"Bearer {API_KEY}"}, method=method)
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120)
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        return response.status, response.read().decode()


# A file under a key is found only on the machine that wrote it. These two give the key that the release
# would have used on this machine. The recorder checks them against the release.


def gate_key(model_file):
    cpu = fatsimd_json("info", "--json")["cpu"]
    model = [f"sha256:{sha256(model_file.read_bytes())}", None]
    work = ["--prompt", "256", "--generate", "32"]
    facts = [cpu["architecture"], cpu["name"]["value"], cpu["allowed_cpus"], 1, model, work]
    return sha256(json.dumps(facts).encode())[:16]


def packed_key(model_file, quant, build):
    file = model_file.stat()
    stamp = f"{model_file.resolve()}|{file.st_size}|{file.st_mtime_ns}|{file.st_ctime_ns}|{file.st_ino}"
    facts = [[[stamp], quant], build["version"], build["packing"], build["numerics"]]
    return sha256(json.dumps(facts).encode())[:32]
