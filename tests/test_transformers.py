"""transformers' models: patched, with attn_implementation="fastlm", and with the fused sampler."""

import copy
import pickle

import pytest
import torch

import fastlm
from tests.patched_models import (
    CAUSAL,
    ENCODER,
    MASKED,
    SEQ2SEQ,
    TINY,
    assert_same_when_patched,
    logits_and_gradients,
    text_inputs,
    tiny,
    transformers,
)
from tests.support import watch_kernels

pytest.importorskip("fastlm.transformers")

GENERATING = [family for family, (task, _) in TINY.items() if task != MASKED]
BOTH_PASSES = {"attention", "attention_backward", "norm", "norm_backward"}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("family", TINY)
def test_outputs_and_gradients(family, side):
    model = tiny(family)
    inputs, counted = text_inputs(model, side)
    kernels = assert_same_when_patched(model, lambda model: logits_and_gradients(model, inputs, counted))
    assert kernels >= BOTH_PASSES and ("cross_entropy" in kernels or TINY[family][0] == SEQ2SEQ)


def generated(model, side, cache, **options):
    inputs, _ = text_inputs(model, side)
    del inputs["labels"]
    torch.manual_seed(0)
    options |= {"output_scores": True, "return_dict_in_generate": True, "cache_implementation": cache}
    out = model.generate(**inputs, max_new_tokens=6, pad_token_id=0, eos_token_id=None, **options)
    return out.sequences, out.scores


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("side", [None, "left"])
@pytest.mark.parametrize("family", GENERATING)
def test_generation(family, side, cache):
    model, named = tiny(family), tiny(family, attn_implementation="fastlm")
    options = {"do_sample": True, "top_p": 0.8, "temperature": 0.7, "repetition_penalty": 1.2}
    expected = generated(model, side, cache, **options)
    fastlm.patch(model)
    for each, needed in ((model, {"attention", "sampling_probs"}), (named, {"attention"})):
        with watch_kernels(force=True) as kernels:
            assert_close(generated(each, side, cache, **options), expected)
        assert needed <= kernels


@pytest.mark.parametrize("family", ["qwen3", "mistral", "gemma2"])
@pytest.mark.parametrize("marked_by", ["position_ids", "cu_seq_lens"])
def test_packed_documents(family, marked_by):
    model, ids = tiny(family), torch.randint(96, (1, 11))
    expected = torch.cat([model(document).logits for document in ids.split([6, 5], 1)], 1)
    inputs = {"position_ids": torch.arange(11).remainder(6)[None], "use_cache": marked_by == "cu_seq_lens"}
    if marked_by == "cu_seq_lens":
        inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = torch.tensor([0, 6, 11], dtype=torch.int32)
    fastlm.patch(model)
    for each in (model, tiny(family, attn_implementation="fastlm")):
        assert_close(each(ids, **inputs).logits, expected)


@pytest.mark.parametrize(
    ("length", "expected"), [(4, set()), (600, BOTH_PASSES | {"matmul", "gated_activation"})]
)
def test_only_small_calls_stay_torchs(length, expected):
    model, ids = tiny("gpt2"), torch.randint(96, (4, length))
    logits = model(ids).logits
    fastlm.patch(model)
    with watch_kernels() as kernels:
        out = model(ids).logits
        out.sum().backward()
    assert kernels - {"gated_activation_backward"} == expected
    assert_close(out, logits)


def test_a_callers_float_mask_and_the_losss_options():
    model, ids = tiny("mistral"), torch.randint(96, (2, 9))
    inputs = {"attention_mask": torch.randn(2, 1, 9, 9), "labels": ids, "num_items_in_batch": torch.tensor(5)}
    expected = [model(ids, **inputs, **more).loss for more in ({}, {"shift_labels": ids.flip(1)})]
    fastlm.patch(model)
    assert_close(
        [model(ids, **inputs, **more).loss for more in ({}, {"shift_labels": ids.flip(1)})], expected
    )
    model.loss_function = lambda **_: torch.tensor(7.0)
    assert model(ids, labels=ids).loss == 7


def test_models_that_share_a_config_stay_apart():
    model, ids = tiny("qwen3"), torch.randint(96, (2, 9))
    other = type(model)(model.config)
    fastlm.patch(model)
    with watch_kernels(force=True) as kernels:
        other(ids, labels=ids)
    assert not kernels and model.config._attn_implementation == "sdpa"
    model.model.layers[0].self_attn.config.note = 3
    assert model.config.note == 3


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_attention_weights_are_there_for_those_who_ask(family):
    model, ids = tiny(family), torch.randint(96, (2, 9))
    expected = tiny(family, attn_implementation="eager")(ids, output_attentions=True).attentions
    fastlm.patch(model)
    model.set_attn_implementation("eager")
    assert len(expected) == 2
    assert_close(model(ids, output_attentions=True).attentions, expected)


