"""Whole transformers models with random weights, patched against unpatched. Shapes are batch x tokens."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import fastlm
from fastlm.bench.case import OURS, Case, Clock, Contender, Setting
from fastlm.bench.cases.generation import SMOLLM2_135M
from fastlm.models import Config

# By name: transformers' class, the config's kind, the real model's settings, and a rehearsal's.
_SMALL = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS: dict[str, tuple[str, str, dict[str, Any], dict[str, Any]]] = {
    "BERT-base": ("AutoModel", "bert", {}, _SMALL),
    "toy-BERT": (
        "AutoModelForMaskedLM",
        "bert",
        _SMALL | {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 8},
        _SMALL,
    ),
    "GPT-2": ("AutoModelForCausalLM", "gpt2", {}, _SMALL | {"bos_token_id": 0, "eos_token_id": 0}),
    "SmolLM2-135M": (
        "AutoModelForCausalLM",
        "llama",
        SMOLLM2_135M | {"tie_word_embeddings": True},
        _SMALL | {"num_key_value_heads": 1},
    ),
    "flan-T5-small": (
        "AutoModelForSeq2SeqLM",
        "t5",
        {
            "d_ff": 1024,
            "num_layers": 8,
            "num_heads": 6,
            "feed_forward_proj": "gated-gelu",
            "decoder_start_token_id": 0,
        },
        {"vocab_size": 256, "d_model": 32, "num_layers": 1},
    ),
}

# Gets a model, token ids [batch, tokens] and their attention mask.
Task = Callable[[Any, Tensor, Tensor], Any]


def build(setting: Setting, name: str) -> Any:
    import transformers

    task, kind, settings, tiny = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **settings | (tiny if setting.tiny else {}))
    torch.manual_seed(0)
    return getattr(transformers, task).from_config(config).to(setting.device).eval()


@torch.no_grad()
def forward(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    more = {"decoder_input_ids": ids[:, :4]} if model.config.is_encoder_decoder else {}
    return model(ids, attention_mask=mask, use_cache=False, **more)[0]


def generate(count: int, **options: Any) -> Task:
    def task(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
        return model.generate(
            ids, attention_mask=mask, max_new_tokens=count, eos_token_id=None, pad_token_id=0, **options
        )

    return task


def training_step(setting: Setting) -> Task:
    """Both passes with dropout, and AdamW. bfloat16 is autocast over float32 weights."""

    @functools.cache
    def optimiser(model: Any) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def task(model: Any, ids: Tensor, mask: Tensor) -> None:
        with torch.autocast(setting.device, torch.bfloat16, enabled=setting.dtype == torch.bfloat16):
            loss = model.train()(ids, labels=ids).loss
        loss.backward()
        optimiser(model).step()
        optimiser(model).zero_grad()

    return task


@torch.no_grad()
def loss(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    return model.eval()(ids, labels=ids).loss


def as_transformer(theirs: Any) -> fastlm.Transformer:
    """Fresh weights of the same shape and scale, so the loss is alike."""
    return fastlm.Transformer(Config.from_dict(theirs.config.to_dict())).to(theirs.device)


def patched(theirs: Any) -> Any:
    model = copy.deepcopy(theirs)
    fastlm.patch(model)
    return model


def model_case(
    setting: Setting,
    label: str,
    name: str,
    shape: tuple[int, int],
    task: Task,
    *,
    padded: bool = False,
    convert: Callable[[Any], Any] = patched,
) -> Case:
    batch, length = setting.size(shape[0], 2), setting.size(shape[1], 8)
    trains = "training" in label
    theirs = functools.cache(lambda: build(setting, name).to(torch.float32 if trains else setting.dtype))
    models = {OURS: functools.cache(lambda: convert(theirs())), "transformers": theirs}
    if setting.compile and (task is forward or trains) and convert is patched:
        models["compiled"] = functools.cache(
            lambda: torch.compile(copy.deepcopy(theirs()), backend=setting.compiler, dynamic=False)
        )

    def draw() -> tuple[Tensor, Tensor]:
        ids = torch.randint(3, theirs().config.vocab_size, (batch, length), device=setting.device)
        lengths = torch.linspace(length, length // 4 if padded else length, batch, device=setting.device)
        return ids, (torch.arange(length, device=setting.device) < lengths[:, None]).long()

    def contender(model: Callable[[], Any], is_compiled: bool) -> Contender:
        def evidence(*inputs: Tensor) -> Tensor:
            with (
                torch.compiler.set_stance("force_eager")
                if is_compiled and trains
                else contextlib.nullcontext()
            ):
                return (loss if trains else forward)(model(), *inputs)

        return Contender(lambda *inputs: task(model(), *inputs), evidence=evidence)

    return Case(
        f"{label} {name} {batch}x{length}",
        setting.dtype,
        draw,
        {key: contender(model, key == "compiled") for key, model in models.items()},
        clock=Clock.WALL,
        input_sets=2,
        tolerance=5e-2 if setting.dtype == torch.bfloat16 or convert is not patched else None,
        seconds=900,
        gigabytes=12,
    )


def models_table(setting: Setting) -> Iterator[Case]:
    count = setting.size(32, 2)
    sample = generate(count, do_sample=True, temperature=0.8, top_p=0.9)
    for case in (
        model_case(setting, "padded batch", "BERT-base", (8, 256), forward, padded=True),
        model_case(setting, "training step", "GPT-2", (4, 512), training_step(setting)),
        model_case(setting, "forward", "SmolLM2-135M", (1, 2048), forward),
        model_case(setting, "translation", "flan-T5-small", (4, 48), generate(count), padded=True),
        model_case(setting, "sampled generate", "SmolLM2-135M", (1, 32), sample),
    ):
        yield replace(case, group="patched models")
    # Where Python's share of the time is greatest.
    eager = replace(setting, compile=False)
    yield model_case(eager, "forward", "toy-BERT", (1, 8), forward)
    yield model_case(eager, "training step", "toy-BERT", (1, 8), training_step(setting))
    step = training_step(setting)
    yield model_case(setting, "Transformer's training step", "GPT-2", (4, 512), step, convert=as_transformer)
