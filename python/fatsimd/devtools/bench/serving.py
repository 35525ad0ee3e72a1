"""One stream and eight over HTTP, from `fatsimd serve` and from llama-servers, in turns."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from fatsimd._errors import Error
from fatsimd.devtools.bench.peers import Peer, without_folders
from fatsimd.devtools.bench.report import Record
from fatsimd.devtools.bench.settings import Settings
from fatsimd.devtools.bench.subject import Subject

STREAMS = 8
_HOST = "127.0.0.1"
_PROMPT_ROOM = 896  # tokens, enough for a prompt even if each is one byte
_TIMEOUT_SECONDS = 3600
_PEOPLE = ("Bakers", "Sailors", "Gardeners", "Astronomers", "Carpenters", "Nurses", "Miners", "Weavers")
# Each prompt has its own first token, so none finds another's in a cache.
_PROMPT = (
    "{0} have always learned their trade from those who came before them, and little of what they know was "
    "ever written down. {0} of three hundred years ago rose early, worked by daylight, made or mended their "
    "own tools, and were paid by the season. Then came the railway, the telegraph and the electric lamp, and "
    "within two generations nearly all of that had changed. Some of the old habits were lost for good, while "
    "others turned out to be wiser than anyone had thought, and are taught again today. This essay follows "
    "one family through those years, from the village where they began to the city where their grandchildren "
    "live. {0} in that family remember that"
)


class _Side(NamedTuple):
    label: str
    port: int


class _Reply(NamedTuple):
    text: str
    usage: Record


def measure_serving(subject: Subject, settings: Settings, threads: int) -> Record:
    prompts = [_PROMPT.format(people) for people in _PEOPLE]
    context = _PROMPT_ROOM + settings.generate
    ours = [sys.executable, "-m", "fatsimd", "serve", "-m", subject.model, "--threads", str(threads)]
    ours += ["--slots", str(STREAMS), "--context", str(context), "--kv-cache", settings.kv_cache]
    ours += ["--timeout", str(_TIMEOUT_SECONDS), *(["--quant", subject.quant] if subject.quant else [])]
    commands = {"fatsimd": ours}
    for peer in settings.peer_servers:
        commands[peer.label] = _peer_command(peer, subject, threads, context, settings.kv_cache)
    with contextlib.ExitStack() as stack:
        sides = [stack.enter_context(_running(label, command)) for label, command in commands.items()]
        results = {side.label: _compare_answers(side, prompts, settings.generate) for side in sides}
        for repetition in range(settings.repetitions):
            for asked in [prompts[repetition % STREAMS]], prompts:
                for side in sides[:: -1 if repetition % 2 else 1]:
                    _time(side, asked, settings.generate, results[side.label][str(len(asked))])
    for peer in settings.peer_servers:
        results[peer.label]["flags"] = list(map(without_folders, peer.flags))
    work = {"generation_tokens": settings.generate, "kv_cache": settings.kv_cache}
    return {"model": subject.label, "threads": threads, **work, "sides": results}


def _peer_command(peer: Peer, subject: Subject, threads: int, context: int, kv_cache: str) -> list[str]:
    command = [peer.program, "-m", os.fspath(subject.location), "-t", str(threads), "-tb", str(threads)]
    command += ["-np", str(STREAMS), "-c", str(STREAMS * context), "-ctk", kv_cache, "-ctv", kv_cache]
    return [*command, *peer.flags]


def _compare_answers(side: _Side, prompts: Sequence[str], tokens: int) -> Record:
    """Counts the answers that change when they are batched or cached. This also warms the server up."""
    alone = [_ask(side, prompt, tokens, False) for prompt in prompts]
    result: Record = {"prompt_tokens": [reply.usage["prompt_tokens"] for reply in alone]}
    for name, is_cached in ("changed_together", False), ("changed_cached", True):
        replies = _ask_together(side, prompts, tokens, is_cached)
        result[name] = sum(reply.text != first.text for reply, first in zip(replies, alone, strict=True))
    empty: Record = {
        str(count): {"end_to_end": [], "generation": [], "uncached": []} for count in (1, STREAMS)
    }
    return result | empty


def _time(side: _Side, prompts: Sequence[str], tokens: int, samples: Record) -> None:
    """Asks twice. The second time the prompts are cached, so that only generation is timed."""
    for name, is_cached in ("end_to_end", False), ("generation", True):
        start = time.perf_counter()
        usages = [reply.usage for reply in _ask_together(side, prompts, tokens, is_cached)]
        samples[name].append(
            sum(usage["completion_tokens"] for usage in usages) / (time.perf_counter() - start)
        )
    cached = sum((usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0) for usage in usages)
    samples["uncached"].append((sum(usage["prompt_tokens"] for usage in usages) - cached) / len(prompts))


def _ask_together(side: _Side, prompts: Sequence[str], tokens: int, is_cached: bool) -> list[_Reply]:
    with ThreadPoolExecutor(len(prompts)) as clients:
        return list(clients.map(lambda prompt: _ask(side, prompt, tokens, is_cached), prompts))


def _ask(side: _Side, prompt: str, tokens: int, is_cached: bool) -> _Reply:
    # Greedy text that may not end soon repeats itself, and prompt look-up would flatter fatsimd.
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "speculate": False}
    body |= {"cache_prompt": is_cached, "stream": True, "stream_options": {"include_usage": True}}
    try:
        status, text = _request(side.port, "/v1/completions", body)
        chunks = [json.loads(line[5:]) for line in text.split(b"\n") if line.startswith(b"data: {")]
        if status != 200 or not chunks or "error" in chunks[-1]:
            raise Error(f"{side.label} refused a request: {text[-300:].decode(errors='replace').strip()}")
        pieces = (choice["text"] for chunk in chunks for choice in chunk["choices"])
        return _Reply("".join(pieces), chunks[-1]["usage"])
    except (OSError, http.client.HTTPException, ValueError, LookupError) as error:
        raise Error(f"{side.label} did not answer as OpenAI's API does: {error!r}") from None


def _request(port: int, path: str, body: Record | None = None) -> tuple[int, bytes]:
    with contextlib.closing(http.client.HTTPConnection(_HOST, port, _TIMEOUT_SECONDS)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
        response = connection.getresponse()
        return response.status, response.read()


@contextlib.contextmanager
def _running(label: str, command: Sequence[str]) -> Iterator[_Side]:
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    words = [*command, "--host", _HOST, "--port", str(port)]
    keyless = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=keyless) as process,
    ):
        try:
            while not _is_ready(port):
                if process.poll() is not None:
                    log.seek(0)
                    last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                    raise Error(f"the server of {label} did not start: {last_words:.300}")
                time.sleep(0.1)
            yield _Side(label, port)
        finally:
            process.kill()


def _is_ready(port: int) -> bool:
    try:
        return _request(port, "/health")[0] == 200
    except (OSError, http.client.HTTPException):
        return False