def test_attention_that_cannot_be_proved_the_same_is_left(monkeypatch):
    assert "eager attention was chosen" in str(fastlm.patch(tiny("qwen3", attn_implementation="eager")))
    file = transformers.models.gemma2.modeling_gemma2
    plain = file.eager_attention_forward
    monkeypatch.setattr(file, "eager_attention_forward", lambda *a, softcap, **k: plain(*a, **k))
    assert "its eager attention computes something" in str(fastlm.patch(tiny("gemma2")))
    q = torch.ones(1, 1, 2, 8)
    with pytest.raises(NotImplementedError, match="passes sinks"):
        transformers.AttentionInterface()["fastlm"](torch.nn.Module(), q, q, q, None, sinks=q)


@pytest.mark.parametrize("family", ["xglm", "megatron-bert", "bloom", "gemma2"])
def test_the_name_is_right_on_models_that_sdpa_cannot_serve(family, monkeypatch):
    file = transformers.models.gemma2.modeling_gemma2
    plain = file.eager_attention_forward
    monkeypatch.setattr(file, "eager_attention_forward", lambda *a, **k: (2 * plain(*a, **k)[0] + 1, None))
    outputs = []
    for name in ("eager", "fastlm"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **ENCODER, num_key_value_heads=4)
        model = transformers.AutoModel.from_config(config, attn_implementation=name).eval()
        inputs, real = text_inputs(model, "right")
        outputs.append(model(inputs["input_ids"], attention_mask=inputs["attention_mask"])[0][real])
    assert_close(*outputs)


@pytest.mark.parametrize(("family", "name"), [("qwen3", None), ("gemma2", None), ("gemma2", "fastlm")])
def test_the_loss_compiles_whole(family, name):
    model, ids = tiny(family, attn_implementation=name), torch.randint(96, (2, 9))
    expected = tiny(family)(ids, labels=ids).loss
    fastlm.patch(model)
    torch.compiler.reset()
    with watch_kernels() as kernels:
        assert_close(
            torch.compile(model, fullgraph=True, backend="eager")(ids, labels=ids, use_cache=False).loss,
            expected,
        )
    assert {"attention", "cross_entropy"} <= kernels


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_unpatching_under_accelerates_hooks(family):
    model, ids = tiny(family), torch.randint(96, (2, 9))
    expected = model(ids).logits
    fastlm.patch(model)
    pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))
    assert_close(model(ids).logits, expected)
    fastlm.unpatch(model)
    assert torch.equal(model(ids).logits, expected)


def test_a_patched_model_is_saved_copied_checkpointed_and_compiled(tmp_path):
    model, ids = tiny("gpt2"), torch.randint(96, (2, 9))
    expected = model(ids).logits
    fastlm.patch(model)
    model.save_pretrained(tmp_path)
    assert "fastlm" not in (tmp_path / "config.json").read_text()
    assert torch.equal(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, expected)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled):
        with watch_kernels(force=True) as kernels, torch.no_grad():
            assert_close(twin(ids, use_cache=False).logits, expected)
        assert {"attention", "norm", "matmul"} <= kernels

    def gradients():
        torch.manual_seed(0)
        return logits_and_gradients(model.train(), {"input_ids": ids, "labels": ids}, ...)

    stored = gradients()
    model.gradient_checkpointing_enable()
    assert_close(gradients(), stored)


def test_the_sampler_draws_what_fastlm_sample_draws():
    model, options = tiny("qwen3"), {"temperature": 1.5, "top_p": 0.9, "top_k": 20, "seed": 3}
    sampler = fastlm.transformers.Sampler(**options)
    ids, _ = generated(model, None, "dynamic", do_sample=False, logits_processor=[sampler])
    logits = model(ids).logits.detach()
    for step in range(12, 18):
        assert torch.equal(ids[:, step], fastlm.sample(logits[:, step - 1], offset=step, **options))
    assert not torch.equal(ids[:, 12:], logits[:, 11:-1].argmax(2))
    with pytest.raises(ValueError, match="top_p is 2"):
        fastlm.transformers.Sampler(top_p=2)


REAL = {
    "openai-community/gpt2": CAUSAL,
    "HuggingFaceTB/SmolLM2-135M-Instruct": CAUSAL,
    "google-bert/bert-base-uncased": MASKED,
    "google/flan-t5-small": SEQ2SEQ,
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
    "openai/whisper-tiny": "AutoModelForSpeechSeq2Seq",
}


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", REAL)
def test_real_weights(name):
    model = getattr(transformers, REAL[name]).from_pretrained(name, dtype=torch.float32)
    torch.manual_seed(0)
    if "vit" in name:
        # On two images, each side's bfloat16 error varies severalfold with the draw.
        batches = [({"pixel_values": torch.rand(12, 3, 224, 224), "labels": torch.arange(12)}, ...)]
    elif "whisper" in name:
        batches = [({"input_features": torch.randn(1, 80, 3000), "labels": torch.randint(9999, (1, 9))}, ...)]
    else:
        batches = [text_inputs(model, side, 40) for side in ("left", "right")]
    for batch in batches:
        assert (
            assert_same_when_patched(model, lambda model, batch=batch: logits_and_gradients(model, *batch))
            >= BOTH_PASSES
        )
    if REAL[name] in (CAUSAL, SEQ2SEQ):
        expected = generated(model, "left", "dynamic", do_sample=False)[0]
        fastlm.patch(model)
        for cache in ("dynamic", "static"):
            assert torch.equal(generated(model, "left", cache, do_sample=False)[0], expected)
