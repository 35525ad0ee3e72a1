"""Each architecture against transformers and llama.cpp. Run with -s to see the errors."""

import dataclasses
import functools
import shutil
import struct

import numpy as np
import pytest

import children
import fatsimd
import ggufs
import needs
import plans
import random_models
from fatsimd.core.planner import constant
from fatsimd.llm.architectures.blocks import Layer, Module
from fatsimd.llm.files.checkpoint import open_checkpoint
from fatsimd.llm.graph.causal import CausalGraph
from fatsimd.llm.jobs.quantize import quantize_model
from fatsimd.llm.tuning.workloads import workload
from fatsimd.llm.weights.tensors import Weights
from fatsimd.tuning.settings import Setting
from random_models import CASES, WINDOW

pytestmark = pytest.mark.filterwarnings("ignore:.*(long RoPE|llama.cpp ignores|matrices are kept)")

TOLERANCE = 1e-3  # of the largest error, in standard deviations of the logits
# What a GGUF has no way to say.
UNWRITABLE = {
    "qwen2_window": "sliding window",
    "qwen3_yarn": "yarn scaling",
    "qwen3_moe_mixed": "layers without experts",
    "gemma3_pattern": "sliding window",
}
WRITABLE = [case for case in CASES if case not in UNWRITABLE]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda case: random_models.save(case, tmp_path_factory.mktemp(case)))


def error(model, path=None, **options):
    return model.error(fatsimd.load(path or model.folder, kv_cache="f32", **options).logits(model.ids))


def as_gguf(folder, tmp_path, quant="f32"):
    quantize_model(folder, tmp_path / "model.gguf", quant)
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("case", CASES)
def test_against_transformers(saved, tmp_path, case):
    model = saved(case)
    assert (model.folder / "model.safetensors.index.json").exists()
    errors = [error(model), error(model, model.with_config(tmp_path))]
    if case in UNWRITABLE:
        with pytest.raises(fatsimd.Error, match=f"GGUF cannot hold.*{UNWRITABLE[case]}"):
            as_gguf(model.folder, tmp_path)
    else:
        errors.append(error(model, as_gguf(model.folder, tmp_path)))
    print(f"\n{case}: {max(errors):.1e}")
    assert max(errors) < TOLERANCE


# ---- Without any one of its differences, an architecture fails that test ----


def wrapped(owner, name, wrapper):
    """A fault that puts `wrapper(original, *arguments)` in a method's place."""
    original = getattr(owner, name)
    return owner, name, lambda *arguments, **options: wrapper(original, *arguments, **options)


def skipped(name):
    return CausalGraph, name, lambda graph, x, *rest, **options: x


def zeroed(ending):
    def vector(original, weights, name, *rest):
        values = original(weights, name, *rest)
        return type(values)("f", bytes(4 * len(values))) if name.endswith(ending) else values

    return wrapped(Weights, "vector", vector)


def without_norm(unwanted):
    def rmsnorm(original, module, x, name):
        normed = original(module, x, name)
        return x if name == unwanted else normed

    return wrapped(Module, "rmsnorm", rmsnorm)


def rotating(**changes):
    return wrapped(
        CausalGraph, "rotate", lambda original, graph, x, **given: original(graph, x, **given | changes)
    )


def norming_only(queries):
    def rmsnorm_heads(original, graph, x, weight, size, epsilon):
        part = x.split(4 * size, 2 * size)[not queries]
        original(graph, part, weight[part.start : part.start + part.width], size, epsilon)

    return wrapped(CausalGraph, "rmsnorm_heads", rmsnorm_heads)


def scaling(case, **changes):
    return {"rope_scaling": CASES[case][1]["rope_scaling"] | changes}


