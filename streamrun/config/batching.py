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
            if any(min(pair) < 0 or max(pair) == 0 for pair in ends):
                raise ValueError("a weight cannot be negative, or 0 throughout")
            if all(start == 0 for start, _ in ends) or all(end == 0 for _, end in ends):
                raise ValueError("the weights cannot all be 0 at once")
        return self

    def ramps(self) -> list[Ramp]:
        values = [self.temperature]
        if isinstance(self.weights, dict):
            values += self.weights.values()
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
        ramps = self.mix.ramps()
        if self.curriculum:
            ramps.append(self.curriculum.bound)
        return ramps

    def streams_named(self) -> list[str]:
        """The streams that decide how rows are drawn."""
        names: list[str] = []
        for setting in (self.sample_by, self.balance):
            if isinstance(setting, dict):
                names += setting.values()
            elif setting:
                names.append(setting)
        if self.curriculum and self.curriculum.by:
            names.append(self.curriculum.by)
        return names

    def mistakes(self, datasets: Collection[str]) -> Iterator[tuple[str, str]]:
        """The keys that do not fit these data sets or each other, each with a message."""
        yield from self._naming_mistakes(datasets)
        yield from self._mixing_mistakes(len(datasets))
        yield from self._drawing_mistakes(len(datasets))

    @property
    def _shares_out(self) -> bool:
        """Whether the mixing weights divide each batch among the data sets."""
        return self.mix.mode == "together" and not isinstance(self.batch_size, dict)

    def _naming_mistakes(self, datasets: Collection[str]) -> Iterator[tuple[str, str]]:
        # The keys that take a map by data set, each with what it needs for every data set, if anything.
        by_dataset: list[tuple[str, Any, str | None]] = [
            ("batch_size", self.batch_size, "a number of rows"),
            ("mix.weights", self.mix.weights, "a weight"),
            ("sample_by", self.sample_by, None),
            ("balance", self.balance, None),
            ("rows_per_class", self.rows_per_class, None),
        ]
        for key, given, required in by_dataset:
            if not isinstance(given, dict):
                continue
            for name in given:
                if name not in datasets:
                    yield key, f"no data set is named '{name}'.{suggest(name, datasets)}"
            for name in datasets:
                if required and name not in given:
                    yield key, f"needs {required} for '{name}'."

    def _mixing_mistakes(self, datasets: int) -> Iterator[tuple[str, str]]:
        mix = self.mix
        if mix != Mix() and datasets <= 1:
            yield "mix", "has no effect with one data set."
        if mix.weights != "size" or mix.temperature != 1:
            no_effect = "weights and temperature have no effect"
            if mix.mode == "together" and isinstance(self.batch_size, dict):
                yield "mix", f"{no_effect} where batch_size gives each data set's rows. Give one number."
            if mix.mode == "in_turn":
                yield "mix", f"{no_effect} on data sets that come in turn. Set mode: drawn."
        if mix.weights == "equal" and mix.temperature != 1:
            yield "mix.temperature", "has no effect on equal weights."
        if mix.epoch == "once" and mix.ramps():
            yield "mix.epoch", "'once' leaves no room for weights on a schedule."
        if mix.epoch == "once" and self.limit:
            yield "limit", "would cut short an epoch that has every row 'once'."
        if self._shares_out and self.rows_per_batch < datasets:
            yield "batch_size", f"is too small to hold a row of each of the {datasets} data sets."

    def _drawing_mistakes(self, datasets: int) -> Iterator[tuple[str, str]]:
        if self.remainder == "last_pass":
            if self.repeat == 1:
                yield "remainder", "has no effect without 'repeat'."
            if datasets > 1 and self.mix.epoch != "once":
                message = "has no effect: with several data sets every batch is full, unless mix.epoch is 'once'."
                yield "remainder", message
        if self.rows_per_class:
            if not self.balance:
                yield "rows_per_class", "needs 'balance' to name the classes."
            if self._shares_out and self.mix.ramps():
                message = "needs a fixed number of rows for each data set, and the mixing weights follow a schedule."
                yield "rows_per_class", message
        for key in ("similar_lengths", "sample_by", "balance", "curriculum"):
            if getattr(self, key) and not self.shuffle:
                yield key, "needs shuffle: true."


def _ends(value: float | Ramp) -> tuple[float, float]:
    return (value.start, value.end) if isinstance(value, Ramp) else (value, value)
