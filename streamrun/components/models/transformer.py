"""Self-attention layers."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from streamrun.components.models.layers import Dropout, RealSteps
from streamrun.graph import Count, Mistake, Padded, Probability, Spec, Steps
from streamrun.graph.kernels import linear
from streamrun.graph.tracing import on_cpu

__all__ = ["Transformer"]


class Transformer(nn.Module):
    """torch's encoder layers with the norm first, and a last norm. The output is as wide as the input.

    hidden: The width inside the feed-forward part. By default four times that of the input.
    causal: Each step sees only itself and the steps before it.
    positions: `rotary` turns queries and keys by their position. `sinusoidal` adds waves to the input, which it first
      scales by the root of its width.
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
        if x.width % (unit := heads * (1 + (positions == "rotary"))):
            raise Mistake(f"with {heads} heads, the input's width must be a multiple of {unit}, and it is {x.width}.")
        self.heads, self.causal, self.positions = heads, causal, positions
        options = (x.width, heads, hidden or 4 * x.width, dropout, activation)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(*options, batch_first=True, norm_first=True) for _ in range(layers)
        )
        self.norm, self.dropout = nn.LayerNorm(x.width), Dropout(dropout)

    def forward(self, x: Steps) -> Padded:
        """The layers' own forward has no place for rotary positions, and spends its time on padding and dropout."""
        values, steps, turns = x.values, RealSteps(x), None
        _, time, width = values.shape
        if self.positions == "sinusoidal":
            waves = torch.view_as_real(_turns(time, width + width % 2, values.device)).flip(2).flatten(1)
            values = values * width**0.5 + waves[:, :width]
        elif self.positions == "rotary":
            turns = _turns(time, width // self.heads, values.device)[:, None]
        # Padding comes last, so no causal step sees it. An empty row attends to one step, for a softmax needs one.
        seen = None if self.causal else Padded(values, x.lengths.clamp(min=1)).mask[:, None, None]
        rows = steps.packed(values)
        for layer in self.layers:
            assert isinstance(layer, nn.TransformerEncoderLayer)
            attention = layer.self_attn
            projected = linear(layer.norm1(rows), attention.in_proj_weight, attention.in_proj_bias)
            mixed = steps.packed(self._attend(steps.padded(projected), seen, turns))
            rows = rows + self.dropout(linear(mixed, attention.out_proj.weight, attention.out_proj.bias))
            inner = layer.activation(linear(layer.norm2(rows), layer.linear1.weight, layer.linear1.bias))
            rows = rows + self.dropout(linear(self.dropout(inner), layer.linear2.weight, layer.linear2.bias))
        return Padded(steps.padded(self.norm(rows)), x.lengths)

    def _attend(self, projected: Tensor, seen: Tensor | None, turns: Tensor | None) -> Tensor:
        query, key, value = projected.unflatten(2, (3, self.heads, -1)).unbind(2)
        if turns is not None:
            query, key = _turned(query, turns), _turned(key, turns)
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        dropout = self.dropout.p * self.training
        if dropout and on_cpu(query):  # torch's fused kernel has no dropout there, and its other way is slow
            time = key.shape[2]
            seen = torch.ones(time, time, dtype=torch.bool).tril() if seen is None else seen
            scores = (query * query.shape[3] ** -0.5) @ key.mT + torch.where(seen, 0.0, -torch.inf)
            mixed = self.dropout(scores.softmax(3)) @ value
        else:
            mixed = nn.functional.scaled_dot_product_attention(query, key, value, seen, dropout, self.causal)
        return mixed.transpose(1, 2).flatten(2)


def _turns(time: int, width: int, device: torch.device) -> Tensor:
    """A complex number of length 1 for each position and each pair of features."""
    rates = (torch.arange(0, width, 2, device=device) * (-math.log(10_000) / width)).exp()
    angles = torch.arange(time, device=device)[:, None] * rates
    return torch.complex(angles.cos(), angles.sin())


def _turned(x: Tensor, turns: Tensor) -> Tensor:
    return torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turns).flatten(-2).to(x.dtype)
