"""The section `serve`: one stream and eight over HTTP, from `fatsimd serve` and from llama-servers."""

import contextlib
import functools
import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from fatsimd._errors import Error
from fatsimd.devtools.bench.markdown import ratio_cell, samples_cell, table
from fatsimd.devtools.bench.report import Record, paired_ratio
from fatsimd.devtools.bench.sections.llm.peers import without_folders
from fatsimd.devtools.bench.sections.llm.subject import Subject
from fatsimd.devtools.bench.settings import Peer, Settings
from fatsimd.devtools.bench.timing import interleave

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


class _Server(NamedTuple):
    label: str
    port: int


class _Reply(NamedTuple):
    text: str
    usage: Record


def measure(subject: Subject, settings: Settings, threads: int) -> Record:
    prompts = [_PROMPT.format(people) for people in _PEOPLE]
    context = _PROMPT_ROOM + settings.generate
    ours = ["--slots", str(STREAMS), "--context", str(context), "--timeout", str(_TIMEOUT_SECONDS)]
    commands = {"fatsimd": subject.command("serve", threads, settings.kv_cache) + ours}
    for peer in settings.peer_servers:
        commands[peer.label] = _peer_command(peer, subject, threads, context, settings.kv_cache)
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(_running(label, command)) for label, command in commands.items()]
        results = {server.label: _compare_answers(server, prompts, settings.generate) for server in servers}
        sample = functools.partial(_sample, prompts, settings.generate, results)
        samplers = {server.label: functools.partial(sample, server) for server in servers}
        interleave(samplers, settings.repetitions, rotate=True)
    for peer in settings.peer_servers:
        results[peer.label]["flags"] = list(map(without_folders, peer.flags))
    work = {"generation_tokens": settings.generate, "kv_cache": settings.kv_cache}
    return {"model": subject.label, "threads": threads, **work, "sides": results}


def _peer_command(peer: Peer, subject: Subject, threads: int, context: int, kv_cache: str) -> list[str]:
    command = [peer.program, "-m", os.fspath(subject.location), "-t", str(threads), "-tb", str(threads)]
    command += ["-np", str(STREAMS), "-c", str(STREAMS * context), "-ctk", kv_cache, "-ctv", kv_cache]
    return [*command, *peer.flags]


def _compare_answers(server: _Server, prompts: Sequence[str], tokens: int) -> Record:
    """Counts the answers that change when they are batched or cached. This also warms the server up."""
    alone = [_ask(server, prompt, tokens, False) for prompt in prompts]
    result: Record = {"prompt_tokens": [reply.usage["prompt_tokens"] for reply in alone]}
    for name, is_cached in ("changed_together", False), ("changed_cached", True):
        replies = _ask_together(server, prompts, tokens, is_cached)
        result[name] = sum(reply.text != first.text for reply, first in zip(replies, alone, strict=True))
    for count in 1, STREAMS:
        result[str(count)] = {"end_to_end": [], "generation": [], "uncached": []}
    return result


def _sample(prompts: Sequence[str], tokens: int, results: Record, server: _Server) -> None:
    """One stream, with another prompt each time, and then all streams."""
    alone, together = results[server.label]["1"], results[server.label][str(STREAMS)]
    _time(server, [prompts[len(alone["generation"]) % STREAMS]], tokens, alone)
    _time(server, prompts, tokens, together)


def _time(server: _Server, prompts: Sequence[str], tokens: int, samples: Record) -> None:
    """Asks twice. The second time the prompts are cached, so that only generation is timed."""
    for name, is_cached in ("end_to_end", False), ("generation", True):
        start = time.perf_counter()
        usages = [reply.usage for reply in _ask_together(server, prompts, tokens, is_cached)]
        seconds = time.perf_counter() - start
        samples[name].append(sum(usage["completion_tokens"] for usage in usages) / seconds)
    cached = sum((usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0) for usage in usages)
    samples["uncached"].append((sum(usage["prompt_tokens"] for usage in usages) - cached) / len(prompts))


