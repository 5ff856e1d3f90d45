"""`sweep.json`: what was asked for and which points have been tried. The trials' own directories hold the rest."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from streamrun.errors import Mistake, shown
from streamrun.files.atomic import replacing
from streamrun.rundir.directory import RunDirectory
from streamrun.rundir.summary import find_runs
from streamrun.tools.sweep.space import Point

FILE = "sweep.json"


@dataclass
class Request:
    """The arguments of `streamrun sweep`."""

    config: str  # an absolute path
    words: list[str]  # the `key=a,b` arguments
    seeds: int | None = None
    folds: int | None = None
    search: str | None = None
    trials: int | None = None  # the points that a search tries
    rank: str | None = None


@dataclass
class Ledger:
    request: Request
    seed: int
    digest: str = ""  # of the config and its data
    points: list[Point] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # reasons by trial
    configs: dict[str, str] = field(default_factory=dict)  # a digest by trial, as the sweep left it
    ranking: list[str] = field(default_factory=list)  # trials, the best first

    @classmethod
    def read(cls, folder: Path) -> "Ledger":
        try:
            saved = json.loads((folder / FILE).read_bytes())
            return cls(Request(**saved.pop("request")), **saved)
        except FileNotFoundError:
            raise Mistake(f"{shown(folder)} is not a sweep's directory: it has no {FILE}.") from None
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise Mistake(f"cannot read {shown(folder / FILE)}: {error}") from None

    def write(self, folder: Path) -> None:
        with replacing(folder / FILE) as stream:
            stream.write(json.dumps(asdict(self), indent=2).encode() + b"\n")


def best_first(folder: Path, runs: list[Path]) -> list[Path]:
    """Sorts the runs of a sweep's folder by rank. Those of any other folder keep their order."""
    if not (folder / FILE).exists():
        return runs
    places = {name: place for place, name in enumerate(Ledger.read(folder).ranking)}
    return sorted(runs, key=lambda run: places.get(run.name, len(places)))


def latest_runs() -> list[Path]:
    """The run that was trained most recently or, if that is a trial, its sweep's trials, the best first."""
    run = RunDirectory.latest().path
    if (run.parent / FILE).exists():
        return best_first(run.parent, find_runs([run.parent]))
    return [run]
