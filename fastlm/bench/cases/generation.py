"""Decoding with top-p in real models' shapes, with random weights. Shapes are batch x new tokens.

The time is wall time a step, in which each sequence gains a token; a short prompt's prefill is included.
"""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastlm
from fastlm.bench.case import Case, Clock, Contender, Setting
from fastlm.bench.draw import Draw
from fastlm.models import Config
from fastlm.models.layers import Projection

TOP_P = 0.9
PROMPT_TOKENS = 16
CHECKED_TOKENS = 8
CORNERS = 4

SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
LLAMA_3_2_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
TINY: dict[str, Any] = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.2,  # with the default, so small a model only repeats its input
}
# With no end token, transformers never stops early.
SHARED: dict[str, Any] = {"max_position_embeddings": 4096, "tie_word_embeddings": True, "eos_token_id": None}

# From prompts [batch, tokens], a number of new tokens and whether to sample, the new ids of each sequence.
Generate = Callable[[Tensor, int, bool], Any]


@torch.no_grad()
def our_parameters(body: Any) -> dict[str, Tensor]:
    """A tied Llama's parameters under fastlm's names. A checkpoint on disk would take seconds each time."""
    parameters = {"head.weight": body.embed_tokens.weight, "head.norm.weight": body.norm.weight}
    for index, layer in enumerate(body.layers):
        attention, mlp = layer.self_attn, layer.mlp
        parts = {
            "qkv.norm": [layer.input_layernorm],
            "qkv": [attention.q_proj, attention.k_proj, attention.v_proj],
            "output": [attention.o_proj],
            "up.norm": [layer.post_attention_layernorm],
            "up": [mlp.gate_proj, mlp.up_proj],
            "down": [mlp.down_proj],
        }
        for name, modules in parts.items():
            parameters[f"layers.{index}.{name}.weight"] = torch.cat([module.weight for module in modules])
    return parameters


class Models:
    """The same random weights in transformers and in fastlm, each built at its first use."""

    def __init__(self, setting: Setting, shape: dict[str, Any], new_tokens: int) -> None:
        self.setting = setting
        self.shape = shape
        self.new_tokens = new_tokens

    @functools.cached_property
    def theirs(self) -> Any:
        from transformers import AutoModelForCausalLM, LlamaConfig

        with torch.device(self.setting.device):
            config = LlamaConfig(**self.shape, **SHARED)
            return AutoModelForCausalLM.from_config(config, dtype=self.setting.dtype).eval()

    @functools.cached_property
    def ours(self) -> fastlm.Generator:
        with torch.device("meta"):
            model = fastlm.Transformer(Config.from_dict(self.theirs.config.to_dict()))
        model.load_state_dict(our_parameters(self.theirs.model), assign=True)
        return fastlm.Generator(model, None, reuse_prefixes=False, speculate=False)

    @functools.cached_property
    def static_options(self) -> dict[str, Any]:
        """One cache for every call: at a new one's addresses, the CUDA graph would be recorded again."""
        from transformers import CompileConfig, StaticCache

        torch.compiler.reset()
        mode = "reduce-overhead" if self.setting.compiler == "inductor" else "default"
        config: Any = CompileConfig(dynamic=False, backend=self.setting.compiler, mode=mode)
        config._compile_all_devices = True
        cache = StaticCache(config=self.theirs.config, max_cache_len=PROMPT_TOKENS + self.new_tokens)
        return {"past_key_values": cache, "compile_config": config}

    def weight_bytes(self) -> int:
        """As fastlm holds and reads them."""
        modules = self.ours._engine.model.modules()
        return sum(each.operands()[0].data.nbytes for each in modules if isinstance(each, Projection))

    def generate_ours(self, prompts: Tensor, count: int, sample: bool) -> list[list[int]]:
        options: dict[str, Any] = {"top_p": TOP_P} if sample else {"temperature": 0.0}
        completions = self.ours.generate(prompts.tolist(), max_new_tokens=count, ignore_eos=True, **options)
        return [completion.token_ids for completion in completions]

    def generate_eager(self, prompts: Tensor, count: int, sample: bool, **options: Any) -> Tensor:
        if sample:
            options.update(top_p=TOP_P, top_k=0)  # it would add a top-k of 50
        mask = torch.ones_like(prompts)
        ids = self.theirs.generate(
            prompts, attention_mask=mask, max_new_tokens=count, do_sample=sample, **options
        )
        return ids[:, prompts.shape[1] :]

    def generate_compiled(self, prompts: Tensor, count: int, sample: bool) -> Tensor:
        self.static_options["past_key_values"].reset()
        return self.generate_eager(prompts, count, sample, **self.static_options)

    def contender(self, generate: Generate) -> Contender:
        def call(prompts: Tensor) -> None:
            if any(len(ids) != self.new_tokens for ids in generate(prompts, self.new_tokens, True)):
                raise RuntimeError(f"a sequence did not get its {self.new_tokens} new tokens")

        def evidence(prompts: Tensor) -> Tensor:
            """Rounding turns near ties, after which greedy texts part. So each greedy token's logit is taken
            from transformers' plain forward pass, as a share of the largest: right decoding gives ones."""
            count = min(CHECKED_TOKENS, self.new_tokens)
            ids = torch.as_tensor(generate(prompts, count, False), device=prompts.device)
            with torch.no_grad():
                logits = self.theirs(torch.cat((prompts, ids), 1)).logits[:, -count - 1 : -1].float()
            generate(prompts, 2, True)  # so that sampling, too, is compiled and its back end seen
            return logits.gather(-1, ids[..., None]) / logits.amax(-1, keepdim=True)

        return Contender(call, evidence=evidence)


