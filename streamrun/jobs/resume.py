"""What a run has saved, and whether an experiment can resume from it."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from streamrun.config.yaml_text import to_yaml
from streamrun.engine.trainer import Trainer
from streamrun.errors import Mistake, Problem, Problems, shown
from streamrun.files.cache import key_of
from streamrun.graph import encoding
from streamrun.graph.declaration import ENCODER, EXPORTER
from streamrun.jobs.build import TrainingSetup
from streamrun.jobs.provenance import data_fingerprints
from streamrun.rundir import checkpoints
from streamrun.rundir.directory import RunDirectory

# Parameters have done their work in other keys, and files are compared by content.
_NEVER_COMPARED = re.compile(r"parameters(\..*)?|data\.[^.]+\.\w+\.files(\..*)?")
_CAN_CHANGE = re.compile(
    r"pipeline\.[^.]+\.lr|training\.("
    r"epochs|steps|warmup|clip_norm|clip_value|validate_every|finish_curriculum|log_every|checkpoint_every|"
    r"checkpoint_seconds|keep|device|precision|threads|scoring_batch_size|capture|deterministic|rank_timeout|"
    r"trackers|optimizer\.(lr|weight_decay|betas|eps)|schedule(\..*)?|stop_at(\..*)?|early_stopping(\.patience|\.min_delta)?)"
)
_LIMITS = ("training.epochs", "training.steps")
_STOPPING_RULES = ("training.early_stopping", "training.stop_at")
_CHOSEN_BY_MACHINE = ("threads", "scoring_batch_size")
_ABSENT = "not set"


@dataclass
class Saved:
    """All that resuming needs. The main rank reads it and sends it to the other ranks."""

    record: dict[str, Any]
    fitted: dict[str, Any] | None = None  # None, like `last`, before the first checkpoint
    last: tuple[dict[str, Any], dict[str, Any]] | None = None  # its weights, and the rest
    is_complete: bool = False  # finished, and its config.yaml asks for no more

    @classmethod
    def read(cls, directory: RunDirectory) -> "Saved":
        saved, present = cls(directory.read_record()), directory.checkpoints()
        if present or saved.record["status"] == "finished":
            saved.last = checkpoints.read(directory.checkpoint("last"))
            _, state = saved.last
            saved.fitted = json.loads(checkpoints.read_checked(directory.encoders))
            if "loop" not in state:
                raise Mistake(f"{shown(directory.checkpoint('last'))} holds only weights, so it cannot be continued.")
            last_is_best = "best" in state["twins"]
            has_validated = bool(state["loop"]["standing"]["history"])
            if not last_is_best and ("best" in present or has_validated):
                checkpoints.read_checked(directory.checkpoint("best"))  # finds damage now, and not after training
        if saved.record["status"] == "finished" and directory.config.is_file():
            saved.is_complete = directory.config.read_bytes() == to_yaml(saved.record["config"]).encode()
        return saved


def adopt_choices(setup: TrainingSetup, saved: Saved) -> None:
    """What the config leaves to the machine stays as the run's first machine chose it."""
    for name in _CHOSEN_BY_MACHINE:
        if _written(setup, f"training.{name}") is None:
            setattr(setup.experiment.training, name, saved.record["config"]["training"][name])


def share_threads(setup: TrainingSetup, from_own_config: bool) -> None:
    """More ranks than before cannot each have the threads that were chosen for fewer."""
    training = setup.experiment.training
    if from_own_config:  # a run's own config.yaml always states them
        set_by_user = "training.threads" in dict(setup.experiment.overrides)
    else:
        set_by_user = bool(_written(setup, "training.threads"))
    if not set_by_user:
        training.threads = min(training.threads or 1, torch.get_num_threads())


