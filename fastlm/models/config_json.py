"""Reads and writes a Config's fields as each family's config.json spells them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fastlm.models.rotary_config import RotaryConfig
from fastlm.models.settings import Settings

if TYPE_CHECKING:
    from fastlm.models.config import Config

# model_type: the class that transformers saves the language model as.
ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
DEFAULT_CONTEXTS = {"llama": 2048, "mistral": 131072, "qwen2": 32768, "qwen3": 32768}
MAX_LAYERS = 4096  # layers are built before their weights are looked for, so a false count must end soon
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
FULL, SLIDING = "full_attention", "sliding_attention"
# The section of config.json for what only training sees and transformers has no key for.
OWN_SECTION = "fastlm"

# The fields in which GPT-2 differs from Config's defaults, whatever its config.json says.
GPT2_STRUCTURE: dict[str, Any] = {
    "rotary": None,
    "gated": False,
    "layer_norm": True,
    "qkv_bias": True,
    "output_bias": True,
    "mlp_bias": True,
}

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
SAVED_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_new", "relu": "relu"}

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


def spell(config: "Config", model_type: str) -> dict[str, Any]:
    values: dict[str, Any] = {
        "model_type": model_type,
        "architectures": [ARCHITECTURES[model_type]],
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": config.tied,
        "initializer_range": float(config.init_std),
    }
    for key in TOKEN_IDS:
        ids = getattr(config, f"{key}s")
        values[key] = ids[0] if len(ids) == 1 else list(ids) or None
    if model_type == "gpt2":
        values |= _spell_gpt2(config)
        own: dict[str, Any] = {"sinusoidal": config.sinusoidal}
    else:
        values |= _spell_llama(config, model_type)
        own = {"embedding_dropout": config.embedding_dropout, "residual_dropout": config.residual_dropout}
    return values | ({OWN_SECTION: own} if any(own.values()) else {})


def _spell_gpt2(config: "Config") -> dict[str, Any]:
    return {
        "n_embd": config.width,
        "n_inner": config.mlp_width,
        "n_layer": config.layers,
        "n_head": config.heads,
        "n_positions": config.context,
        "activation_function": SAVED_ACTIVATIONS[config.activation],
        "layer_norm_epsilon": float(config.norm_eps),
        "embd_pdrop": float(config.embedding_dropout),
        "attn_pdrop": float(config.attention_dropout),
        "resid_pdrop": float(config.residual_dropout),
    }


def _spell_llama(config: "Config", model_type: str) -> dict[str, Any]:
    values: dict[str, Any] = {
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "max_position_embeddings": config.context,
        "hidden_act": SAVED_ACTIVATIONS[config.activation],
        "rms_norm_eps": float(config.norm_eps),
        "attention_dropout": float(config.attention_dropout),
        **_spell_rotary(config.rotary or RotaryConfig()),
    }
    if model_type in ("llama", "qwen3"):
        values["attention_bias"] = config.qkv_bias
    if model_type == "llama":
        return values | {"mlp_bias": config.mlp_bias}
    window = values["sliding_window"] = next(filter(None, config.windows), None)
    if model_type != "mistral":
        values |= {"use_sliding_window": window is not None, "max_window_layers": 0}
    if window and None in config.windows:
        values["layer_types"] = [SLIDING if size else FULL for size in config.windows]
    return values


def _spell_rotary(rotary: RotaryConfig) -> dict[str, Any]:
    values: dict[str, Any] = {"rope_theta": float(rotary.theta)}
    if rotary.original_context is not None:
        values["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": float(rotary.factor),
            "low_freq_factor": float(rotary.low_turns),
            "high_freq_factor": float(rotary.high_turns),
            "original_max_position_embeddings": rotary.original_context,
        }
    elif rotary.factor != 1:
        values["rope_scaling"] = {"rope_type": "linear", "factor": float(rotary.factor)}
    return values


def read_fields(values: Mapping[str, Any]) -> dict[str, Any]:
    settings = Settings(values, "config.json")
    model_type = settings.choice("model_type", ARCHITECTURES)
    _refuse_unsupported(settings, model_type)
    return {
        "model_type": model_type,
        **(_gpt2_fields(settings) if model_type == "gpt2" else _llama_fields(settings, model_type)),
        "vocab_size": settings.integer("vocab_size"),
        "tied": settings.flag("tie_word_embeddings", model_type == "gpt2"),
        "init_std": settings.number("initializer_range", 0.02, positive=False),
        **{f"{key}s": settings.token_ids(key) for key in TOKEN_IDS},
    }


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
        "layers": settings.integer("n_layer", most=MAX_LAYERS),
        "heads": heads,
        "kv_heads": heads,
        "head_size": width // heads,
        "context": settings.integer("n_positions", 1024),
        **GPT2_STRUCTURE,
        "sinusoidal": settings.section(OWN_SECTION).flag("sinusoidal", False),
        "activation": ACTIVATIONS[settings.choice("activation_function", ACTIVATIONS, "gelu_new")],
        "norm_eps": settings.number("layer_norm_epsilon", 1e-5),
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
    layers = settings.integer("num_hidden_layers", most=MAX_LAYERS)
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
        "embedding_dropout": settings.section(OWN_SECTION).probability("embedding_dropout", 0.0),
        "residual_dropout": settings.section(OWN_SECTION).probability("residual_dropout", 0.0),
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
    kinds = settings.get("layer_types", [FULL if layer < first else SLIDING for layer in range(layers)])
    if (
        not isinstance(kinds, list)
        or len(kinds) != layers
        or any(kind not in (FULL, SLIDING) for kind in kinds)
    ):
        raise settings.error("layer_types", f"{FULL} or {SLIDING} for each of the {layers} layers")
    return tuple(window if kind == SLIDING else None for kind in kinds)
