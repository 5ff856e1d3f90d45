"""What can go wrong, kept as data so that many mistakes can be reported at once."""

import difflib
import importlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

STANDARD_INPUT = "standard input"  # the name of the temporary file that holds it


class Problem(NamedTuple):
    """One thing that is wrong, and where."""

    message: str
    place: str = ""  # file:line
    key: str = ""  # the dotted config key

    def __str__(self) -> str:
        text = f"{self.key}: {self.message}" if self.key else self.message
        return f"{self.place}  {text}" if self.place else text


class Mistake(Exception):
    """Bad usage, config or data: exit status 2, and no traceback."""

    def __init__(self, *problems: Problem | str) -> None:
        super().__init__(*problems)
        self.problems = [Problem(problem) if isinstance(problem, str) else problem for problem in problems]

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class Failure(Exception):
    """The work was well specified and could not be done: exit status 1."""


class Interrupted(Exception):
    """A signal ended the work in good order: exit status 128 + its number."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal = signal


class Problems:
    """Gathers mistakes, so that an early one does not hide the later ones."""

    def __init__(self) -> None:
        self.found: list[Problem] = []

    def add(self, message: str, place: str = "", key: str = "") -> None:
        self._keep(Problem(message, place, key))

    @contextmanager
    def collect(self, place: str = "", key: str = "") -> Iterator[None]:
        """Notes a Mistake raised in the block. Problems that name no place get this one."""
        try:
            yield
        except Mistake as mistake:
            for problem in mistake.problems:
                self._keep(problem if problem.place else problem._replace(place=place, key=problem.key or key))

    def raise_any(self) -> None:
        if self.found:
            raise Mistake(*sorted(self.found, key=self._position))

    def _keep(self, problem: Problem) -> None:
        if problem not in self.found:
            self.found.append(problem)

    def _position(self, problem: Problem) -> tuple[int, int]:
        """Sorts by file, in the order in which the files first came up, and then by line."""
        file, _, line = problem.place.rpartition(":")
        files = [other.place.rpartition(":")[0] for other in self.found]
        return files.index(file), int(line) if line.isdigit() else 0


def nearest(name: str, options: Iterable[str]) -> str | None:
    """The option that `name` may be a misspelling of."""
    folded = {option.casefold(): option for option in options}
    anagrams = [option for option in folded if sorted(option) == sorted(name.casefold())]
    near = difflib.get_close_matches(name.casefold(), anagrams or folded, n=1)
    return folded[near[0]] if near else None


def suggest(name: str, options: Iterable[str]) -> str:
    """A sentence to append to a message: the nearest option or, where there are few, all of them."""
    folded = {option.casefold(): option for option in options}
    near = nearest(name, folded.values())
    if near is not None:
        return f" Did you mean '{near}'?"
    if 0 < len(folded) <= 12:
        return f" Choose from: {', '.join(folded.values())}."
    return ""


def counted(count: int, noun: str) -> str:
    """As in "1 row" and "1,200 rows"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def reason_of(error: BaseException) -> str:
    """An error's text for a message. That of an OSError comes without its number and file name."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error)


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise Mistake(
            f"this needs {error.name}, which is not installed. In streamrun's folder, run: pip install '.[{extra}]'"
        ) from None


def shown(path: Path) -> str:
    """A path as messages give it: relative where it lies under the working directory."""
    if os.path.basename(path) == STANDARD_INPUT:
        return STANDARD_INPUT
    absolute = Path(os.path.abspath(path))
    if absolute.is_relative_to(Path.cwd()):
        return str(absolute.relative_to(Path.cwd()))
    return str(absolute)


def mistake_at(file: Path, line: int | None, message: str) -> Mistake:
    """A mistake in a file, at a line if one is known."""
    place = f"{shown(file)}:{line}" if line else shown(file)
    return Mistake(Problem(message, place))
