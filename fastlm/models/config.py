"""The shape of a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fastlm.models.config_json import (
    ARCHITECTURES,
    GPT2_STRUCTURE,
    MAX_LAYERS,
    SAVED_ACTIVATIONS,
    read_fields,
    spell,
)
from fastlm.models.rotary_config import RotaryConfig
from fastlm.models.settings import MAX_SIZE, Settings

POSITIONS = ("learned", "sinusoidal", "rotary")
DROPOUTS = ("embedding_dropout", "attention_dropout", "residual_dropout")
_USUAL_ROTARY = RotaryConfig()


@dataclass(frozen=True, kw_only=True)
class Config:
    """A decoder-only transformer. The defaults are Llama's.

    Every Config can be saved: fields that a checkpoint of its `model_type` cannot hold raise ValueError here.

    Example:
        config = Config.create(vocab_size=8192, width=256, layers=4, heads=4, context=512)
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
    rotary: RotaryConfig | None = _USUAL_ROTARY  # None adds a table of positions to the embeddings
    sinusoidal: bool = False  # that table is fixed, not learned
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
    pad_token_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        _check_fields(self)
        _check_savable(self)

    @classmethod
    def create(
        cls,
        *,
        vocab_size: int,
        width: int,
        layers: int,
        heads: int,
        context: int,
        positions: Literal["learned", "sinusoidal", "rotary"] = "rotary",
        dropout: float = 0.0,
        **fields: Any,
    ) -> "Config":
        """A Llama with rotary positions, or a GPT-2 with the others. `fields` override any field of Config.

        The embedding is tied to the head. `dropout` acts on embeddings, attention weights and residuals.
        """
        given = Settings(dict(width=width, heads=heads, positions=positions, dropout=dropout), "Config")
        given.integer("width")
        if width % given.integer("heads") and "head_size" not in fields:
            raise given.error("heads", f"a divisor of width ({width})")
        if given.choice("positions", POSITIONS) == "rotary":
            # Three matrices of 8/3 the width hold as much as GPT-2's two of 4 times the width.
            defaults: dict[str, Any] = {"mlp_width": 64 * -(-width // 24)}
        else:
            defaults = GPT2_STRUCTURE | {
                "model_type": "gpt2",
                "mlp_width": 4 * width,
                "sinusoidal": positions == "sinusoidal",
                "activation": "gelu_tanh",
                "norm_eps": 1e-5,
            }
        defaults |= {"kv_heads": heads, "head_size": width // heads, "tied": True}
        defaults |= dict.fromkeys(DROPOUTS, given.probability("dropout"))
        return cls(
            vocab_size=vocab_size,
            width=width,
            layers=layers,
            heads=heads,
            context=context,
            **defaults | fields,
        )

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Config":
        """Reads a config as transformers 4 or 5 writes it. ValueError names what is not supported."""
        return cls(**read_fields(values))

    def to_dict(self) -> dict[str, Any]:
        """The config.json that transformers 4 and 5, and `from_dict`, read as this model."""
        return spell(self, self.model_type)


def _check_fields(config: Config) -> None:
    fields = Settings(vars(config), "Config")
    fields.choice("model_type", ARCHITECTURES)
    fields.choice("activation", SAVED_ACTIVATIONS)
    fields.integer("layers", most=MAX_LAYERS)
    fields.number("norm_eps")
    fields.number("init_std", positive=False)
    for name, kind in Config.__annotations__.items():
        value = getattr(config, name)
        if kind is int:
            fields.integer(name)
        elif kind is bool:
            fields.flag(name)
        elif name in DROPOUTS:
            fields.probability(name)
        elif name.endswith("token_ids") and value != fields.token_ids(name):
            raise fields.error(name, "a tuple of token ids")
    fields.integer("head_size", most=MAX_SIZE // config.heads)
    if config.heads % config.kv_heads:
        raise fields.error("kv_heads", f"a divisor of heads ({config.heads})")
    if not isinstance(config.rotary, RotaryConfig | None):
        raise fields.error("rotary", "a RotaryConfig or None")
    if config.rotary and config.head_size % 2:
        raise fields.error("head_size", "an even size for rotary positions")
    if (
        not isinstance(config.windows, tuple)
        or len(config.windows) not in (0, config.layers)
        or not all(size is None or (type(size) is int and 0 < size <= MAX_SIZE) for size in config.windows)
    ):
        raise fields.error("windows", f"a tuple with a size or None for each of the {config.layers} layers")


def _check_savable(config: Config) -> None:
    lost = _lost_fields(config, config.model_type)
    if not lost:
        return
    name, needed = next(iter(lost.items()))
    fitting = [model_type for model_type in ARCHITECTURES if not _lost_fields(config, model_type)]
    advice = f"use model_type={fitting[0]!r}" if fitting else "no other model_type fits this config either"
    raise ValueError(
        f"Config: {name} is {getattr(config, name)!r}, but Hugging Face's {config.model_type} needs "
        f"{needed}, so the model could not be saved; {advice}"
    )


def _lost_fields(config: Config, model_type: str) -> dict[str, str]:
    """The fields that do not survive saving as this type and reading again, each with what would."""
    if model_type in ("gpt2", "llama") and config.width % config.heads:
        return {"heads": "a divisor of width"}
    if model_type != "gpt2" and config.head_size % 2:
        return {"head_size": "an even size"}
    read_back = read_fields(spell(config, model_type))
    lost = {}
    for name, value in vars(config).items():
        found: Any = read_back.get(name, getattr(Config, name, None))
        if name != "model_type" and found != value and (name != "windows" or any(found) or any(value)):
            lost[name] = repr(found)
    return lost