WINDOWS = {"window": {"sliding_window": None}, "window's edge": {"sliding_window": WINDOW + 1}}
HEAD_NORMS = {"q norm": norming_only(queries=False), "k norm": norming_only(queries=True)}
GEMMA = WINDOWS | {
    "scaled embedding": skipped("scale"),
    "1 + w": wrapped(
        Weights, "vector", lambda original, weights, name, size, _: original(weights, name, size)
    ),
    "norm after attention": without_norm("post_attention_norm"),
    "norm after the FFN": without_norm("post_ffw_norm"),
    "GELU": (CausalGraph, "gelu_gate", CausalGraph.silu_gate),
    "logit cap": {"final_logit_softcapping": None},
    "full layers": wrapped(
        Layer, "attend", lambda original, layer, *rest: original(always_sliding(layer), *rest)
    ),
}
# A fault is changes to config.json, or a method and its replacement.
FAULTS = {
    "llama2": {"linear scaling": {"rope_scaling": None}, "rotating halves": rotating(pairs=True)},
    "llama3": {
        "scaling": {"rope_scaling": None},
        "blend": scaling("llama3", high_freq_factor=1.001),
        "base": {"rope_theta": 1e4},
    },
    "mistral": WINDOWS,
    "smollm3": {"layers without RoPE": {"no_rope_layers": [1] * 5}},
    "qwen2": {f"{name} bias": zeroed(f"attn_{name}.bias") for name in "qkv"}
    | {
        "YaRN's ramp": scaling("qwen2", beta_fast=1e4, beta_slow=1e3),
        "YaRN's magnitude": rotating(magnitude=1),
        "unused window": {"use_sliding_window": True, "max_window_layers": 0},
    },
    "qwen2_window": WINDOWS | {"full layers": {"max_window_layers": 0}},
    "qwen3": HEAD_NORMS
    | {"scale by the head size": wrapped(Layer, "attend", lambda original, *rest: original(*rest, 16**-0.5))},
    "qwen3_moe": HEAD_NORMS
    | {
        "softmax": skipped("softmax"),
        "top-k": {"num_experts_per_tok": 12},
        "renormalizing": {"norm_topk_prob": False},
    },
    "qwen3_moe_mixed": {"no renormalizing": {"norm_topk_prob": True}},
    "gemma2": GEMMA | {"score cap": {"attn_logit_softcapping": None}},
    "gemma3": GEMMA
    | HEAD_NORMS
    | {"window's base": {"rope_local_base_freq": 1e5}, "full layers' scaling": {"rope_scaling": None}},
    "gemma3_pattern": {
        "pattern": {"sliding_window_pattern": 6},
        "query scalar": {"query_pre_attn_scalar": 32},
    },
    "phi3": WINDOWS
    | {
        "partial RoPE": {"partial_rotary_factor": 1.0},
        "gate before up": wrapped(
            CausalGraph, "silu_gate", lambda original, graph, gate, up: original(graph, up, gate)
        ),
    },
    "phi3_long": {
        "long factors": scaling(
            "phi3_long", long_factor=scaling("phi3_long")["rope_scaling"]["short_factor"]
        ),
        "magnitude": rotating(magnitude=1),
    },
    "gpt2": {
        f"{name} bias": zeroed(f"{name}.bias")
        for name in ("attn_qkv", "attn_output", "ffn_up", "ffn_down", "attn_norm", "ffn_norm", "output_norm")
    }
    | {
        "positions": wrapped(
            CausalGraph,
            "embed",
            lambda original, graph, table, ids: original(
                graph, table, graph.inputs[2] if ids is graph.positions else ids
            ),
        ),
        "centring": (CausalGraph, "layernorm", lambda graph, *rest: uncentred(graph, *rest)),
        "GELU": skipped("gelu"),
    },
}


def always_sliding(layer):
    return dataclasses.replace(layer, shape=layer.shape.with_window(WINDOW))


def uncentred(graph, x, weight, bias, epsilon):
    y = graph.rmsnorm(x, weight, epsilon)
    graph.add_to(y, constant(bias))
    return y


