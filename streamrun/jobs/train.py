"""The `train` job: starts a run or goes on with one, and records how it ended."""

import secrets
import shlex
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from streamrun.config.layers import Overrides
from streamrun.config.yaml_text import to_yaml
from streamrun.engine.device import torch_settings
from streamrun.engine.diagnosis import explain
from streamrun.engine.distributed import Distributed, RankLost, launched_size
from streamrun.engine.trainer import Trainer
from streamrun.errors import Failure, Interrupted, Mistake
from streamrun.jobs.assemble import Assembly, assemble, data_notes
from streamrun.jobs.build import Config, Setup, prepare
from streamrun.jobs.checkpointing import frozen_weights
from streamrun.jobs.finish import Outcome, conclude
from streamrun.jobs.listener import Listener, together
from streamrun.jobs.logger import Follower, Recorder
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
from streamrun.jobs.tracking import Tracking
from streamrun.jobs.trained_rows import entries_of
from streamrun.rundir import checkpoints
from streamrun.rundir.directory import RunDirectory


def train(
    config: Config | Setup,
    overrides: Overrides = (),
    run_dir: Path | None = None,
    listener: Listener | None = None,
    ranks: Distributed | None = None,
) -> Outcome:
    """Starts a run. If `run_dir` holds an unfinished run of the same experiment, goes on with that."""
    return _Job(run_dir, listener, ranks, resuming=False).run(config, overrides)


def resume(
    run: Path, overrides: Overrides = (), listener: Listener | None = None, ranks: Distributed | None = None
) -> Outcome:
    """Goes on from the run's last checkpoint, with its own config."""
    return _Job(run, listener, ranks, resuming=True).run(RunDirectory(run).config, overrides)


