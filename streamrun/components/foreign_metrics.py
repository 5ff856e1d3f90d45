"""Makes a component of any torchmetrics class. torchmetrics is imported only by naming one."""

import inspect
import sys
import warnings
from typing import Any

import torch
from torch import Tensor

from streamrun.components.targets import Classification, Prediction, Regression, Truth
from streamrun.config.signature import Argument, arguments_of, is_variadic
from streamrun.graph import MISSING, UNKNOWN, Gathered, Mistake, Spec
from streamrun.graph.values import tensor_of

# The target's size sets these, so a config cannot.
_FROM_TARGET = ("num_classes", "num_labels", "num_outputs")


def adapted(target: Any) -> Any:
    """A torchmetrics class as a component, and anything else as it is."""
    library = sys.modules.get("torchmetrics")
    if not (library and inspect.isclass(target) and issubclass(target, library.Metric)):
        return target
    # A class such as Accuracy picks another in `__new__`.
    if "__new__" in vars(target):
        _, *arguments = arguments_of(target.__new__)
    else:
        arguments = arguments_of(target.__init__)
    named = {argument.name: argument for argument in arguments if not is_variadic(argument)}

    class Metric(_Gathering):
        __doc__ = inspect.cleandoc(target.__doc__ or "").partition("\n")[0]

        def __init__(self, prediction: Spec, truth: Spec, **options: Any) -> None:
            super().__init__(prediction, truth)
            sizes = {name: truth.size for name in _FROM_TARGET if name in named}
            self.metric = target(**options, **sizes)
            self.higher_is_better = self.metric.higher_is_better

    # A config is checked against the signature, so the metric's own arguments take the place of `**options`.
    signature = inspect.signature(Metric.__init__)
    *parameters, _ = signature.parameters.values()
    for name, argument in named.items():
        if name not in _FROM_TARGET:
            parameters.append(argument.replace(kind=Argument.KEYWORD_ONLY))
    Metric.__init__.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return Metric


class _Gathering:
    """Gives the metric a whole split at once: probabilities and ids, or numbers in their own units."""

    metric: Any

    def __init__(self, prediction: Spec, truth: Spec) -> None:
        self.scale = truth.scale
        self.task: Regression | Classification
        if truth.element == "float":
            self.task = Regression(prediction, truth)
        else:
            self.task = Classification(prediction, truth)

    def __call__(self, prediction: Prediction, truth: Truth) -> Gathered:
        if isinstance(self.task, Regression):
            errors, _ = self.task.errors(prediction, truth)
            return Gathered((errors, self.task.targets(truth)))
        self.task.to(tensor_of(truth).device)
        if self.task.has_scores:
            return Gathered(self.task.scores(prediction, truth))
        return Gathered(self.task.choices(prediction, truth))

    def finish(self, predicted: Tensor, truth: Tensor) -> Any:
        if isinstance(self.task, Regression):
            predicted, truth = self._numbers(predicted, truth)
        else:
            predicted, truth = self._classes(self.task, predicted, truth)
        if not len(truth):
            return None
        self.metric.reset()
        with warnings.catch_warnings(action="ignore"):
            try:
                self.metric.update(predicted, truth)
            except (RuntimeError, ValueError) as error:
                raise Mistake(f"{type(self.metric).__name__} refuses these inputs: {error}") from None
            value = self.metric.compute()
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise Mistake("a metric is one number, and this gives several. Set its 'average'.")
        return value

    def _numbers(self, errors: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Estimates and targets in their own units, without the rows that lack a target."""
        mean, std = torch.tensor(self.scale or (0.0, 1.0), dtype=torch.float64)
        present = ~targets.isnan().any(1)
        estimates = (errors + targets)[present] * std + mean
        targets = targets[present] * std + mean
        return estimates.squeeze(1), targets.squeeze(1)

    def _classes(self, task: Classification, predicted: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        """Probabilities or ids, and the right ids, without the items that lack a label."""
        if task.multi_label:
            return predicted.sigmoid(), truth.long()
        if (truth == UNKNOWN).any():
            raise Mistake("a torchmetrics class cannot count labels that training never saw.")
        present = truth != MISSING
        predicted, truth = predicted[present], truth[present]
        if task.has_scores:
            predicted = predicted.float().softmax(1)
            if type(self.metric).__name__.startswith("Binary"):
                predicted = predicted[:, 1]
        return predicted, truth
