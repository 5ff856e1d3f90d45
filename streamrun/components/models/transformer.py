"""Self-attention layers."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from streamrun.components.models.layers import ACTIVATIONS, Dropout, FunctionalLinear, RealSteps, dropout
from streamrun.graph import Count, Mistake, Padded, Probability, Spec, Steps
from streamrun.graph.tracing import on_cpu

__all__ = ["Transformer"]


class Transformer(nn.Module):
    """Transformer encoder layers with the norm first, and a final norm. The output is as wide as the input.

    The weights have the names and shapes of those of `torch.nn.TransformerEncoder`.

    hidden: The width inside the feed-forward part. By default four times that of the input.
    causal: Each step sees only itself and the steps before it.
    positions: `rotary` rotates queries and keys by their position. `sinusoidal` scales the input by the square root of
      its width, and adds sines and cosines of the position.
    """

    def __init__(
        self,
        x: Spec,
        *,
        layers: Count = 2,
        heads: Count = 4,
        hidden: Count | None = None,
        causal: bool = False,
        positions: Literal["rotary", "sinusoidal", "none"] = "rotary",
        activation: Literal["relu", "gelu"] = "relu",
        dropout: Probability = 0.0,
    ) -> None:
        super().__init__()
        unit = 2 * heads if positions == "rotary" else heads
        if x.width % unit:
            raise Mistake(f"with {heads} heads, the input's width must be a multiple of {unit}, and it is {x.width}.")
        self.heads, self.causal, self.positions = heads, causal, positions
        self.layers = nn.ModuleList(
            EncoderLayer(x.width, heads, hidden or 4 * x.width, activation, dropout) for _ in range(layers)
        )
        self.norm = nn.LayerNorm(x.width)

    def forward(self, x: Steps) -> Padded:
        values = x.values
        _, time, width = values.shape
        rotations = None
        if self.positions == "sinusoidal":
            values = values * width**0.5 + _sinusoids(time, width, values.device)
        elif self.positions == "rotary":
            rotations = _rotations(time, width // self.heads, values.device)[:, None]
        # Padding comes last, so no causal step sees it. An empty row attends to one step, since a softmax needs one.
        mask = None if self.causal else Padded(values, x.lengths.clamp(min=1)).mask[:, None, None]
        steps = RealSteps(x)
        rows = steps.packed(values)
        for layer in self.layers:
            rows = layer(rows, steps, mask, rotations)
        return Padded(steps.padded(self.norm(rows)), x.lengths)


class EncoderLayer(nn.Module):
    """`nn.TransformerEncoderLayer` with the norm first, which also takes rotary positions and skips padding."""

    def __init__(self, width: int, heads: int, hidden: int, activation: str, dropout: float) -> None:
        super().__init__()
        self.self_attn = SelfAttention(width, heads, dropout)
        self.linear1 = nn.Linear(width, hidden)
        self.linear2 = nn.Linear(hidden, width)
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.activation = ACTIVATIONS[activation]()
        self.dropout = Dropout(dropout)

    def forward(self, rows: Tensor, steps: RealSteps, mask: Tensor | None, rotations: Tensor | None) -> Tensor:
        rows = rows + self.dropout(self.self_attn(self.norm1(rows), steps, mask, rotations))
        hidden = self.dropout(self.activation(self.linear1(self.norm2(rows))))
        return rows + self.dropout(self.linear2(hidden))


class SelfAttention(nn.Module):
    """Multi-head attention, with the weights and the initialisation of `nn.MultiheadAttention`."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.in_proj_weight = nn.Parameter(torch.empty(3 * width, width))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.in_proj = FunctionalLinear()
        self.out_proj = nn.Linear(width, width)
        nn.init.xavier_uniform_(self.in_proj_weight)
        nn.init.zeros_(self.out_proj.bias)

    def forward(self, rows: Tensor, steps: RealSteps, mask: Tensor | None, rotations: Tensor | None) -> Tensor:
        """`mask` is true at the steps that may be attended to. Without one, attention is causal."""
        projected = steps.padded(self.in_proj(rows, self.in_proj_weight, self.in_proj_bias))
        query, key, value = projected.unflatten(2, (3, self.heads, -1)).unbind(2)
        if rotations is not None:
            query, key = _rotated(query, rotations), _rotated(key, rotations)
        attended = self._attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), mask)
        return self.out_proj(steps.packed(attended.transpose(1, 2).flatten(2)))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        p = self.dropout if self.training else 0.0
        if p == 0 or not on_cpu(query):
            return nn.functional.scaled_dot_product_attention(query, key, value, mask, p, is_causal=mask is None)
        # On a CPU, torch's fused kernel has no dropout, and its fallback is slower than this.
        if mask is None:
            time = key.shape[2]
            mask = torch.ones(time, time, dtype=torch.bool).tril()
        scores = (query * query.shape[3] ** -0.5) @ key.mT + torch.where(mask, 0.0, -torch.inf)
        return dropout(scores.softmax(3), p, self.training) @ value


def _rotations(time: int, width: int, device: torch.device) -> Tensor:
    """A complex number of length 1 for each position and each pair of features."""
    rates = (torch.arange(0, width, 2, device=device) * (-math.log(10_000) / width)).exp()
    angles = torch.arange(time, device=device)[:, None] * rates
    return torch.complex(angles.cos(), angles.sin())


def _rotated(x: Tensor, rotations: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations).flatten(-2).to(x.dtype)


def _sinusoids(time: int, width: int, device: torch.device) -> Tensor:
    """For each position, a sine and a cosine in turn, at falling rates."""
    even_width = width + width % 2
    return torch.view_as_real(_rotations(time, even_width, device)).flip(2).flatten(1)[:, :width]
