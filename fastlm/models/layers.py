"""The parts of a Transformer. A layer is four projections and one attention, each a single operation."""

import torch
from torch import Tensor, nn
from torch.nn import functional

import fastlm
from fastlm.models.config import Config
from fastlm.models.layouts import Layout
from fastlm.ops.linear import PackedWeight, fused_linear, pack
from fastlm.options import NormOptions

Operands = tuple[Tensor | PackedWeight, Tensor | None, NormOptions | None]


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


class Norm(nn.Module):
    """Layer norm or RMS norm, as the config says."""

    def __init__(self, config: Config, width: int) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.center = config.layer_norm
        self.weight = parameter(width)
        self.bias = parameter(width) if config.layer_norm else None

    def options(self) -> NormOptions:
        return NormOptions(self.weight, self.bias, self.eps, self.center)

    def forward(self, x: Tensor) -> Tensor:
        if self.center:
            return fastlm.layer_norm(x, self.weight, self.bias, self.eps)
        return fastlm.rms_norm(x, self.weight, self.eps)


class Projection(nn.Module):
    """activation(norm(x) @ weight.T + bias) + residual. A gated weight is the gate's rows, then up's."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        bias: bool,
        norm: Norm | None = None,
        activation: str = "identity",
        gated: bool = False,
    ) -> None:
        super().__init__()
        rows = 2 * outputs if gated else outputs
        self.weight = parameter(rows, inputs)
        self.bias = parameter(rows) if bias else None
        self.norm = norm
        self.activation = activation
        self.gated = gated
        self._packed: Operands | None = None

    def operands(self) -> Operands:
        return self._packed or (self.weight, self.bias, self.norm.options() if self.norm else None)

    def pack(self) -> None:
        """Gives up the weight parameter for the layout that decodes fastest. There is no way back."""
        _, bias, norm = self.operands()
        self._packed = (pack(self.weight.detach(), self.gated), bias, norm)
        del self.weight

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        weight, bias, norm = self._packed or self.operands()
        return fused_linear(
            x, weight, bias, norm=norm, activation=self.activation, gated=self.gated, residual=residual
        )


class Layer(nn.Module):
    """Attention and then an MLP, each after a norm and around a residual connection."""

    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        width = config.width
        window = config.windows[index] if config.windows else None
        self.config = config
        self.index = index
        self.window = None if window is None else (window - 1, 0)
        self.head_counts = [config.heads, config.kv_heads, config.kv_heads]
        qkv_width = sum(self.head_counts) * config.head_size
        self.qkv = Projection(width, qkv_width, bias=config.qkv_bias, norm=Norm(config, width))
        self.q_norm = Norm(config, config.head_size) if config.qk_norm else None
        self.k_norm = Norm(config, config.head_size) if config.qk_norm else None
        self.output = Projection(config.heads * config.head_size, width, bias=config.output_bias)
        self.up = Projection(
            width,
            config.mlp_width,
            bias=config.mlp_bias,
            norm=Norm(config, width),
            activation=config.activation,
            gated=config.gated,
        )
        self.down = Projection(config.mlp_width, width, bias=config.mlp_bias)

    def forward(self, hidden: Tensor, layout: Layout) -> Tensor:
        """[tokens, width] to the same."""
        return self.finish(hidden, self.attend(hidden, layout))

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        """All that follows attention. It treats each token alone."""
        if self.training and (dropout_p := self.config.residual_dropout):
            hidden = hidden + functional.dropout(self.output(attended), dropout_p)
            return hidden + functional.dropout(self.down(self.up(hidden)), dropout_p)
        hidden = self.output(attended, hidden)
        return self.down(self.up(hidden), hidden)

    def attend(self, hidden: Tensor, layout: Layout) -> Tensor:
        """[tokens, heads * head size], before the output projection."""
        config = self.config
        tokens = hidden.shape[0]
        heads = self.qkv(hidden).view(layout.batch, tokens // layout.batch, -1, config.head_size)
        q, k, v = heads.transpose(1, 2).split_with_sizes(self.head_counts, 1)
        if self.q_norm is not None and self.k_norm is not None:
            q = self.q_norm(q.transpose(1, 2)).transpose(1, 2)
            k = self.k_norm(k.transpose(1, 2)).transpose(1, 2)
        dropout_p = config.attention_dropout if self.training else 0.0
        attended = layout.attend(self.index, q, k, v, self.window, dropout_p)
        return attended.transpose(1, 2).reshape(tokens, -1)
