"""Compares a patched transformers model with itself unpatched, by the accuracy rule."""

import copy

import pytest
import torch

import fastlm
from fastlm.validation import assert_accurate
from tests.support import watch_kernels
from tests.tiny_models import roughen

transformers = pytest.importorskip("transformers")

DECODER = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
CAUSAL, SEQ2SEQ, MASKED = "AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForMaskedLM"
BART = {"vocab_size": 96, "d_model": 32, "init_std": 0.2} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
}
ENCODER = {key: value for key, value in DECODER.items() if key not in ("num_key_value_heads", "head_dim")}
TINY = {
    "gpt2": (CAUSAL, {"vocab_size": 96, "n_embd": 32, "n_head": 4, "n_layer": 2, "initializer_range": 0.2}),
    "mistral": (CAUSAL, DECODER | {"sliding_window": 4}),
    "qwen3": (CAUSAL, DECODER),
    "gemma2": (CAUSAL, DECODER | {"sliding_window": 4, "attn_logit_softcapping": 0.2}),
    "gpt_oss": (CAUSAL, DECODER | {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2}),
    "olmo2": (CAUSAL, DECODER),
    "bart": (SEQ2SEQ, BART),
    "t5": (
        SEQ2SEQ,
        {
            "vocab_size": 96,
            "d_model": 32,
            "d_kv": 8,
            "d_ff": 48,
            "num_layers": 2,
            "num_heads": 4,
            "feed_forward_proj": "gated-gelu",
        },
    ),
    "modernbert": (MASKED, ENCODER | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2}),
}


def tiny(family, **keywords):
    task, settings = TINY[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings, decoder_start_token_id=1)
    if family == "gpt_oss":
        keywords["experts_implementation"] = "eager"  # the other has no float64
    return roughen(getattr(transformers, task).from_config(config, **keywords))


def text_inputs(model, side, length=12):
    """A padded batch with labels, and the output positions that count."""
    ids = torch.randint(3, model.config.vocab_size, (2, length), generator=torch.Generator().manual_seed(1))
    real = torch.arange(length) < torch.tensor([[length], [length - 5 if side else length]])
    real = real.flip(1) if side == "left" else real
    inputs = {"input_ids": ids, "attention_mask": real.long()}
    if model.config.is_encoder_decoder:
        return inputs | {"labels": ids[:, :7].clone()}, ...
    # A token after padding would be predicted from it.
    return inputs | {"labels": ids.masked_fill(~(real & real.roll(1, 1)), -100)}, real


def logits_and_gradients(model, inputs, counted):
    inputs = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    out = model(**inputs)
    trained = [value for value in model.parameters() if value.requires_grad]
    grads = torch.autograd.grad(out.loss, trained, allow_unused=True, materialize_grads=True)
    return {"logits": out.logits[counted].detach(), "gradients": torch.cat([x.flatten() for x in grads])}


class StayingInFloat64(torch.overrides.TorchFunctionMode):
    """Models cast to float32 for norms, softmax and the loss, which would blur the oracle."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        args = [torch.float64 if each is torch.float32 else each for each in args]
        kwargs = {
            name: torch.float64 if each is torch.float32 else each for name, each in (kwargs or {}).items()
        }
        return (torch.Tensor.double if function is torch.Tensor.float else function)(*args, **kwargs)


def assert_same_when_patched(model, run, dtypes=(torch.float32, torch.bfloat16)):
    """run(model) gives named tensors. Returns the kernels that ran."""
    ran = set()
    for dtype in dtypes:
        model = copy.deepcopy(model).to(dtype)
        # Eager attention is the explicit formula.
        explicit = copy.deepcopy(model)
        explicit.set_attn_implementation("eager")
        plain = run(explicit)
        with StayingInFloat64():
            exact = run(explicit.double())
        del explicit
        report = fastlm.patch(model)
        assert all("loss" in reason for reason in report.left.values()), report
        with watch_kernels(force=True) as kernels:
            actual = run(model)
        fastlm.unpatch(model)
        for name in exact:
            assert actual[name].dtype == plain[name].dtype
            assert_accurate(actual[name], exact[name].double(), plain[name], f"{name} in {dtype}")
        ran |= kernels
    return ran
