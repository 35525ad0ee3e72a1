import json
import re
from pydoc_data.topics import topics

import numpy as np
import pytest

import children
import fatsimd
import ggufs
import needs
from fatsimd.llm.jobs.perplexity import perplexity


@pytest.mark.parametrize("add_bos", [False, True])
@pytest.mark.parametrize("window", [3, 33, 512])
def test_the_second_half_of_each_window_is_scored(tmp_path, prose, window, add_bos):
    path = ggufs.write_llama(tmp_path / "m.gguf", metadata={"tokenizer.ggml.add_bos_token": add_bos})
    model, text = fatsimd.load(path), prose[: 4 * window + 20]
    ids, losses = [ggufs.BOS] * add_bos + model.tokenize(text), []
    for start in range(0, len(ids) - window + 1, window):
        chunk = [ggufs.BOS if add_bos else ids[start], *ids[start + 1 : start + window]]
        logits = model.logits(chunk).astype(np.float64)
        for at in range(window // 2, window - 1):
            losses.append(np.logaddexp.reduce(logits[at]) - logits[at, chunk[at + 1]])
    result, expected = perplexity(model, text, window), np.exp(np.mean(losses))
    assert (result.tokens, result.windows, result.scored_tokens) == (
        len(ids),
        len(ids) // window,
        len(losses),
    )
    assert result.perplexity == pytest.approx(expected, rel=1e-6)
    error = expected * np.std(losses, ddof=1) / np.sqrt(len(losses))
    assert result.standard_error == pytest.approx(error, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_against_llama_cpp(tmp_path, real_model, format):
    peer = needs.program("llama-perplexity")
    manual = " ".join(" ".join(topics[name] for name in ("execmodel", "objects", "import", "types")).split())
    text, model = tmp_path / "text.txt", ggufs.convert_small_model(tmp_path / "m.gguf", format)
    text.write_text(real_model.detokenize(real_model.tokenize(manual)[:4200]), encoding="utf-8")

    ours = json.loads(children.output(*children.COMMAND, "perplexity", text, "-m", model, "--json"))
    threads = fatsimd._native.info()["threads"]
    done = children.run(peer, "-m", model, "-f", text, "-c", 512, "-b", 512, "-t", threads, "--no-warmup")
    theirs = re.search(
        r"over (\d+) chunks.*Final estimate: PPL = ([\d.]+)", done.stderr + done.stdout, re.DOTALL
    )
    assert theirs, done.stderr
    print(f"\n{format}: {ours['perplexity']:.4f}, and llama.cpp {theirs[2]}")
    assert ours["windows"] == int(theirs[1]) == 8
    assert ours["perplexity"] == pytest.approx(float(theirs[2]), rel=0.015)
