"""Random changes to images, for whole batches on the device."""

import math
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import grid_sample

from streamrun.components.encoders.images import Sides, height_and_width
from streamrun.graph import MISSING, Images, Mistake, NonNegative, Port, Probability, Spec

__all__ = ["Augment"]

Pixels = Annotated[Tensor, Port("float", "channels height width")]
PixelLabels = Annotated[Tensor | None, Port("int", "height width")]


class Moved(NamedTuple):
    images: Tensor
    labels: Tensor


class Augment(nn.Module):
    """Flips, moves and warps each training image by a draw of its own. Outside training, only `crop` has an effect.

    Classes for each pixel, wired to `labels`, move with their image and come out as `NAME.labels`.

    flip: The chance of a flip from left to right.
    flip_vertical: The chance of a flip from top to bottom.
    shift: Moves by up to so many whole pixels along each axis.
    rotate: Turns by up to so many degrees either way.
    scale: Grows or shrinks by up to this share.
    shear: Slants by up to so many degrees.
    crop: The height and width of a window: at a random place in training, and otherwise at the centre.
    fill: The value of what comes into view.
    """

    adjustable = ("crop",)

    def __init__(
        self,
        x: Spec,
        *,
        flip: Probability = 0.0,
        flip_vertical: Probability = 0.0,
        shift: NonNegative = 0,
        rotate: Annotated[float, Field(ge=0, le=180)] = 0.0,
        scale: Annotated[float, Field(ge=0, lt=1)] = 0.0,
        shear: Annotated[float, Field(ge=0, lt=90)] = 0.0,
        crop: Sides | None = None,
        fill: float = 0.0,
    ) -> None:
        super().__init__()
        sides, self.prepared_for = x.item_shape[1:], x.prepared_for
        self.height, self.width = height_and_width(crop) if crop else sides
        self.spare = (sides[0] - self.height, sides[1] - self.width)
        if min(self.spare) < 0:
            raise Mistake(f"'crop' is larger than the images, which are {sides[0]} x {sides[1]}.")
        self.warps = bool(rotate or scale or shear)
        if not (flip or flip_vertical or shift or self.warps or any(self.spare)):
            raise Mistake("has no effect. Set flip, flip_vertical, shift, rotate, scale, shear or crop.")
        if fill and not (shift or self.warps):
            raise Mistake("'fill' has no effect without shift, rotate, scale or shear.")
        self.flip, self.flip_vertical, self.shift, self.fill = flip, flip_vertical, shift, fill
        self.limits = (math.radians(rotate), scale, math.radians(shear))

    def forward(self, x: Pixels, labels: PixelLabels = None) -> Images | Moved:
        if not self.training:
            top, left = (spare // 2 for spare in self.spare)
            window = (..., slice(top, top + self.height), slice(left, left + self.width))
            return x[window] if labels is None else Moved(x[window], labels[window])
        grid = self._draw(x)
        moved = _sampled(x, grid, "bilinear" if self.warps else "nearest", self.fill)
        if labels is None:
            return moved
        return Moved(moved, _sampled(labels[:, None], grid, "nearest", MISSING)[:, 0].to(labels.dtype))

    def describe(self, spec: Spec) -> Spec:
        return spec.but(prepared_for=self.prepared_for)

    def _draw(self, x: Tensor) -> Tensor:
        """Where each pixel comes from. It has no matrix product, which mixed precision would round to bfloat16."""
        rows, _, height, width = x.shape
        flip, flip_vertical, crop_y, crop_x, shift_y, shift_x, *signed = torch.rand(9, rows, 1, 1, device=x.device)
        ys, xs = (torch.arange(side, device=x.device) - (side - 1) / 2 for side in (self.height, self.width))
        xs = xs * (1 - 2 * (flip < self.flip))
        ys = ys[:, None] * (1 - 2 * (flip_vertical < self.flip_vertical))
        from_y, from_x = (
            _whole_pixels(crop, spare) + _whole_pixels(shift, 2 * self.shift)
            for crop, shift, spare in zip((crop_y, crop_x), (shift_y, shift_x), self.spare, strict=True)
        )
        angle, growth, slant = ((2 * u - 1) * most for u, most in zip(signed, self.limits, strict=True))
        cos, sin, tan = angle.cos() / (1 + growth), angle.sin() / (1 + growth), slant.tan()
        from_x = (cos * xs + from_x) * (2 / width) + (cos * tan - sin) * ys * (2 / width)
        from_y = (sin * xs + from_y) * (2 / height) + (sin * tan + cos) * ys * (2 / height)
        return torch.stack([from_x, from_y], 1).permute(0, 2, 3, 1)


def _whole_pixels(uniform: Tensor, span: int) -> Tensor:
    """One of `span` + 1 offsets a pixel apart, centred on 0."""
    return (uniform * (span + 1)).floor() - span / 2


def _sampled(x: Tensor, grid: Tensor, mode: str, fill: float) -> Tensor:
    if not fill:
        return grid_sample(x.float(), grid, mode, align_corners=False)
    return grid_sample(x.float() - fill, grid, mode, align_corners=False) + fill
