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
    scores = logits.item_shape[0]
    if scores != target.size:
        raise Mistake(f"gets {scores} scores for {target.size} classes. Give the model 'size: <the target>'.")
    if logits.vocabulary not in (None, target.vocabulary):
        raise Mistake("gets scores for other classes than the target's. Take the model's 'size' from this target.")


def class_rows(logits: Tensor | Padded, target: Tensor | Padded) -> tuple[Tensor, Tensor]:
    """Scores as (items, classes) and ids as (items). An item is a row, a sequence's step or a pixel."""
    scores, ids = _steps(logits), _steps(target, MISSING)
    if scores.ndim == 2:
        return scores, ids
    return _classes_last(scores), ids.flatten()


def _classes_last(values: Tensor) -> Tensor:
    """From (rows, classes, ...) to (items, classes)."""
    return values.movedim(1, -1).flatten(0, -2)


def _as_float(value: Tensor | Padded) -> Tensor | Padded:
    return Padded(value.values.float(), value.lengths) if isinstance(value, Padded) else value.float()


def _steps(value: Tensor | Padded, fill: float | None = None) -> Tensor:
    """A sequence's steps as rows of their own, with `fill` in its padding."""
    if not isinstance(value, Padded):
        return value
    steps = value.values.flatten(0, 1)
    if fill is None:
        return steps
    broadcast_axes = [1] * (steps.ndim - 1)
    return steps.masked_fill(~value.mask.view(-1, *broadcast_axes), fill)


class Classification(nn.Module):
    """The base of losses and metrics on classes.

    A prediction is a score for each class, one score for the second of two, or ids.
    With `multi_label`, the target is a 0 or 1 for each class or a list of labels, and a score above 0 means yes.
    Probabilities are turned back into scores.
    """

    higher_is_better = True

    def __init__(self, prediction: Spec, target: Spec) -> None:
        super().__init__()
        self.has_scores = prediction.element == "float"
        self.has_label_lists = self.has_scores and target.is_sequence and not prediction.is_sequence
        self.multi_label = self.has_label_lists or (self.has_scores and target.element not in ("int", "text"))
        self.has_probabilities = prediction.is_probability
        self.to_scores = torch.log if prediction.ending == "softmax" and not self.multi_label else torch.logit
        width = prediction.item_shape[0] if prediction.item_shape else 1
        has_two_classes = target.vocabulary is not None and target.size == 2
        self.binary = self.has_scores and not self.multi_label and width == 1 and has_two_classes
        self.classes = width if self.has_scores and not self.binary else target.size
        self.names = list(target.vocabulary or target.names or map(str, range(self.classes)))
        if target.scale:
            raise Mistake("needs a target of zeros and ones. Set 'standardize: false' on it.")
        if not self.has_scores and target.vocabulary is None:
            raise Mistake("compares predicted ids only with a target that has classes, such as 'labels' gives.")
        if not self._shapes_fit(prediction, target):
            raise Mistake(f"cannot compare a prediction that is {prediction} with a target that is {target}.")
        if self.has_scores and not self.binary:
            check_classes(prediction, target)
        # Predicted ids may count through other classes than the target's, as joined heads do.
        target_ids = {name: index for index, name in enumerate(self.names)}
        translation = [target_ids.get(name, self.classes) for name in prediction.vocabulary or self.names]
        self.translation = nn.Buffer(torch.tensor([*translation, self.classes]), persistent=False)

    def _shapes_fit(self, prediction: Spec, target: Spec) -> bool:
        if not self.has_scores:
            return prediction.shape == target.shape
        if self.multi_label and not self.has_label_lists:
            is_one_score = prediction.item_shape in ((), (1,))
            return prediction.shape == target.shape or (is_one_score and prediction.shape[:-1] == target.shape)
        if not prediction.item_shape:
            return False
        # Without its axis of classes, a prediction has the shape of the ids.
        time = (None,) if prediction.is_sequence else ()
        id_shape = target.shape[1:] if self.has_label_lists else target.shape
        return (*time, *prediction.item_shape[1:]) == id_shape

    def scores(self, prediction: Any, target: Any) -> tuple[Tensor, Tensor]:
        """Scores as (items, classes), and the target: ids or, with `multi_label`, 0 and 1. It is below 0 if missing."""
        if self.has_probabilities:
            values = self.to_scores(tensor_of(prediction).float()).clamp(-100, 100)
            prediction = Padded(values, prediction.lengths) if isinstance(prediction, Padded) else values
        if self.has_label_lists:
            ids = target.values.masked_fill(~target.mask | (target.values < 0), self.classes)
            multi_hot = ids.new_zeros(ids.shape[0], self.classes + 1).scatter_(1, ids, 1)
            return prediction.float(), multi_hot[:, :-1].float()
        if self.multi_label:
            scores = _steps(prediction).float()
            truth = _steps(_as_float(target), MISSING).view(scores.shape)
            return _classes_last(scores), _classes_last(truth).nan_to_num(MISSING)
        scores, ids = class_rows(prediction, target)
        if self.binary:
            scores = torch.cat([torch.zeros_like(scores), scores], 1)
        return scores, ids

    def choices(self, prediction: Any, target: Any) -> tuple[Tensor, Tensor]:
        """The predicted and the right class of each item. A class that the target lacks is predicted as `classes`."""
        if not self.has_scores:
            ids = _steps(prediction).flatten().clamp(min=UNKNOWN)
            return self.translation[ids], _steps(target, MISSING).flatten()
        scores, truth = self.scores(prediction, target)
        chosen = scores > 0 if self.multi_label else scores.argmax(1)
        return chosen, truth

    def need_scores(self) -> None:
        if not self.has_scores:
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
        """Estimate minus target as (items, columns), 0 where the target is missing; and True where it is not."""
        estimates, targets = _steps(estimate), _steps(target, torch.nan)
        if targets.ndim != 2:
            estimates, targets = estimates.reshape(-1, self.width), targets.reshape(-1, self.width)
        present = ~targets.isnan()
        return torch.where(present, estimates - targets, 0.0), present

    def targets(self, target: Tensor | Padded) -> Tensor:
        return _steps(target, torch.nan).reshape(-1, self.width)
