"""The keys of `training` that decide which rows each batch holds."""

from collections.abc import Collection, Iterator
from typing import Any, Literal

from pydantic import Field, model_validator

from streamrun.config.values import Count, Positive, Ramp, Section
from streamrun.errors import suggest


class Mix(Section):
    """How several data sets share the batches."""

    short_form = "mode"
    mode: Literal["together", "in_turn", "drawn"] = "together"
    weights: Literal["size", "equal"] | dict[str, Positive | Ramp] = "size"
    temperature: Positive | Ramp = 1.0
    epoch: Literal["longest", "shortest", "once"] = "longest"

    @model_validator(mode="after")
    def _ramps_stay_in_range(self) -> "Mix":
        if isinstance(self.temperature, Ramp) and min(_ends(self.temperature)) <= 0:
            raise ValueError("the temperature must stay above 0")
        if isinstance(self.weights, dict):
            ends = [_ends(weight) for weight in self.weights.values()]
            if any(min(own) < 0 or not any(own) for own in ends):
                raise ValueError("a weight cannot be negative, or 0 throughout")
            if not all(map(any, zip(*ends, strict=True))):
                raise ValueError("the weights cannot all be 0 at once")
        return self

    def ramps(self) -> list[Ramp]:
        values = [self.temperature, *(self.weights.values() if isinstance(self.weights, dict) else ())]
        return [value for value in values if isinstance(value, Ramp)]


class Curriculum(Section):
    """Draws only the rows whose number, or whose sequence's length, lies within a moving bound."""

    by: str
    at_most: Ramp | None = None
    at_least: Ramp | None = None

    @model_validator(mode="after")
    def _one_bound(self) -> "Curriculum":
        if (self.at_most is None) == (self.at_least is None):
            raise ValueError("give either 'at_most' or 'at_least'")
        return self

    @property
    def bound(self) -> Ramp:
        bound = self.at_most or self.at_least
        assert bound
        return bound

    @property
    def sign(self) -> int:
        """A bound from below is one from above on the negated values."""
        return 1 if self.at_most else -1


class Batching(Section):
    batch_size: Count | dict[str, Count] = 64
    shuffle: bool = True
    drop_last: bool = False
    repeat: Count = 1
    remainder: Literal["each_pass", "last_pass"] = "each_pass"
    limit: Count | None = None
    similar_lengths: bool = False

    # Each takes one value for every data set that it fits, or a map by data set.
    sample_by: str | dict[str, str] | None = None
    balance: str | dict[str, str] | None = None
    rows_per_class: Count | dict[str, Count] | None = None

    mix: Mix = Field(default_factory=Mix)
    curriculum: Curriculum | None = None

    @property
    def rows_per_batch(self) -> int:
        if not isinstance(self.batch_size, dict):
            return self.batch_size
        return sum(self.batch_size.values()) if self.mix.mode == "together" else max(self.batch_size.values())

    def ramps(self) -> list[Ramp]:
        """Every value here that follows a schedule."""
        return self.mix.ramps() + ([self.curriculum.bound] if self.curriculum else [])

    def streams_named(self) -> list[str]:
        named = [self.sample_by, self.balance, self.curriculum and self.curriculum.by]
        return [name for own in named if own for name in (own.values() if isinstance(own, dict) else [own])]

    def mistakes(self, datasets: Collection[str]) -> Iterator[tuple[str, str]]:
        """The keys that do not fit these data sets or each other, each with a message."""
        mix = self.mix
        by_dataset: dict[str, tuple[Any, str]] = {
            "batch_size": (self.batch_size, "a number of rows"),
            "mix.weights": (mix.weights, "a weight"),
            "sample_by": (self.sample_by, ""),
            "balance": (self.balance, ""),
            "rows_per_class": (self.rows_per_class, ""),
        }
        for key, (given, required) in by_dataset.items():
            if isinstance(given, dict):
                for name in (name for name in given if name not in datasets):
                    yield key, f"no data set is named '{name}'.{suggest(name, datasets)}"
                for name in (name for name in datasets if required and name not in given):
                    yield key, f"needs {required} for '{name}'."

        several, has_quotas = len(datasets) > 1, isinstance(self.batch_size, dict)
        weighs = mix.weights != "size" or mix.temperature != 1
        shares_out = mix.mode == "together" and not has_quotas
        last_pass = self.remainder == "last_pass"
        draws = ("similar_lengths", "sample_by", "balance", "curriculum")
        rules = [
            ("mix", mix != Mix() and not several, "has no effect with one data set."),
            (
                "mix",
                weighs and mix.mode == "together" and has_quotas,
                "weights and temperature have no effect where batch_size gives each data set's rows. Give one number.",
            ),
            (
                "mix",
                weighs and mix.mode == "in_turn",
                "weights and temperature have no effect on data sets that come in turn. Set mode: drawn.",
            ),
            ("mix.temperature", mix.weights == "equal" and mix.temperature != 1, "has no effect on equal weights."),
            ("mix.epoch", mix.epoch == "once" and mix.ramps(), "'once' leaves no room for weights on a schedule."),
            ("limit", mix.epoch == "once" and self.limit, "would cut short an epoch that has every row 'once'."),
            (
                "batch_size",
                shares_out and self.rows_per_batch < len(datasets),
                f"is too small to hold a row of each of the {len(datasets)} data sets.",
            ),
            ("remainder", last_pass and self.repeat == 1, "has no effect without 'repeat'."),
            (
                "remainder",
                last_pass and several and mix.epoch != "once",
                "has no effect: with several data sets every batch is full, unless mix.epoch is 'once'.",
            ),
            ("rows_per_class", self.rows_per_class and not self.balance, "needs 'balance' to name the classes."),
            (
                "rows_per_class",
                self.rows_per_class and shares_out and mix.ramps(),
                "needs a fixed number of rows for each data set, and the mixing weights follow a schedule.",
            ),
            *((key, getattr(self, key) and not self.shuffle, "needs shuffle: true.") for key in draws),
        ]
        yield from ((key, message) for key, broken, message in rules if broken)


def _ends(value: float | Ramp) -> tuple[float, float]:
    return (value.start, value.end) if isinstance(value, Ramp) else (value, value)
