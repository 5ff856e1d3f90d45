"""From scores and ids back to the classes and words that they stand for."""

from typing import Annotated

from torch import Tensor, nn

from streamrun.graph import Ids, Mistake, Port, Spec

__all__ = ["Decode"]


class Decode(nn.Module):
    """The class with the highest score, or the class of each id, as text. One score picks between two classes.

    join: Makes one text of a sequence of tokens, without `<s>` and `</s>`.
    """

    def __init__(self, x: Spec, *, join: bool = False) -> None:
        super().__init__()
        if x.vocabulary is None:
            raise Mistake("its input has no classes. Give the model 'size: <a labels stream>'.")
        if join and not (x.is_sequence and x.spacing):
            raise Mistake("'join' needs a sequence of words, characters or bytes from 'tokens'.")
        self.spacing, self.join = x.spacing, join
        self.vocabulary, self.from_scores = x.vocabulary, x.element == "float"
        classes_come_last = x.width == len(x.vocabulary) and len(x.item_shape) < 3
        first_item_axis = 2 if x.is_sequence else 1
        self.axis = -1 if classes_come_last else first_item_axis
        self.is_binary = self.from_scores and x.item_shape == (1,) and len(x.vocabulary) == 2
        self.threshold = 0.5 if x.is_probability else 0.0

    def forward(self, x: Annotated[Tensor, Port("float|int")]) -> Ids:
        if self.is_binary:
            return (x[..., 0] > self.threshold).long()
        return x.argmax(self.axis) if self.from_scores else x

    def describe(self, spec: Spec) -> Spec:
        return spec.but(element="text", vocabulary=self.vocabulary, spacing=self.spacing, joined=self.join)