def decode_case(
    setting: Setting,
    name: str,
    shape: dict[str, Any],
    batch: int,
    new_tokens: int,
    prompt_tokens: int = PROMPT_TOKENS,
) -> Case:
    batch, new_tokens = setting.size(batch, 2), setting.size(new_tokens, 4)
    shape = TINY if setting.tiny else shape
    models = Models(setting, shape, new_tokens)
    contenders = setting.ours(models.contender(models.generate_ours))
    # cuDNN would build a plan for each new length of the growing cache, which takes far longer than a step.
    without_cudnn = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    eager = models.contender(models.generate_eager)
    contenders["transformers"] = replace(eager, context=lambda: sdpa_kernel(without_cudnn))
    if setting.compile and setting.table == "gpu":
        contenders["compiled"] = models.contender(models.generate_compiled)
    return Case(
        f"generate {name} {batch}x{new_tokens} wall/token",
        setting.dtype,
        lambda: (torch.randint(shape["vocab_size"], (batch, prompt_tokens), device=setting.device),),
        contenders,
        setting.streaming,
        lambda _: new_tokens * models.weight_bytes(),
        clock=Clock.WALL,
        steps=new_tokens,
        input_sets=8,  # more than there are calls, so that no prompt is met again
        tolerance=1e-3 if setting.dtype == torch.float32 else 5e-2,
        seconds=400,
        gigabytes=10,
    )


def corner_case(draw: Draw) -> Case:
    """A Llama of any shape, with prompts of any length."""
    head_size, kv_heads, layers = 2 * draw.size(64, 4), draw.size(4), draw.size(8)
    heads = kv_heads * draw.size(4)
    width = heads * head_size
    shape = {
        "vocab_size": draw.size(100_000, 100),
        "hidden_size": width,
        "intermediate_size": draw.size(4 * width, width),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }
    tokens = min(3_000, 2e9 / (layers * width * width), 1e8 / shape["vocab_size"])
    prompt_tokens = draw.size(tokens)
    batch = draw.size(min(100, tokens / (prompt_tokens + CHECKED_TOKENS)))
    new_tokens = draw.size(min(200, 4e6 / (batch * shape["vocab_size"]), 2e8 / (layers * width * width)))
    name = f"{layers}x{width}, {heads} heads, {shape['vocab_size']} ids, after {prompt_tokens},"
    case = decode_case(draw.setting, name, shape, batch, new_tokens, prompt_tokens)
    return replace(case, limit=None, group="generate")


def corners_table(setting: Setting) -> Iterator[Case]:
    if importlib.util.find_spec("transformers"):
        for index in range(setting.size(CORNERS, 1)):
            yield corner_case(Draw(setting, f"generate {index}"))


def cpu_table(setting: Setting) -> Iterator[Case]:
    for batch in (1, 16) if setting.dtype == torch.bfloat16 else (1,):
        yield decode_case(setting, "SmolLM2-135M", SMOLLM2_135M, batch, 48)


def gpu_table(setting: Setting) -> Iterator[Case]:
    for batch in (1, 16):
        yield decode_case(setting, "Llama-3.2-1B", LLAMA_3_2_1B, batch, 128)
