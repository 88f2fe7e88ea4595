"""The shape of a model, read from a Hugging Face config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastlm.models.settings import Settings

# model_type: the class that transformers saves the language model as.
ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
DEFAULT_CONTEXTS = {"llama": 2048, "mistral": 131072, "qwen2": 32768, "qwen3": 32768}

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}

# Options that change the maths in a way that is not implemented, each with the value that changes nothing.
NEUTRAL_VALUES: dict[str, Any] = {
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "compression_config": None,
    "dual_chunk_attention_config": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "logit_scale": 1,
    "logits_scaling": 1,
    "no_rope_layers": None,
    "partial_rotary_factor": 1,
    "pruned_heads": {},
    "quantization": None,
    "quantization_config": None,
    "query_pre_attn_scalar": None,
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "use_bidirectional_attention": False,
    "use_mrope": False,
}

# rope_type: the keys that it reads beside ROPE_KEYS.
ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}
ROPE_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings")


@dataclass(frozen=True)
class RotaryConfig:
    """Frequencies are theta ** (-2i / head size), slowed by `factor`.

    With an `original_context` (Llama 3), only those that turn fewer than `low_turns` times within it are
    slowed in full, and those that turn more than `high_turns` times are left alone.
    """

    theta: float = 10000.0
    factor: float = 1.0
    original_context: int | None = None
    low_turns: float = 1.0
    high_turns: float = 4.0


@dataclass(frozen=True, kw_only=True)
class Config:
    """A decoder-only transformer. The defaults are Llama's.

    Example:
        config = Config.from_dict(json.loads(Path("config.json").read_bytes()))
    """

    model_type: str = "llama"
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    rotary: RotaryConfig | None = RotaryConfig()  # None is learned positions
    windows: tuple[int | None, ...] = ()  # by layer, the keys that a query sees, its own included
    activation: str = "silu"
    gated: bool = True
    layer_norm: bool = False  # False is RMS norm
    norm_eps: float = 1e-6
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    tied: bool = False
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    init_std: float = 0.02
    bos_token_ids: tuple[int, ...] = ()
    eos_token_ids: tuple[int, ...] = ()

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Config":
        """Reads a config as transformers 4 or 5 writes it. ValueError names what is not supported."""
        settings = Settings(values, "config.json")
        model_type = settings.choice("model_type", ARCHITECTURES)
        _refuse_unsupported(settings, model_type)
        family = _gpt2_fields(settings) if model_type == "gpt2" else _llama_fields(settings, model_type)
        return cls(
            model_type=model_type,
            vocab_size=settings.integer("vocab_size"),
            tied=settings.flag("tie_word_embeddings", model_type == "gpt2"),
            init_std=settings.number("initializer_range", 0.02, positive=False),
            bos_token_ids=settings.token_ids("bos_token_id"),
            eos_token_ids=settings.token_ids("eos_token_id"),
            **family,
        )


def _refuse_unsupported(settings: Settings, model_type: str) -> None:
    architecture = ARCHITECTURES[model_type]
    if settings.get("architectures", []) not in ([], [architecture]):
        raise settings.error("architectures", f"[{architecture!r}]")
    if settings.section("auto_map").get("AutoModelForCausalLM"):
        raise settings.error("auto_map", "no model of the checkpoint's own, whose code fastlm never runs")
    _require_neutral(settings)


def _require_neutral(settings: Settings) -> None:
    for key, neutral in NEUTRAL_VALUES.items():
        if settings.get(key, neutral) != neutral:
            expected = "none" if neutral is None else str(neutral).lower()
            raise settings.error(key, f"{expected}, as fastlm does not support this option")


def _gpt2_fields(settings: Settings) -> dict[str, Any]:
    width = settings.integer("n_embd")
    heads = settings.integer("n_head")
    if width % heads:
        raise settings.error("n_head", f"a divisor of n_embd ({width})")
    return {
        "width": width,
        "mlp_width": settings.integer("n_inner", 4 * width),
        "layers": settings.integer("n_layer"),
        "heads": heads,
        "kv_heads": heads,
        "head_size": width // heads,
        "context": settings.integer("n_positions", 1024),
        "rotary": None,
        "activation": ACTIVATIONS[settings.choice("activation_function", ACTIVATIONS, "gelu_new")],
        "gated": False,
        "layer_norm": True,
        "norm_eps": settings.number("layer_norm_epsilon", 1e-5),
        "qkv_bias": True,
        "output_bias": True,
        "mlp_bias": True,
        "embedding_dropout": settings.probability("embd_pdrop", 0.1),
        "attention_dropout": settings.probability("attn_pdrop", 0.1),
        "residual_dropout": settings.probability("resid_pdrop", 0.1),
    }


def _llama_fields(settings: Settings, model_type: str) -> dict[str, Any]:
    width = settings.integer("hidden_size")
    heads = settings.integer("num_attention_heads")
    kv_heads = settings.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        raise settings.error("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    head_size = settings.integer("head_dim", 128 if model_type == "qwen3" else width // heads)
    if head_size % 2:
        raise ValueError(f"config.json: head_dim is {head_size}; expected an even size for rotary positions")
    layers = settings.integer("num_hidden_layers")
    context = settings.integer("max_position_embeddings", DEFAULT_CONTEXTS[model_type])
    attention_bias = model_type in ("llama", "qwen3") and settings.flag("attention_bias", False)
    return {
        "width": width,
        "mlp_width": settings.integer("intermediate_size"),
        "layers": layers,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_size": head_size,
        "context": context,
        "rotary": _rotary(settings, context),
        "windows": _windows(settings, model_type, layers),
        "activation": ACTIVATIONS[settings.choice("hidden_act", ACTIVATIONS, "silu")],
        "norm_eps": settings.number("rms_norm_eps", 1e-6),
        "qk_norm": model_type == "qwen3",
        "qkv_bias": attention_bias or model_type == "qwen2",
        "output_bias": attention_bias,
        "mlp_bias": model_type == "llama" and settings.flag("mlp_bias", False),
        "attention_dropout": settings.probability("attention_dropout", 0.0),
    }


def _rotary(settings: Settings, context: int) -> RotaryConfig:
    # transformers 4 writes rope_theta and rope_scaling; 5 joins them in rope_parameters.
    rope = settings.section("rope_scaling" if settings.get("rope_scaling") else "rope_parameters")
    rope_type = rope.choice("rope_type" if rope.get("rope_type") else "type", ROPE_TYPES, "default")
    _require_neutral(rope)
    for key in rope.values:
        if key not in ROPE_KEYS + ROPE_TYPES[rope_type] and rope.get(key) is not None:
            raise rope.error(key, f"no such option with the rope_type {rope_type!r}")
    theta = rope.number("rope_theta", settings.number("rope_theta", 10000.0))
    if rope_type == "default":
        return RotaryConfig(theta)
    if rope_type == "linear":
        return RotaryConfig(theta, rope.number("factor"))
    low_turns = rope.number("low_freq_factor")
    high_turns = rope.number("high_freq_factor")
    if high_turns <= low_turns:
        raise rope.error("high_freq_factor", f"more than low_freq_factor ({low_turns})")
    original_context = rope.integer("original_max_position_embeddings", context)
    return RotaryConfig(theta, rope.number("factor"), original_context, low_turns, high_turns)


def _windows(settings: Settings, model_type: str, layers: int) -> tuple[int | None, ...]:
    if model_type == "llama":
        if settings.get("sliding_window") is not None:
            raise settings.error("sliding_window", "none in a llama model")
        return ()
    is_qwen = model_type != "mistral"
    # Left out, the window is 4096; null is no window.
    is_null = settings.values.get("sliding_window", 4096) is None
    if is_null or (is_qwen and not settings.flag("use_sliding_window", False)):
        window = None
    else:
        window = settings.integer("sliding_window", 4096)
    first = settings.integer("max_window_layers", 28, least=0) if is_qwen else 0
    full, sliding = "full_attention", "sliding_attention"
    kinds = settings.get("layer_types", [full if layer < first else sliding for layer in range(layers)])
    if (
        not isinstance(kinds, list)
        or len(kinds) != layers
        or any(kind not in (full, sliding) for kind in kinds)
    ):
        raise settings.error("layer_types", f"{full} or {sliding} for each of the {layers} layers")
    return tuple(window if kind == sliding else None for kind in kinds)
