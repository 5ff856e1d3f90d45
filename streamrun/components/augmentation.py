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
    """Flips, moves and warps each training image at random. Outside training, only `crop` has an effect.

    Classes for each pixel, wired to `labels`, move with their image and come out as `NAME.labels`.

    flip: The chance of a flip from left to right.
    flip_vertical: The chance of a flip from top to bottom.
    shift: Moves by up to so many whole pixels along each axis.
    rotate: Rotates by up to so many degrees either way.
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
        self.prepared_for = x.prepared_for
        _, height, width = x.item_shape
        self.height, self.width = height_and_width(crop) if crop else (height, width)
        self.spare_height, self.spare_width = height - self.height, width - self.width
        if self.spare_height < 0 or self.spare_width < 0:
            raise Mistake(f"'crop' is larger than the images, which are {height} x {width}.")
        self.warps = bool(rotate or scale or shear)
        if not (flip or flip_vertical or shift or self.warps or self.spare_height or self.spare_width):
            raise Mistake("has no effect. Set flip, flip_vertical, shift, rotate, scale, shear or crop.")
        if fill and not (shift or self.warps):
            raise Mistake("'fill' has no effect without shift, rotate, scale or shear.")
        self.flip, self.flip_vertical, self.shift, self.fill = flip, flip_vertical, shift, fill
        self.max_angle, self.max_growth, self.max_shear = math.radians(rotate), scale, math.radians(shear)

    def forward(self, x: Pixels, labels: PixelLabels = None) -> Images | Moved:
        if not self.training:
            top, left = self.spare_height // 2, self.spare_width // 2
            window = (..., slice(top, top + self.height), slice(left, left + self.width))
            return x[window] if labels is None else Moved(x[window], labels[window])
        grid = self._random_grid(x)
        moved = _sampled(x, grid, "bilinear" if self.warps else "nearest", self.fill)
        if labels is None:
            return moved
        moved_labels = _sampled(labels[:, None], grid, "nearest", MISSING)
        return Moved(moved, moved_labels[:, 0].to(labels.dtype))

    def describe(self, spec: Spec) -> Spec:
        return spec.but(prepared_for=self.prepared_for)

    def _random_grid(self, x: Tensor) -> Tensor:
        """Where each pixel comes from. It has no matrix product, which mixed precision would round to bfloat16."""
        rows, _, height, width = x.shape
        draws = torch.rand(9, rows, 1, 1, device=x.device)
        flip, flip_vertical, crop_y, crop_x, shift_y, shift_x, turn, zoom, slant = draws
        # Each output pixel's place relative to the centre, mirrored where the image is flipped.
        xs = torch.arange(self.width, device=x.device) - (self.width - 1) / 2
        ys = torch.arange(self.height, device=x.device)[:, None] - (self.height - 1) / 2
        xs = torch.where(flip < self.flip, -xs, xs)
        ys = torch.where(flip_vertical < self.flip_vertical, -ys, ys)
        offset_x = _whole_pixels(crop_x, self.spare_width) + _whole_pixels(shift_x, 2 * self.shift)
        offset_y = _whole_pixels(crop_y, self.spare_height) + _whole_pixels(shift_y, 2 * self.shift)
        angle = _either_way(turn, self.max_angle)
        factor = 1 + _either_way(zoom, self.max_growth)
        cos, sin = angle.cos() / factor, angle.sin() / factor
        tan = _either_way(slant, self.max_shear).tan()
        # grid_sample takes coordinates from -1 to 1.
        from_x = (cos * xs + offset_x) * (2 / width) + (cos * tan - sin) * ys * (2 / width)
        from_y = (sin * xs + offset_y) * (2 / height) + (sin * tan + cos) * ys * (2 / height)
        return torch.stack([from_x, from_y], 1).permute(0, 2, 3, 1)


def _either_way(uniform: Tensor, limit: float) -> Tensor:
    """Stretches a draw from 0 to 1 over -`limit` to `limit`."""
    return (2 * uniform - 1) * limit


def _whole_pixels(uniform: Tensor, span: int) -> Tensor:
    """One of `span` + 1 offsets a pixel apart, centred on 0."""
    return (uniform * (span + 1)).floor() - span / 2


def _sampled(x: Tensor, grid: Tensor, mode: str, fill: float) -> Tensor:
    if not fill:
        return grid_sample(x.float(), grid, mode, align_corners=False)
    return grid_sample(x.float() - fill, grid, mode, align_corners=False) + fill