def _ask_together(server: _Server, prompts: Sequence[str], tokens: int, is_cached: bool) -> list[_Reply]:
    with ThreadPoolExecutor(len(prompts)) as clients:
        return list(clients.map(lambda prompt: _ask(server, prompt, tokens, is_cached), prompts))


def _ask(server: _Server, prompt: str, tokens: int, is_cached: bool) -> _Reply:
    # Greedy text that may not end soon repeats itself, and prompt look-up would flatter fatsimd.
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "speculate": False}
    body |= {"cache_prompt": is_cached, "stream": True, "stream_options": {"include_usage": True}}
    try:
        status, text = _request(server.port, "/v1/completions", body)
        chunks = [json.loads(line[5:]) for line in text.split(b"\n") if line.startswith(b"data: {")]
        if status != 200 or not chunks or "error" in chunks[-1]:
            raise Error(f"{server.label} refused a request: {text[-300:].decode(errors='replace').strip()}")
        pieces = (choice["text"] for chunk in chunks for choice in chunk["choices"])
        return _Reply("".join(pieces), chunks[-1]["usage"])
    except (OSError, http.client.HTTPException, ValueError, LookupError) as error:
        raise Error(f"{server.label} did not answer as OpenAI's API does: {error!r}") from None


def _request(port: int, path: str, body: Record | None = None) -> tuple[int, bytes]:
    with contextlib.closing(http.client.HTTPConnection(_HOST, port, _TIMEOUT_SECONDS)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
        response = connection.getresponse()
        return response.status, response.read()


@contextlib.contextmanager
def _running(label: str, command: Sequence[str]) -> Iterator[_Server]:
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
            yield _Server(label, port)
        finally:
            process.kill()


def _is_ready(port: int) -> bool:
    try:
        return _request(port, "/health")[0] == 200
    except (OSError, http.client.HTTPException):
        return False


def summarize(row: Record) -> Record:
    """For each server: its eight streams against its one, and fatsimd against it."""
    ours, found = row["sides"]["fatsimd"], defaultdict[str, Record](dict)
    for label, server in row["sides"].items():
        for name in "generation", "end_to_end":
            ratios = found[label][name] = {"gain": paired_ratio(server["8"][name], server["1"][name])}
            for count in ("1", "8") if server is not ours else ():
                ratios[count] = paired_ratio(ours[count][name], server[count][name])
    return dict(found)


def tables(report: Record) -> Iterator[str]:
    speeds, answers = [], []
    for row, ratios in zip(report["serving"], report["summary"]["serving"], strict=True):
        for label, server in row["sides"].items():
            where = [row["model"], row["threads"], " ".join([label, *server.get("flags", ())])]
            for name, title in ("generation", "Generation"), ("end_to_end", "End to end"):
                rates = [samples_cell(server[streams][name]) for streams in ("1", "8")]
                found = [ratio_cell(ratios[label][name].get(key)) for key in ("gain", "1", "8")]
                speeds.append([*where, f"{title}, {row['generation_tokens']} tokens", *rates, *found])
            prompts = f"{min(server['prompt_tokens'])}-{max(server['prompt_tokens'])}"
            rerun = f"{max(server['1']['uncached'] + server['8']['uncached']):.0f}"
            answers.append([*where, prompts, rerun, server["changed_together"], server["changed_cached"]])
    where = ["Model", "Threads", "Server"]
    text = (
        "Generated tokens per second of all streams together, from the first request to the last byte. "
        "End to end the prompts are new; for generation they are in the server's cache."
    )
    header = [*where, "Test", "1 stream", "8 streams", "8 over 1", "fatsimd over it, 1", "fatsimd over it, 8"]
    yield from table("Serving over HTTP", text, header, speeds)
    text = "How many of 8 greedy answers differ from the answer to the same request alone."
    header = [*where, "Prompt tokens", "Run again if cached", "Together", "Together and cached"]
    yield from table("Answers that changed", text, header, answers)
