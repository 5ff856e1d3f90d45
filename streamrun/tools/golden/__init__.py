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
        changed = [key for key in RECORDING if recorded and getattr(settings, key) != getattr(recorded.settings, key)]
        if recorded and changed and not update:
            was = getattr(recorded.settings, changed[0])
            raise Mistake(f"{shown(file)} was recorded with {changed[0]}: {was}. Leave that option out, or --update.")
        drawing, batches = Plot(plot) if plot else None, Batches(source, overrides, settings, listener)
        streams = list(batches.streams)
        comparison = _Comparison(recorded, streams, settings, drawing, update) if recorded and not changed else None
        writer = stack.enter_context(recording(file, settings, streams)) if update else None
        count, uses = 0, set()
        for count, found in enumerate(stack.enter_context(closing(batches.computed())), 1):
            if comparison:
                comparison.add(count - 1, found)
            kept = {name: digested(own.parts) if settings.digest else own.parts for name, own in found.items()}
            uses |= {use for parts in kept.values() for use in _uses(parts, settings)}
            if writer:
                writer.add(kept)
        differences = comparison.finish(count) if comparison else None
        if update or not differences:
            _refuse_idle([*given, *["plot"] * bool(plot)], uses)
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
            if differs:
                self.counts[name] += 1
            if differs and name not in self.first:
                row = f", row {differs.rows[0]}" if differs.rows else ""
                place = f" The row is from {found.place(differs.rows[0])}." if found and differs.rows else ""
                self.first[name] = f"stream '{name}', batch {number}{row}: {differs.message}{place}"

    def finish(self, batches: int) -> list[str]:
        lines = [f"expected {self.recorded.batches:,} batches, found {batches:,}."] * (batches != self.recorded.batches)
        for name, line in self.first.items():
            lines.append(f"{line} It differs in {self.counts[name]:,} batches." if self.counts[name] > 1 else line)
        return lines


def _settings(given: Mapping[str, Any], stored: Settings) -> Settings:
    chosen = check(Settings, from_python(dict(given), Origin(COMMAND_LINE, Path.cwd())), "")
    return stored.model_copy(update={key: getattr(chosen, key) for key in given})


def _uses(parts: Parts, settings: Settings) -> set[str]:
    """The options that have an effect on a stream."""
    uses = {"plot", "image_mse", "image_mae"} if is_image(parts) else set()
    has_floats = any(array.dtype.kind == "f" for array in parts.values())
    return uses | {"rtol", "atol"} if has_floats and not (uses and settings.has_image_limit) else uses


def _refuse_idle(options: list[str], uses: set[str]) -> None:
    needs = dict.fromkeys(("rtol", "atol"), "floats") | dict.fromkeys(("image_mse", "image_mae", "plot"), "images")
    for option in options:
        if option in needs and option not in uses:
            flag = option.replace("_", "-")
            raise Mistake(f"--{flag} has no effect: it is for {needs[option]} whose values are recorded, and none are.")
