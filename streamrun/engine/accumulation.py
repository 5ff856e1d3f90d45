"""Gradients of several micro-batches, kept apart by loss until it is known how each loss is to be weighted."""

from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor


class GradientBank:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        self._by_loss: dict[str, list[Tensor | None]] = {}

    def deposit(self, totals: Mapping[str, Tensor]) -> None:
        """Adds the gradient of each loss's total to that loss's own sum. `.grad` is empty before and after."""
        for number, (name, total) in enumerate(totals.items(), 1):
            for parameter, gradient in zip(self.parameters, self._by_loss.get(name, ()), strict=False):
                parameter.grad = gradient
            total.backward(retain_graph=number < len(totals))
            densify(self.parameters)
            self._by_loss[name] = [parameter.grad for parameter in self.parameters]
            for parameter in self.parameters:
                parameter.grad = None

    def withdraw(self, factors: Mapping[str, Tensor]) -> None:
        """Puts the weighted sum of all the gradients into `.grad`."""
        for name, gradients in self._by_loss.items():
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                if gradient is None:
                    continue
                gradient.mul_(factors[name])
                parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        self._by_loss.clear()


def densify(parameters: Iterable[Tensor]) -> None:
    """An embedding may give a sparse gradient, which neither clipping nor most optimizers take."""
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
