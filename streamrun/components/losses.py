"""Losses. Each gives a total and a count, and leaves out missing targets."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, nll_loss

from streamrun.components.targets import (
    Classes,
    Classification,
    Logits,
    Prediction,
    Regression,
    Truth,
    Values,
    check_classes,
    class_rows,
)
from streamrun.errors import suggest
from streamrun.graph import UNKNOWN, Loss, Mistake, Positive, Probability, Spec

__all__ = ["L1", "MSE", "NLL", "BinaryCrossEntropy", "CrossEntropy", "Huber"]

Weight = Annotated[float, Field(ge=0)]


class CrossEntropy(nn.Module):
    """The negative log-probability of the right class, from unnormalised scores: for rows, steps or pixels.

    class_weights: By class name, or a list in class order. The loss is then a weighted mean.
    smoothing: Label smoothing: the share of the target that is spread over all classes.
    hardest: Counts only this share of each batch's items, those with the highest loss. It then depends on the batch.
    """

    weights: Tensor | None

    def __init__(
        self,
        logits: Spec,
        target: Spec,
        *,
        class_weights: dict[str, Weight] | list[Weight] | None = None,
        smoothing: Probability = 0.0,
        hardest: Annotated[float, Field(gt=0, le=1)] = 1.0,
    ) -> None:
        super().__init__()
        check_classes(logits, target)
        self.check_scores(logits)
        names = target.vocabulary or tuple(map(str, range(logits.item_shape[0])))
        if isinstance(class_weights, dict):
            for name in class_weights:
                if name not in names:
                    raise Mistake(f"'class_weights' names '{name}', which is not a class.{suggest(name, names)}")
            class_weights = [class_weights.get(name, 1.0) for name in names]
        if class_weights and len(class_weights) != len(names):
            raise Mistake(f"'class_weights' has {len(class_weights)} values for {len(names)} classes.")
        self.register_buffer("weights", torch.tensor(class_weights) if class_weights else None, persistent=False)
        self.smoothing, self.hardest = smoothing, hardest
        self.compares_rows = hardest < 1

    def check_scores(self, logits: Spec) -> None:
        logits.require_scores()

    def log_probabilities(self, scores: Tensor) -> Tensor:
        return scores.log_softmax(1, torch.float32)

    def forward(self, logits: Logits, target: Classes) -> Loss:
        scores, ids = class_rows(logits, target)
        scores = self.log_probabilities(scores)
        ids = ids.clamp(min=UNKNOWN)  # so that one `ignore_index` covers missing labels too
        weights = self.weights
        counted = ids >= 0
        counts = counted if weights is None else weights[ids] * counted
        if not self.smoothing and not self.compares_rows:
            return Loss(nll_loss(scores, ids, weights, ignore_index=UNKNOWN, reduction="sum"), counts.sum())
        losses = nll_loss(scores, ids, weights, ignore_index=UNKNOWN, reduction="none")
        if self.smoothing:
            weighted = scores if weights is None else scores * weights
            losses = (1 - self.smoothing) * losses - self.smoothing * torch.where(counted, weighted.mean(1), 0.0)
        if self.compares_rows:
            # Ranks, and not a top-k, since k is known only on the device.
            ranks = losses.detach().masked_fill(~counted, -math.inf).argsort(descending=True, stable=True).argsort()
            kept = ranks < (counted.sum().double() * self.hardest - 1e-9).ceil()
            losses, counts = losses * kept, counts * kept
        return Loss(losses.sum(), counts.sum())


class NLL(CrossEntropy):
    """`cross_entropy` for a model that gives log-probabilities. The parameters are the same."""

    def check_scores(self, logits: Spec) -> None:
        if logits.ending not in (None, "log_softmax"):
            raise Mistake(
                f"needs log-probabilities, and its input comes from a {logits.ending} layer. "
                "End the model with log_softmax, or give its scores to cross_entropy."
            )

    def log_probabilities(self, scores: Tensor) -> Tensor:
        return scores.float()


class BinaryCrossEntropy(Classification):
    """A yes or no for each score, from unnormalised scores.

    The target is two classes for one score, a 0 or 1 for each score, or a list of labels for each row.

    positive_weight: The weight of a positive target, where a negative one has 1.
    """

    def __init__(self, logits: Spec, target: Spec, *, positive_weight: Positive = 1.0) -> None:
        super().__init__(logits, target)
        self.need_scores()
        logits.require_scores()
        if not (self.binary or self.multi_label):
            raise Mistake("takes one score for two classes, so give the model 'size: 1', or use cross_entropy.")
        self.positive_weight = nn.Buffer(torch.tensor(positive_weight), persistent=False)

    def forward(self, logits: Prediction, target: Truth) -> Loss:
        scores, truth = self.scores(logits, target)
        if self.binary:
            scores = scores[:, 1]
        counted = truth >= 0
        losses = binary_cross_entropy_with_logits(
            scores.float(), truth.clamp(min=0).float(), pos_weight=self.positive_weight, reduction="none"
        )
        return Loss(torch.where(counted, losses, 0.0).sum(), counted.sum())


class MSE(Regression):
    """The mean squared error. It trains on standardised values, and is reported in the target's own units."""

    power = 2  # the loss is in the target's units to this power

    def cost(self, errors: Tensor) -> Tensor:
        return errors.square()

    def forward(self, estimate: Values, target: Values) -> Loss:
        errors, present = self.errors(estimate, target)
        return Loss(self.cost(errors).sum(0), present.sum())

    def finish(self, total: Tensor, count: Tensor) -> Tensor:
        return (total * self.std**self.power).sum() / count


class L1(MSE):
    """The mean absolute error. It trains on standardised values, and is reported in the target's own units."""

    power = 1

    def cost(self, errors: Tensor) -> Tensor:
        return errors.abs()


class Huber(MSE):
    """Half the squared error up to `delta`, and linear beyond. It is reported in the target's own units.

    delta: In the target's own units. By default its standard deviation, or 1 where it is not standardised.
    """

    def __init__(self, estimate: Spec, target: Spec, *, delta: Positive | None = None) -> None:
        super().__init__(estimate, target)
        standardised = (delta / self.std).float() if delta else torch.ones(1)
        self.delta = nn.Buffer(standardised, persistent=False)

    def cost(self, errors: Tensor) -> Tensor:
        size = errors.abs()
        within = torch.minimum(size, self.delta)
        return within * (size - within / 2)