@pytest.mark.parametrize(("case", "name"), [(case, name) for case in FAULTS for name in FAULTS[case]])
def test_a_missing_difference_is_seen(saved, tmp_path, monkeypatch, case, name):
    model, fault = saved(case), FAULTS[case][name]
    if isinstance(fault, tuple):
        monkeypatch.setattr(*fault)
    folder = model.with_config(tmp_path, **fault) if isinstance(fault, dict) else model.folder
    assert error(model, folder) > 10 * TOLERANCE


# ---- Layouts ----


def rewritten(model, folder, tensors):
    """The folder, with one file of these tensors."""
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(model.folder / name, folder)
    arrays = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    needs.module("safetensors.numpy").save_file(arrays, folder / "model.safetensors")
    return folder


def test_experts_in_one_tensor_or_in_one_each(saved, tmp_path):
    model = saved("qwen3_moe")
    assert "experts.11.up_proj" in (model.folder / "model.safetensors.index.json").read_text()
    tensors = model.model.state_dict()
    assert "model.layers.0.mlp.experts.gate_up_proj" in tensors
    assert error(model, rewritten(model, tmp_path, tensors)) == error(model)
    assert error(model, as_gguf(tmp_path, tmp_path)) == error(model)


def test_gpt2_without_a_prefix_and_with_masks(saved, tmp_path):
    model = saved("gpt2")
    masks = {"h.0.attn.bias": np.ones((1, 1, 4, 4), bool), "h.1.attn.masked_bias": np.float32([-1e4])}
    assert error(model, rewritten(model, tmp_path, model.model.transformer.state_dict() | masks)) == error(
        model
    )


@pytest.mark.parametrize("original_names", [True, False])
def test_gemma3_with_a_vision_tower(saved, tmp_path, original_names):
    transformers, text = needs.module("transformers"), saved("gemma3")
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
    }
    config = transformers.Gemma3Config(
        text_config=text.model.config.to_dict() | {"final_logit_softcapping": None},
        vision_config=vision,
        mm_tokens_per_image=4,
    )
    whole = random_models.randomize(transformers.Gemma3ForConditionalGeneration(config))
    whole.save_pretrained(tmp_path, save_original_format=original_names)
    model = text._replace(folder=tmp_path, logits=random_models.logits_of(whole, text.ids))
    assert error(model) < TOLERANCE


def test_long_rope_follows_the_context_and_says_so(saved):
    model = saved("phi3_long")
    short = model._replace(ids=model.ids[:64], logits=random_models.logits_of(model.model, model.ids[:64]))
    assert error(short, context=64) < TOLERANCE < error(short, context=65)
    for context, factors in ((64, "short"), (65, "long")):
        notes = fatsimd.load(model.folder, context=context).generate([1], 1).receipt["model"]["notes"]
        assert any(f"its {factors} factors" in note for note in notes)


def test_smollm3_takes_its_layers_without_rope_from_a_gguf(tmp_path):
    llama = ggufs.write_llama(tmp_path / "llama.gguf")
    settings = {
        key.replace("llama.", "smollm3."): value
        for key, value in open_checkpoint(llama).metadata.items()
        if key.startswith("llama.")
    }
    expected = fatsimd.load(llama).logits([1, 2, 3])
    for pattern in ([True, True], [True, False]):
        metadata = settings | {"smollm3.attention.rope_pattern": pattern}
        path = ggufs.write_llama(tmp_path / f"{pattern[1]}.gguf", architecture="smollm3", metadata=metadata)
        assert np.array_equal(fatsimd.load(path).logits([1, 2, 3]), expected) == all(pattern)


def test_yarn_stretches_the_context(saved, tmp_path):
    assert fatsimd.load(saved("qwen2").with_config(tmp_path, max_position_embeddings=512)).context == 2048


# ---- Refusals ----


