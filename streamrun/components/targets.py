"""What losses and metrics share: a prediction checked against its target, and both laid out as items."""

from typing import Annotated, Any

import torch
from torch import Tensor, nn

from streamrun.graph import MISSING, UNKNOWN, Mistake, Padded, Port, Spec
from streamrun.graph.values import tensor_of

Logits = Annotated[Tensor | Padded, Port("float", "time? classes ...")]
Classes = Annotated[Tensor | Padded, Port("int", "time? ...")]
Values = Annotated[Tensor | Padded, Port("float", "time? ...")]
Prediction = Annotated[Tensor | Padded, Port("float|int", "time? ...", matched="time")]
Truth = Annotated[Tensor | Padded, Port("float|int|bool", "time? ...", matched="time")]


def check_classes(logits: Spec, target: Spec) -> None:
    if target.vocabulary is None:
        return
    if (scores := logits.item_shape[0]) != target.size:
        raise Mistake(f"gets {scores} scores for {target.size} classes. Give the model 'size: <the target>'.")
    if logits.vocabulary not in (None, target.vocabulary):
        raise Mistake("gets scores for other classes than the target's. Take the model's 'size' from this target.")


def class_rows(logits: Tensor | Padded, target: Tensor | Padded) -> tuple[Tensor, Tensor]:
    """Scores as (items, classes) and ids as (items). An item is a row, a sequence's step or a pixel."""
    scores, ids = _steps(logits), _steps(target, MISSING)
    return (scores, ids) if scores.ndim == 2 else (scores.movedim(1, -1).flatten(0, -2), ids.flatten())


def _steps(value: Tensor | Padded, fill: float | None = None) -> Tensor:
    """A sequence's steps as rows of their own, with `fill` in its padding."""
    if not isinstance(value, Padded):
        return value
    steps = value.values.flatten(0, 1)
    return steps if fill is None else steps.masked_fill(~value.mask.view(-1, *[1] * (steps.ndim - 1)), fill)


class Classification(nn.Module):
    """The base of what compares classes.

    A prediction is a score for each class, one score for the second of two, or ids.
    With `multi_label`, the target is a 0 or 1 for each class or a list of labels, and a score above 0 means yes.
    Probabilities are turned back into scores.
    """

    higher_is_better = True
    translation: Tensor

    def __init__(self, prediction: Spec, target: Spec) -> None:
        super().__init__()
        self.scored = prediction.element == "float"
        self.listed = self.scored and target.is_sequence and not prediction.is_sequence
        self.multi_label = self.listed or (self.scored and target.element != "int" and target.element != "text")
        self.squashed = prediction.is_probability
        self.unsquash = torch.log if prediction.ending == "softmax" and not self.multi_label else torch.logit
        shape = prediction.item_shape or (1,)
        self.binary = (
            self.scored
            and not self.multi_label
            and shape[0] == 1
            and target.vocabulary is not None
            and target.size == 2
        )
        self.classes = 2 if self.binary else shape[0] if self.scored else target.size
        self.names = list(target.vocabulary or target.names or map(str, range(self.classes)))
        if target.scale:
            raise Mistake("needs a target of zeros and ones. Set 'standardize: false' on it.")
        if not self.scored and target.vocabulary is None:
            raise Mistake("compares predicted ids only with a target that has classes, such as 'labels' gives.")
        if self.multi_label and not self.listed:
            fits = prediction.shape == target.shape or (shape, prediction.shape[:-1]) == ((1,), target.shape)
        else:
            items = prediction.shape[: prediction.is_sequence] + prediction.item_shape[self.scored :]
            fits = items == target.shape[self.listed :] and (bool(prediction.item_shape) or not self.scored)
        if not fits:
            raise Mistake(f"cannot compare a prediction that is {prediction} with a target that is {target}.")
        if self.scored and not self.binary:
            check_classes(prediction, target)
        # Predicted ids may count through other classes than the target's, as joined heads do.
        places = {name: index for index, name in enumerate(self.names)}
        translation = [places.get(name, self.classes) for name in prediction.vocabulary or self.names]
        self.register_buffer("translation", torch.tensor([*translation, self.classes]), persistent=False)

    def scores(self, prediction: Any, target: Any) -> tuple[Tensor, Tensor]:
        """Scores as (items, classes). The target is ids or, with `multi_label`, marks; below 0 where missing."""
        if self.squashed:
            values = self.unsquash(tensor_of(prediction).float()).clamp(-100, 100)
            prediction = prediction._replace(values=values) if isinstance(prediction, Padded) else values
        if self.listed:
            ids = target.values.masked_fill(~target.mask | (target.values < 0), self.classes)
            chosen = ids.new_zeros(ids.shape[0], self.classes + 1).scatter_(1, ids, 1)
            return prediction.float(), chosen[:, :-1].float()
        if self.multi_label:
            scores = _steps(prediction).float()
            truth = _steps(
                target._replace(values=target.values.float()) if isinstance(target, Padded) else target.float(), MISSING
            )
            scores, truth = (t.movedim(1, -1).flatten(0, -2) for t in (scores, truth.view(scores.shape)))
            return scores, truth.nan_to_num(MISSING)
        scores, ids = class_rows(prediction, target)
        return torch.cat([torch.zeros_like(scores), scores], 1) if self.binary else scores, ids

    def choices(self, prediction: Any, target: Any) -> tuple[Tensor, Tensor]:
        """The predicted and the right class of each item. A class that the target lacks is predicted as `classes`."""
        if self.scored:
            scores, truth = self.scores(prediction, target)
            return scores > 0 if self.multi_label else scores.argmax(1), truth
        return self.translation[_steps(prediction).flatten().clamp(min=UNKNOWN)], _steps(target, MISSING).flatten()

    def need_scores(self) -> None:
        if not self.scored:
            raise Mistake("needs the model's scores, and gets decoded classes.")

    def need_one_label(self) -> None:
        if self.multi_label:
            raise Mistake("needs one class for each item, such as 'labels' gives.")


class Regression(nn.Module):
    """The base of losses and metrics on numbers. They sum each column on its own, since each has its own units."""

    higher_is_better = False

    def __init__(self, estimate: Spec, target: Spec) -> None:
        super().__init__()
        if estimate.scale not in (None, target.scale):
            raise Mistake("gets estimates in other units than the target's. Take the model's 'size' from this target.")
        self.width = target.width
        self.std = torch.tensor(target.scale.std if target.scale else [1.0], dtype=torch.float64)

    def errors(self, estimate: Tensor | Padded, target: Tensor | Padded) -> tuple[Tensor, Tensor]:
        """Estimate less target as (items, columns), 0 where the target is missing; and True where it is not."""
        estimates, targets = _steps(estimate), _steps(target, torch.nan)
        if targets.ndim != 2:
            estimates, targets = estimates.reshape(-1, self.width), targets.reshape(-1, self.width)
        present = targets == targets
        return torch.where(present, estimates - targets, 0.0), present

    def targets(self, target: Tensor | Padded) -> Tensor:
        return _steps(target, torch.nan).reshape(-1, self.width)