class _Job:
    """Every rank runs this. The leader alone touches the run directory, and tells the others what it holds."""

    def __init__(self, path: Path | None, listener: Listener | None, ranks: Distributed | None, resuming: bool) -> None:
        self.path, self.listener, self.ranks, self.resuming = (
            path,
            listener or Listener(),
            ranks or Distributed(),
            resuming,
        )
        self.directory = RunDirectory(path or Path())
        self.signals, self.stack = Signals(), ExitStack()
        self.saved: Saved | None = None
        self.last: tuple[dict[str, Any], dict[str, Any]] | None = None  # its weights and the rest

    def run(self, config: Config | Setup, overrides: Overrides) -> Outcome:
        with self.stack:
            with self.ranks.together():
                self.saved = self._open() if self.ranks.is_main else None
            self.saved, seed = self.ranks.broadcast_object((self.saved, secrets.randbelow(2**31)))
            if self.saved and self.saved.is_complete and not overrides:
                return self._finished_already(self.saved.record)
            with self.ranks.together():
                setup = self._prepare(config, overrides, seed)
                self.stack.enter_context(torch_settings(setup.experiment.training, setup.graph.device))
                assembly = self._assemble(setup)
            require_shareable(setup, self.ranks)
            self.stack.enter_context(self.signals.handled())
            with self.ranks.together():
                record = self._write_experiment(setup) if self.ranks.is_main else {}
            return self._lead(setup, assembly, record) if self.ranks.is_main else self._follow(assembly.loop)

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

    def _prepare(self, config: Config | Setup, overrides: Overrides, seed: int) -> Setup:
        if not (saved := self.saved):
            return config if isinstance(config, Setup) else prepare(config, overrides, seed=seed)
        # The user's modules come from where they were written, so that a fix counts. The copies are the fallback.
        folders = [Path(folder) for folder in saved.record["module_folders"] if self.resuming]
        try:
            setup = (
                config
                if isinstance(config, Setup)
                else prepare(
                    config, overrides, fitted=saved.fitted, folders=folders, seed=saved.record["config"]["seed"]
                )
            )
        except Mistake as mistake:
            raise Mistake(f"{self.directory} holds a run, and it cannot go on like this:", *mistake.problems) from None
        adopt_choices(setup, saved)
        require_continuable(setup, saved, self.directory, may_change=self.resuming)
        if self.ranks.size > saved.record["ranks"]:
            share_threads(setup, self.resuming)
        return setup

    def _assemble(self, setup: Setup) -> Assembly:
        if not (self.saved and self.saved.last):
            return assemble(setup, self.ranks)
        self.last = weights, state = self.saved.last
        self.saved.last = None
        setup.graph.load_weights(weights)  # before encoding, which may run frozen components
        assembly = assemble(setup, self.ranks)
        assembly.loop.restore(state["loop"])
        require_steps_left(assembly.loop, setup, self.saved, self.directory)
        return assembly

    def _write_experiment(self, setup: Setup) -> dict[str, Any]:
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
        if not self.last:
            trained_rows = [*setup.loads.trained_rows, *entries_of(setup.rows("train").values())]
            fitted = setup.graph.fitted() | {"loaded": setup.loads.settings, "trained_rows": trained_rows}
            directory.write(directory.encoders, checkpoints.with_checksum(checkpoints.pack_json(fitted)))
            if frozen := frozen_weights(setup.graph):
                directory.write(directory.frozen, checkpoints.with_checksum(checkpoints.pack(frozen, {})))
        directory.write(directory.config, to_yaml(setup.resolved()).encode())
        record: dict[str, Any] = {"name": setup.experiment.name, "status": "running", "reason": None}
        record |= {"started": now(), "resumed": [], "ended": None, "ranks": self.ranks.size, **provenance(setup)}
        record["named_files"] = named_files(setup)
        if before := self.saved and self.saved.record:
            record |= {key: before[key] for key in ("started", "git", *["module_folders"] * self.resuming)}
            record["resumed"] = [*before["resumed"], now()]
        directory.write_record(record)
        directory.keep_spare_room()
        return record

    def _lead(self, setup: Setup, assembly: Assembly, record: dict[str, Any]) -> Outcome:
        started, loop, directory, listener = time.perf_counter(), assembly.loop, self.directory, self.listener
        with self._ending_recorded(record, assembly):
            if setup.trackers:
                listener = together(listener, Tracking(setup, listener))
            listener.opened(directory, setup, loop.progress.step)
            self.stack.callback(lambda: listener.closed(directory.status()))
            lines = self.last[1]["lines"] if self.last else {}
            with closing(Recorder(directory, assembly, listener, self.signals, lines)) as recorder:
                self._announce(recorder)
                if self.last:
                    recorder.keeper.repair(*self.last)
                self.last = None
                listener.assembled(assembly)
                listener.training(loop.progress, assembly.total_steps)
                try:
                    self._train(loop, recorder)
                finally:
                    listener.trained()
                    recorder.keeper.wait()
                with self.signals.at_once():
                    outcome = conclude(setup, recorder)
                outcome.summary.insert(0, f"Finished in {time.perf_counter() - started:.1f} s: {outcome.reason}.")
                for line in outcome.summary:
                    recorder.log.line(line)
        ending = {"status": "finished", "reason": outcome.reason, "ended": now()}
        directory.free_spare_room()
        directory.write_record(record | ending | {"best": outcome.best, "scores": outcome.scores})
        return outcome

    def _follow(self, loop: Trainer) -> Outcome:
        self.last = None
        try:
            self._train(loop, Follower(self.signals))
        except Stop as stop:
            raise Interrupted(stop.signal, f"Rank {self.ranks.rank} has stopped.") from None
        return Outcome(self.directory, str(loop.reason()), {})

    def _train(self, loop: Trainer, observer: Recorder | Follower) -> None:
        graph = loop.graph
        self.ranks.begin_training(graph.device, loop.training.rank_timeout)
        self.ranks.share(weight for module in graph.modules().values() for weight in module.parameters())
        if not loop.progress.step and any(node.common.load for node in graph.nodes.values()):
            observer.save(loop.state(), None, False)  # from here on, the run needs no other
        if number := loop.run(observer):
            raise Stop(number)

    def _announce(self, recorder: Recorder) -> None:
        loop, stores = recorder.assembly.loop, recorder.assembly.stores
        rows = ", ".join(f"{store.size:,} {split}" for split, store in stores.items())
        size = sum(weight.numel() for weight in loop.step.model_weights)
        ranks = f", with {self.ranks.size} ranks," * (self.ranks.size > 1)
        recorder.say(f"Training {size:,} weights on {loop.graph.device}{ranks} into {self.directory}. Rows: {rows}.")
        for note in (*data_notes(stores), *loop.plan.notes()):
            recorder.say(note)
        if self.last:
            recorder.say(f"Going on after step {loop.progress.step:,}.")
        elif self.saved:
            recorder.say("The run had no checkpoint yet, so it starts over.")

    @contextmanager
    def _ending_recorded(self, record: dict[str, Any], assembly: Assembly) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            command, step = _resume_command(self.directory), assembly.loop.progress.step
            if self.ranks.size > 1:
                command += f" --devices {self.ranks.size}" if launched_size() == 1 else "  # or the same launch again"
            if isinstance(error, KeyboardInterrupt):
                number = getattr(error, "signal", signal.SIGINT)
                reason = f"Stopped by {signal.Signals(number).name} after step {step:,}."
                self._record_ending(record, "interrupted", reason)
                raise Interrupted(number, f"{reason} To go on:\n{command}") from None
            reason = _worded(error, f"After step {step:,}", assembly)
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


def _worded(error: Exception, when: str, assembly: Assembly) -> str:
    if isinstance(error, RankLost | Mistake):
        return f"{when}: {error}"
    return str(error if isinstance(error, Failure) else explain(error, when, assembly.loop.store, []))


def _resume_command(directory: RunDirectory) -> str:
    return f"streamrun train --resume {shlex.quote(str(directory))}"