@pytest.mark.parametrize(
    ("case", "changes", "named"),
    [
        ("llama2", {"model_type": "mixtral"}, "'mixtral' is not supported"),
        ("llama2", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ("llama2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama2", {"num_hidden_layers": 10**8}, "layer count"),
        ("qwen2", scaling("qwen2", mscale=0.7), "mscale"),
        ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}, "'linear_attention'"),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types.*each of the 2"),
        ("qwen2", {"model_type": "mistral"}, "bias is not part of"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("qwen3_moe", {"num_experts_per_tok": 13}, "13 of 12"),
        ("qwen3_moe", {"num_experts": 13}, "experts.12.gate_proj.weight is missing"),
        ("qwen3_moe", {"moe_intermediate_size": 40}, "multiples of 32"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("phi3_long", {"partial_rotary_factor": 1.0}, "short_factor.*8 positive"),
        ("gpt2", {"activation_function": "gelu"}, "activation_function"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_a_config_is_refused_by_name(saved, tmp_path, case, changes, named):
    with pytest.raises(fatsimd.Error, match=named):
        fatsimd.load(saved(case).with_config(tmp_path, **changes))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.scale", 0.5),
        ("attention.causal", False),
        ("expert_count", 8),
        ("rope.scaling.yarn_log_multiplier", 0.1),
    ],
)
def test_a_gguf_key_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(fatsimd.Error, match=f"llama.{key} = {value}"):
        fatsimd.load(ggufs.write_llama(tmp_path / "m.gguf", metadata={f"llama.{key}": value}))


def test_gpt2_has_no_positions_beyond_its_table(saved):
    with pytest.raises(fatsimd.Error, match="learned 256 positions"):
        fatsimd.load(saved("gpt2").folder, context=257)


# ---- The same bits, and the rest of the product ----

DISTINCT = "mistral", "smollm3", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3", "phi3_long", "gpt2"


@pytest.mark.parametrize("case", DISTINCT)
def test_the_same_bits(saved, tmp_path, case):
    folder, ids = saved(case).folder, random_models.IDS[:140]
    expected = fatsimd.load(folder, "q8_0", threads=1).logits(ids)
    model = fatsimd.load(folder, "q8_0", threads=3)
    for batch in (1, 7, 100):
        plans.assert_same_bits(model.logits(ids, batch), expected)
    sets = plans.vector_sets()
    for widest in range(len(sets)):
        with plans.switched_off(*sets[widest:]):
            plans.assert_same_bits(model.logits(ids[:45]), expected[:45])
    for status in ("miss", "hit"):
        model = fatsimd.load(folder, "q8_0", cache_packed=True)
        assert model.generate(ids[:2], 1).receipt["packing_cache"]["status"] == status
        plans.assert_same_bits(model.logits(ids), expected)
    if case not in ("mistral", "smollm3"):  # whose rows of q and k GGUF reorders
        plans.assert_same_bits(fatsimd.load(as_gguf(folder, tmp_path, "q8_0")).logits(ids), expected)


@pytest.mark.parametrize("shape", ["vector", "tile"])
def test_the_tuner_times_the_experts(saved, shape):
    work = workload(fatsimd.load(saved("qwen3_moe").folder, "q8_0", context=64)._engine.network, shape)
    assert {"matmul.q8_0 384x64 3/12", "matmul.q8_0 768x32 3/12"} <= set(work.sites)
    for trial_of in work.sites.values():
        trials = trial_of(Setting()), trial_of(Setting("scalar"))
        for trial in trials:
            trial.run()
        assert any(trials[0].result) and trials[0].result == trials[1].result


def test_a_profile_counts_the_experts_that_transformers_chooses(saved):
    torch, case = needs.module("torch"), saved("qwen3_moe")
    model = fatsimd.load(case.folder, kv_cache="f32")
    with model.profiling() as recorder:
        model.generate(case.ids[:20], 1)
    with torch.no_grad():
        scores = case.model(torch.tensor([case.ids[:20]]), output_router_logits=True).router_logits[0]
    expected = np.bincount(scores.topk(3).indices.flatten(), minlength=12)
    conditions = recorder.profile().conditions
    assert [conditions[f"router 0 picks expert {i}"] for i in range(12)] == [(n, 60) for n in expected]


# ---- Real weights, and llama.cpp ----


def test_the_real_gpt2(prose):
    transformers, folder = needs.module("transformers"), needs.repository("distilbert/distilgpt2")
    model, text = fatsimd.load(folder, kv_cache="f32"), prose[:300] + " naïve 🙂\n\n  x"
    ids = model.tokenize(text)
    assert ids == transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    assert model.detokenize(ids) == text
    expected = random_models.logits_of(transformers.AutoModelForCausalLM.from_pretrained(folder), ids)
    # Its rows lie far apart, which would inflate the deviation of them all.
    largest = np.abs(model.logits(ids) - expected).max() / expected.std(1).mean()
    print(f"\ndistilgpt2: {largest:.1e}")
    assert largest < TOLERANCE


def llama_cpp_log_probabilities(path, text, tmp_path, context=256):
    """The tokens of one window, and the log-probabilities after each of its second half but the last."""
    (tmp_path / "text").write_text(text, encoding="utf-8")
    options = f"-c {context} -b {context} --chunks 1 -t 1 -ctk f32 -ctv f32 -fa off --no-warmup".split()
    files = "-m", path, "-f", tmp_path / "text", "--save-all-logits", tmp_path / "logits"
    children.output(needs.program("llama-perplexity"), *files, *options, errors="replace")
    data = (tmp_path / "logits").read_bytes()
    _, _, vocabulary, _, *ids = struct.unpack_from(f"<8s{3 + context}i", data)
    # A row is a scale, a least value, and a 16-bit code for each token.
    rows = np.frombuffer(data, np.uint16, offset=20 + 4 * context).reshape(context // 2 - 1, -1)
    scale, least = rows[:, :4].copy().view(np.float32).T[:, :, None]
    return ids, rows[:, 4 : 4 + vocabulary] * scale + least


def error_against_llama_cpp(path, text, tmp_path):
    ids, theirs = llama_cpp_log_probabilities(path, text, tmp_path)
    logits = fatsimd.load(path, context=len(ids), kv_cache="f32").logits(ids)[len(ids) // 2 : -1]
    ours = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    return np.abs(ours - theirs).max() / logits.std()


@pytest.mark.slow
@pytest.mark.parametrize("case", WRITABLE)
def test_against_llama_cpp(saved, tmp_path, prose, case):
    changes = {"sliding_window": None} if case in ("mistral", "phi3") else {}  # llama.cpp ignores theirs
    folder = saved(case).with_config(tmp_path / "plain", **changes)  # in a "phi3" it looks for Phi's tokens
    largest = error_against_llama_cpp(as_gguf(folder, tmp_path), prose, tmp_path)
    print(f"\n{case}: {largest:.1e}")
    assert largest < (
        10 * TOLERANCE if case.startswith(("gemma", "gpt2")) else TOLERANCE
    )  # its GELU is in f16


@pytest.mark.slow
def test_that_comparison_can_fail(saved, tmp_path, prose):
    with pytest.warns(UserWarning, match="llama.cpp ignores a window"):
        path = as_gguf(saved("mistral").folder, tmp_path)
    assert error_against_llama_cpp(path, prose, tmp_path) > 100 * TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("case", ["qwen3_moe", "gemma3", "gpt2"])
def test_llama_cpp_runs_a_quantized_file(saved, tmp_path, prose, case):
    path = as_gguf(saved(case).folder, tmp_path, "q4_k_m")
    ids, theirs = llama_cpp_log_probabilities(path, prose, tmp_path)
    ours = fatsimd.load(path, context=len(ids)).logits(ids)[len(ids) // 2 : -1]
    # The two round activations differently, which may send a token to another expert.
    assert np.median((ours - theirs).std(1)) < 0.1 * ours.std()
