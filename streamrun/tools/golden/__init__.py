"""The `golden` job: records batches of streams in a file, and compares later ones with them."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from streamrun.config.checking import check
from streamrun.config.layers import COMMAND_LINE, Overrides
from streamrun.config.tree import Origin, from_python
from streamrun.errors import Failure, Mistake, shown
from streamrun.jobs.build import Config
from streamrun.jobs.listener import Listener
from streamrun.tools.golden.batches import Batches, Found
from streamrun.tools.golden.compare import difference
from streamrun.tools.golden.file import Recorded, recording
from streamrun.tools.golden.parts import Parts, digested, is_image
from streamrun.tools.golden.plot import Plot
from streamrun.tools.golden.settings import RECORDING, Settings


class Outcome(NamedTuple):
    batches: int
    streams: list[str]
    differences: list[str] | None  # from the file as it was. None where there was none to compare with.


def golden(
    source: Config,
    overrides: Overrides,
    file: Path,
    given: Mapping[str, Any],
    listener: Listener,
    *,
    update: bool = False,
    plot: Path | None = None,
) -> Outcome:
    """`given` holds the `Settings` that the caller chose. The others are the file's."""
    if not (update or file.exists()):
        raise Failure(f"there is no golden file {shown(file)}. Record it with --update.")
    if update and plot:
        raise Mistake("--plot shows a comparison, and has no effect with --update.")
    with ExitStack() as stack:
        recorded = stack.enter_context(closing(Recorded(file))) if file.exists() else None
        settings = _settings(given, recorded.settings if recorded else Settings())
        changed = _changed_options(settings, recorded.settings) if recorded else []
        if recorded and changed and not update:
            was = getattr(recorded.settings, changed[0])
            raise Mistake(f"{shown(file)} was recorded with {changed[0]}: {was}. Leave that option out, or --update.")
        drawing = Plot(plot) if plot else None
        batches = Batches(source, overrides, settings, listener)
        streams = list(batches.streams)
        comparison = _Comparison(recorded, streams, settings, drawing, update) if recorded and not changed else None
        writer = stack.enter_context(recording(file, settings, streams)) if update else None
        count = 0
        effective: set[str] = set()
        for found in stack.enter_context(closing(batches.computed())):
            if comparison:
                comparison.add(count, found)
            kept = {name: digested(batch.parts) if settings.digest else batch.parts for name, batch in found.items()}
            for parts in kept.values():
                effective |= _effective_options(parts, settings)
            if writer:
                writer.add(kept)
            count += 1
        differences = comparison.finish(count) if comparison else None
        if update or not differences:
            _refuse_ineffective([*given, "plot"] if plot else list(given), effective)
        if drawing and (drawing.different or drawing.equal):
            drawing.write()
            listener.say(f"The images are in {shown(drawing.path)}.")
    return Outcome(count, streams, differences)


class _Comparison:
    """Keeps each stream's first difference, and counts the rest."""

    def __init__(
        self, recorded: Recorded, streams: list[str], settings: Settings, plot: Plot | None, update: bool
    ) -> None:
        self.recorded, self.settings, self.plot = recorded, settings, plot
        self.shared = [name for name in streams if name in recorded.streams]
        self.first = {name: f"stream '{name}' is not in the file." for name in streams if name not in self.shared}
        if update or not settings.streams:
            gone = (name for name in recorded.streams if name not in streams)
            self.first |= {name: f"stream '{name}' is in the file, and no longer made." for name in gone}
        self.counts: Counter[str] = Counter()

    def add(self, number: int, streams: dict[str, Found]) -> None:
        if number >= self.recorded.batches:
            return
        recorded = self.recorded.batch(number)
        for name in self.shared:
            expected, found = recorded.get(name), streams.get(name)
            differs = difference(expected, found.parts if found else None, self.settings)
            if self.plot and expected and found and is_image(expected) and is_image(found.parts):
                rows = differs.rows if differs else None
                self.plot.add(f"{name}, batch {number}", expected["values"], found.parts["values"], rows)
            if differs is None:
                continue
            self.counts[name] += 1
            if name not in self.first:
                row = f", row {differs.rows[0]}" if differs.rows else ""
                place = f" The row is from {found.place(differs.rows[0])}." if found and differs.rows else ""
                self.first[name] = f"stream '{name}', batch {number}{row}: {differs.message}{place}"

    def finish(self, batches: int) -> list[str]:
        lines = []
        if batches != self.recorded.batches:
            lines.append(f"expected {self.recorded.batches:,} batches, found {batches:,}.")
        for name, line in self.first.items():
            lines.append(f"{line} It differs in {self.counts[name]:,} batches." if self.counts[name] > 1 else line)
        return lines


def _settings(given: Mapping[str, Any], stored: Settings) -> Settings:
    chosen = check(Settings, from_python(dict(given), Origin(COMMAND_LINE, Path.cwd())), "")
    return stored.model_copy(update={key: getattr(chosen, key) for key in given})


def _changed_options(settings: Settings, stored: Settings) -> list[str]:
    """Those that differ from the file's and decide what is recorded."""
    return [key for key in RECORDING if getattr(settings, key) != getattr(stored, key)]


def _effective_options(parts: Parts, settings: Settings) -> set[str]:
    """The options that have an effect on a stream."""
    options = set()
    if is_image(parts):
        options |= {"plot", "image_mse", "image_mae"}
        if settings.has_image_limit:  # it replaces the tolerances
            return options
    if any(array.dtype.kind == "f" for array in parts.values()):
        options |= {"rtol", "atol"}
    return options


def _refuse_ineffective(options: list[str], effective: set[str]) -> None:
    needs = {"rtol": "floats", "atol": "floats", "image_mse": "images", "image_mae": "images", "plot": "images"}
    for option in options:
        if option in needs and option not in effective:
            flag = option.replace("_", "-")
            raise Mistake(f"--{flag} has no effect: it is for {needs[option]} whose values are recorded, and none are.")