def changes(setup: TrainingSetup, saved: Saved) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each key that differs."""
    config = json.loads(json.dumps(setup.resolved()))  # through JSON, as the record was
    changed = {}
    for key, old, new in _differences(saved.record["config"], config, ""):
        # A key that the record lacks and nobody wrote is a default that a later release has added.
        is_new_default = old is _ABSENT and _written(setup, key) is None
        if not is_new_default and not _NEVER_COMPARED.fullmatch(key):
            changed[key] = (old, new)
    return changed


def require_continuable(setup: TrainingSetup, saved: Saved, directory: RunDirectory, may_change: bool) -> None:
    problems = Problems()
    for key, (old, new) in changes(setup, saved).items():
        if not _can_change(key, setup, saved):
            advice = "A run cannot go on with that changed. Start a new one, in another directory."
        elif not may_change:
            advice = f"To change it, run: streamrun train --resume {directory} {key}=..."
        else:
            continue
        message = f"is {_as_text(new)} here, and {_as_text(old)} in {directory}. {advice}"
        problems.add(message, setup.experiment.place(key), key)
    if not problems.found:  # another seed or share also gives other rows
        for problem in _changed_data(setup, saved.record["data"]):
            problems.add(*problem)
    if not problems.found:
        for name, digest in named_files(setup).items():
            if digest != saved.record["named_files"].get(name):
                message = "the files that its cells name have changed since the run began."
                problems.add(*setup.graph.nodes[name].problem(f"{message} Restore them, or start a new run."))
    problems.raise_any()


def named_files(setup: TrainingSetup) -> dict[str, str]:
    """A digest for each encoder that reads files of its own, as `image` does for a column of paths."""
    graph, splits = setup.graph, list(map(setup.rows, setup.splits))
    found = {node.name: [encoding.named_files(graph, node, rows) for rows in splits] for node in graph.having(ENCODER)}
    return {name: key_of(digests) for name, digests in found.items() if any(digests)}


def require_steps_left(trainer: Trainer, setup: TrainingSetup, saved: Saved, directory: RunDirectory) -> None:
    """A changed stopping rule revokes an early stop. A new limit must leave something to train."""
    changed = changes(setup, saved)
    if any(key.startswith(_STOPPING_RULES) for key in changed):
        trainer.progress.stopped = None
    if trainer.finished and (saved.record["status"] == "finished" or changed.keys() & _LIMITS):
        remedy = " or ".join(_STOPPING_RULES if trainer.progress.stopped else _LIMITS)
        raise Mistake(
            f"{directory} would take no further step after step {trainer.step:,} ({trainer.finished}). Change {remedy}."
        )


def _can_change(key: str, setup: TrainingSetup, saved: Saved) -> bool:
    section, _, rest = key.partition(".")
    name, _, parameter = rest.partition(".")
    if section == "training" and name in ("batch_size", "accumulate"):
        return _splits_batches(setup, saved.record["config"]["training"])
    node = setup.graph.nodes.get(name)
    if section == "pipeline" and node and node.role == EXPORTER:
        return bool(parameter) or name not in saved.record["config"]["pipeline"]
    return bool(_CAN_CHANGE.fullmatch(key))


def _splits_batches(setup: TrainingSetup, old: Mapping[str, Any]) -> bool:
    """Each step has as many rows as before, in smaller batches: the way out of running out of memory."""
    new = setup.experiment.training
    factor, rest = divmod(new.accumulate, old["accumulate"])
    size = new.batch_size
    joined = {name: rows * factor for name, rows in size.items()} if isinstance(size, dict) else size * factor
    return not rest and joined == old["batch_size"]


def _changed_data(setup: TrainingSetup, recorded: Mapping[str, Any]) -> Iterator[Problem]:
    for name, now in data_fingerprints(setup).items():
        then = recorded[name]
        splits = [split for split, rows in now["splits"].items() if rows != then["splits"].get(split)]
        if splits:
            cause = _why_rows_differ(then["files"], now["files"])
            message = f"the {' and '.join(splits)} rows are not those that the run began with: {cause}."
            place = setup.experiment.place(f"data.{name}.{splits[0]}")
            yield Problem(f"{message} Restore the data, or start a new run.", place, f"data.{name}")


def _why_rows_differ(old_digests: Mapping[str, str], new_digests: Mapping[str, str]) -> str:
    changed = [file for file, digest in new_digests.items() if digest not in old_digests.values()]
    if changed:
        return f"{_listed(changed)} changed"
    missing = [file for file, digest in old_digests.items() if digest not in new_digests.values()]
    if missing:
        return f"{_listed(missing)} went missing"
    return "the files' order changed"


def _differences(old: Any, new: Any, key: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name, _ABSENT), new.get(name, _ABSENT), f"{key}.{name}" if key else name)
        if key == "data" and old.keys() == new.keys() and list(old) != list(new):  # the order lays out a batch
            yield key, list(old), list(new)
    elif old != new:
        yield key, old, new


def _written(setup: TrainingSetup, key: str) -> Any:
    """The value that the user gave a dotted key, or None."""
    tree: Any = setup.experiment.tree
    for name in key.split("."):
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def _as_text(value: Any) -> str:
    if value is None:
        return _ABSENT
    return value if isinstance(value, str) else json.dumps(value)[:80]


def _listed(files: list[str]) -> str:
    text = ", ".join(files[:3])
    if len(files) > 3:
        text += f" and {len(files) - 3:,} more"
    return text
