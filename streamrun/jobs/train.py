"""The `train` job: starts a run or goes on with one, and records how it ended."""

import secrets
import shlex
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from streamrun.config.layers import Overrides
from streamrun.config.yaml_text import to_yaml
from streamrun.engine import fast
from streamrun.engine.callbacks import Callback
from streamrun.engine.device import torch_settings
from streamrun.engine.diagnosis import explain
from streamrun.engine.distributed import Distributed, RankLost, launched_size
from streamrun.engine.state import restore_trainer
from streamrun.engine.trainer import Trainer
from streamrun.errors import Failure, Interrupted, Mistake
from streamrun.jobs.assemble import Assembly, assemble
from streamrun.jobs.build import Config, TrainingSetup, prepare
from streamrun.jobs.checkpointing import Checkpointing, CheckpointManager, frozen_weights
from streamrun.jobs.finish import Outcome, finish
from streamrun.jobs.listener import Listener
from streamrun.jobs.logger import ListenerCallback, RunLogger
from streamrun.jobs.provenance import now, own_modules, provenance
from streamrun.jobs.rank_agreement import require_shareable
from streamrun.jobs.resume import (
    Saved,
    adopt_choices,
    named_files,
    require_continuable,
    require_steps_left,
    share_threads,
)
from streamrun.jobs.signals import Signals, Stop
from streamrun.jobs.splits import data_notes
from streamrun.jobs.tracking import TrackerCallback
from streamrun.jobs.trained_rows import entries_of
from streamrun.rundir import checkpoints
from streamrun.rundir.directory import RunDirectory
from streamrun.trackers import RunInfo


def train(
    config: Config | TrainingSetup,
    overrides: Overrides = (),
    run_dir: Path | None = None,
    listener: Listener | None = None,
    ranks: Distributed | None = None,
    callbacks: Sequence[Callback] = (),
) -> Outcome:
    """Starts a run. If `run_dir` holds an unfinished run of the same experiment, goes on with that."""
    return _Job(run_dir, listener, ranks, callbacks, resuming=False).run(config, overrides)


def resume(
    run: Path,
    overrides: Overrides = (),
    listener: Listener | None = None,
    ranks: Distributed | None = None,
    callbacks: Sequence[Callback] = (),
) -> Outcome:
    """Goes on from the run's last checkpoint, with its own config."""
    return _Job(run, listener, ranks, callbacks, resuming=True).run(RunDirectory(run).config, overrides)


