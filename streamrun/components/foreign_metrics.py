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

_FROM_TARGET = ("num_classes", "num_labels", "num_outputs")


def adapted(target: Any) -> Any:
    """A torchmetrics class as a component, and anything else as it is."""
    library = sys.modules.get("torchmetrics")
    if not (library and inspect.isclass(target) and issubclass(target, library.Metric)):
        return target
    # A class such as Accuracy picks another in `__new__`.
    arguments = arguments_of(target.__new__)[1:] if "__new__" in vars(target) else arguments_of(target.__init__)
    named = {argument.name: argument for argument in arguments if not is_variadic(argument)}

    class Metric(_Gathering):
        __doc__ = inspect.cleandoc(target.__doc__ or "").partition("\n")[0]

        def __init__(self, prediction: Spec, truth: Spec, **options: Any) -> None:
            super().__init__(prediction, truth)
            self.metric = target(**options, **{name: truth.size for name in _FROM_TARGET if name in named})
            self.higher_is_better = self.metric.higher_is_better

    signature = inspect.signature(Metric.__init__)
    own = [a.replace(kind=Argument.KEYWORD_ONLY) for name, a in named.items() if name not in _FROM_TARGET]
    Metric.__init__.__signature__ = signature.replace(parameters=[*list(signature.parameters.values())[:3], *own])  # type: ignore[attr-defined]
    return Metric


class _Gathering:
    """Gives the metric a whole split at once: probabilities and ids, or numbers in their own units."""

    metric: Any

    def __init__(self, prediction: Spec, truth: Spec) -> None:
        self.scale = truth.scale
        self.items: Any = (Regression if truth.element == "float" else Classification)(prediction, truth)

    def __call__(self, prediction: Prediction, truth: Truth) -> Gathered:
        if isinstance(self.items, Regression):
            return Gathered((self.items.errors(prediction, truth)[0], self.items.targets(truth)))
        items = self.items.to(truth[0].device)
        return Gathered((items.scores if items.scored else items.choices)(prediction, truth))

    def finish(self, predicted: Tensor, truth: Tensor) -> Any:
        if isinstance(self.items, Regression):
            mean, std = (torch.tensor(part, dtype=torch.float64) for part in self.scale or (0.0, 1.0))
            kept = ~truth.isnan().any(1)
            predicted, truth = ((values[kept] * std + mean).squeeze(1) for values in (predicted + truth, truth))
        elif self.items.multi_label:
            predicted, truth = predicted.sigmoid(), truth.long()
        else:
            if (truth == UNKNOWN).any():
                raise Mistake("a torchmetrics class cannot count labels that training never saw.")
            predicted, truth = predicted[truth != MISSING], truth[truth != MISSING]
            if self.items.scored:
                predicted = predicted.float().softmax(1)
                predicted = predicted[:, 1] if type(self.metric).__name__.startswith("Binary") else predicted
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