class _Job:
    """Every rank runs this. The main rank alone touches the run directory, and tells the others what it holds."""

    def __init__(
        self,
        path: Path | None,
        listener: Listener | None,
        ranks: Distributed | None,
        callbacks: Sequence[Callback],
        resuming: bool,
    ) -> None:
        self.path, self.callbacks, self.resuming = path, callbacks, resuming
        self.listener = listener or Listener()
        self.ranks = ranks or Distributed()
        self.directory = RunDirectory(path or Path())
        self.signals, self.stack = Signals(), ExitStack()
        self.saved: Saved | None = None
        self.checkpoint: tuple[dict[str, Any], dict[str, Any]] | None = None  # to go on from: weights, and the rest

    def run(self, config: Config | TrainingSetup, overrides: Overrides) -> Outcome:
        with self.stack:
            with self.ranks.sharing_mistakes():
                self.saved = self._open() if self.ranks.is_main else None
            self.saved, seed = self.ranks.broadcast_object((self.saved, secrets.randbelow(2**31)))
            if self.saved and self.saved.is_complete and not overrides:
                return self._finished_already(self.saved.record)
            with self.ranks.sharing_mistakes():
                setup = self._prepare(config, overrides, seed)
                self.stack.enter_context(torch_settings(setup.training, setup.graph.device))
                assembly = self._assemble(setup)
            require_shareable(setup, self.ranks)
            self.stack.enter_context(self.signals.handled())
            with self.ranks.sharing_mistakes():
                record = self._write_experiment(setup) if self.ranks.is_main else {}
            if self.ranks.is_main:
                return self._run_as_main(setup, assembly, record)
            return self._run_as_other_rank(assembly)

    def _open(self) -> Saved | None:
        """Takes the lock of a run that exists. A new directory is made only once the experiment has been checked."""
        directory = self.directory
        if self.resuming and directory.never_started:
            if directory.config.exists():
                return None
            raise Mistake(f"{directory} was stopped before it saved its config. Repeat the command that began it.")
        if self.resuming:
            RunDirectory.open(directory.path)
        elif self.path is None:
            return None
        elif not directory.record.is_file():
            directory.require_unused()
            return None
        self.stack.enter_context(directory.locked())
        if not self.resuming and directory.read_record()["status"] == "finished":
            raise Mistake(
                f"{directory} is in use already, by a finished run. Give a new or an empty directory, or train it "
                f"further with: {_resume_command(directory)} training.epochs=..."
            )
        return Saved.read(directory)

    def _prepare(self, config: Config | TrainingSetup, overrides: Overrides, seed: int) -> TrainingSetup:
        saved = self.saved
        if isinstance(config, TrainingSetup):
            setup = config
        elif saved is None:
            setup = prepare(config, overrides, seed=seed)
        else:
            setup = self._prepare_again(config, overrides, saved)
        if saved:
            adopt_choices(setup, saved)
            require_continuable(setup, saved, self.directory, may_change=self.resuming)
            if self.ranks.size > saved.record["ranks"]:
                share_threads(setup, self.resuming)
        return setup

    def _prepare_again(self, config: Config, overrides: Overrides, saved: Saved) -> TrainingSetup:
        # The user's modules come from where they were written, so that a fix counts. The copies are the fallback.
        folders = [Path(folder) for folder in saved.record["module_folders"]] if self.resuming else []
        try:
            return prepare(config, overrides, fitted=saved.fitted, folders=folders, seed=saved.record["config"]["seed"])
        except Mistake as mistake:
            raise Mistake(f"{self.directory} holds a run, and it cannot go on like this:", *mistake.problems) from None

    def _assemble(self, setup: TrainingSetup) -> Assembly:
        if not (self.saved and self.saved.last):
            return assemble(setup, self.ranks)
        self.checkpoint, self.saved.last = self.saved.last, None
        weights, state = self.checkpoint
        setup.model.load_weights(weights)  # before encoding, which may run frozen components
        assembly = assemble(setup, self.ranks)
        restore_trainer(assembly.trainer, state["loop"])
        require_steps_left(assembly.trainer, setup, self.saved, self.directory)
        return assembly

    def _write_experiment(self, setup: TrainingSetup) -> dict[str, Any]:
        """run.json comes last: a directory without it can be started over."""
        if not self.saved:
            self.directory = RunDirectory.create(setup.experiment.name, self.path)
            self.stack.enter_context(self.directory.locked())
            self.directory.require_unused()  # another process may have been quicker
        directory = self.directory
        directory.remove_partial_files()
        # The user's own modules lie beside the saved config as they did beside the first, so the run can be moved.
        for relative, file in own_modules(setup).items():
            content, copy = file.read_bytes(), directory.path / relative
            if self.saved and copy.exists() and copy.read_bytes() != content:
                self.listener.say(f"{file} has changed since the run began. The run goes on with it as it is now.")
            directory.write(copy, content)
        if not self.checkpoint:
            trained_rows = [*setup.warm_start.trained_rows, *entries_of(setup.rows("train").values())]
            fitted = setup.graph.fitted() | {"loaded": setup.warm_start.settings, "trained_rows": trained_rows}
            directory.write(directory.encoders, checkpoints.with_checksum(checkpoints.pack_json(fitted)))
            if frozen := frozen_weights(setup.model, setup.graph):
                directory.write(directory.frozen, checkpoints.with_checksum(checkpoints.pack(frozen, {})))
        directory.write(directory.config, to_yaml(setup.resolved()).encode())
        record: dict[str, Any] = {"name": setup.experiment.name, "status": "running", "reason": None}
        record |= {"started": now(), "resumed": [], "ended": None, "ranks": self.ranks.size, **provenance(setup)}
        record["named_files"] = named_files(setup)
        if self.saved:
            before = self.saved.record
            record |= {"started": before["started"], "git": before["git"], "resumed": [*before["resumed"], now()]}
            if self.resuming:
                record["module_folders"] = before["module_folders"]
        directory.write_record(record)
        directory.keep_spare_room()
        return record

    def _run_as_main(self, setup: TrainingSetup, assembly: Assembly, record: dict[str, Any]) -> Outcome:
        started, trainer, directory = time.perf_counter(), assembly.trainer, self.directory
        with self._ending_recorded(record, trainer):
            lines = self.checkpoint[1]["lines"] if self.checkpoint else {}
            logger = self.stack.enter_context(closing(RunLogger(directory, assembly.score_names, lines)))
            reporters: list[Callback] = [ListenerCallback(self.listener, assembly.total_steps), logger]
            if setup.trackers:
                run = RunInfo(setup.experiment.name, directory.path, setup.resolved(), trainer.step)
                reporters.append(TrackerCallback(setup.trackers, run))
            with closing(CheckpointManager(directory, trainer, logger)) as manager:
                self._add_callbacks(assembly, reporters, manager)
                self.stack.callback(lambda: trainer.emit("on_run_end", directory.status()))
                self._announce(assembly)
                if self.checkpoint:
                    manager.repair(*self.checkpoint)
                    self.checkpoint = None  # it is as large as the model and the optimizer
                trainer.fit()
            with self.signals.at_once():
                outcome = finish(setup, assembly, directory)
            outcome.summary.insert(0, f"Finished in {time.perf_counter() - started:.1f} s: {outcome.reason}.")
            for line in outcome.summary:
                logger.log.write_line(line)
        ending = {"status": "finished", "reason": outcome.reason, "ended": now()}
        directory.free_spare_room()
        directory.write_record(record | ending | {"best": outcome.best, "scores": outcome.scores})
        return outcome

    def _run_as_other_rank(self, assembly: Assembly) -> Outcome:
        self.checkpoint = None
        self._add_callbacks(assembly, reporters=[], manager=None)
        try:
            assembly.trainer.fit()
        except Stop as stop:
            raise Interrupted(stop.signal, f"Rank {self.ranks.rank} has stopped.") from None
        return Outcome(self.directory, str(assembly.trainer.finished), {})

    def _add_callbacks(self, assembly: Assembly, reporters: list[Callback], manager: CheckpointManager | None) -> None:
        """The caller's come first, so that the others see what they have done."""
        checkpointing = Checkpointing(manager, self.signals)
        for callback in (*self.callbacks, *reporters, assembly.early_stopping, checkpointing, *fast.callbacks()):
            assembly.trainer.add_callback(callback)

    def _announce(self, assembly: Assembly) -> None:
        trainer = assembly.trainer
        rows = ", ".join(f"{data.size:,} {split}" for split, data in assembly.splits.items())
        size = sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad)
        ranks = f", with {self.ranks.size} ranks," if self.ranks.size > 1 else ""
        trainer.say(f"Training {size:,} weights on {trainer.graph.device}{ranks} into {self.directory}. Rows: {rows}.")
        for note in (*data_notes(assembly.splits), *trainer.sampler.notes()):
            trainer.say(note)
        if self.checkpoint:
            trainer.say(f"Going on after step {trainer.step:,}.")
        elif self.saved:
            trainer.say("The run had no checkpoint yet, so it starts over.")

    @contextmanager
    def _ending_recorded(self, record: dict[str, Any], trainer: Trainer) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            command, step = _resume_command(self.directory), trainer.step
            if self.ranks.size > 1:
                command += f" --devices {self.ranks.size}" if launched_size() == 1 else "  # or the same launch again"
            if isinstance(error, KeyboardInterrupt):
                number = getattr(error, "signal", signal.SIGINT)
                reason = f"Stopped by {signal.Signals(number).name} after step {step:,}."
                self._record_ending(record, "interrupted", reason)
                raise Interrupted(number, f"{reason} To go on:\n{command}") from None
            reason = _worded(error, f"After step {step:,}", trainer)
            self._record_ending(record, "failed", reason)
            raise Failure(f"{reason}\nOnce the cause is gone: {command}") from error

    def _record_ending(self, record: dict[str, Any], status: str, reason: str) -> None:
        self.directory.free_spare_room()
        with suppress(Failure, OSError):  # the disk may be why it failed
            self.directory.write_record(record | {"status": status, "reason": reason, "ended": now()})
            with self.directory.log.open("a", encoding="utf-8", errors="backslashreplace") as log:
                log.write(f"{reason}\n")

    def _finished_already(self, record: dict[str, Any]) -> Outcome:
        summary = [f"{self.directory} is finished already: {record['reason']}. To train on, add training.epochs=..."]
        return Outcome(self.directory, record["reason"], record["best"], record["scores"], summary=summary)


def _worded(error: Exception, when: str, trainer: Trainer) -> str:
    if isinstance(error, RankLost | Mistake):
        return f"{when}: {error}"
    return str(error if isinstance(error, Failure) else explain(error, when, trainer.train_data, []))


def _resume_command(directory: RunDirectory) -> str:
    return f"streamrun train --resume {shlex.quote(str(directory))}"
