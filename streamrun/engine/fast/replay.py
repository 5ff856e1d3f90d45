"""Records the training step once for each batch layout, and replays it: as a CUDA graph, or from a tape on a CPU."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from streamrun.engine.callbacks import Callback
from streamrun.engine.diagnosis import explain_step
from streamrun.engine.fast import eligibility, proof, tape
from streamrun.engine.fast.cuda_graph import CudaRecorder
from streamrun.engine.fast.eligibility import NotReplayable
from streamrun.engine.fast.finite import NotFiniteFlag
from streamrun.engine.fast.guard import Guard
from streamrun.engine.fast.optimizers import FusedUpdate
from streamrun.engine.metrics import Metrics
from streamrun.engine.trainer import Trainer
from streamrun.graph import random_state
from streamrun.graph.values import Loss
from streamrun.loader.batch_sampler import Batch
from streamrun.loader.encoded_split import Layout, MicroBatch

_MOST_UNCHECKED = 1000  # steps, however rarely the run logs

Losses = dict[str, Loss]
Key = tuple[Layout, ...]  # of the micro-batches of a step


class Replay(Callback):
    """Wraps the trainer's step where replaying it is possible and worth it, and says why where it is not."""

    only_watches = True

    def on_train_start(self, trainer: Trainer) -> None:
        on_gpu = trainer.graph.device.type == "cuda"
        is_worthwhile = on_gpu or (trainer.ranks.size == 1 and tape.is_worthwhile(trainer))
        if not (trainer.settings.capture and is_worthwhile):
            return
        if blocker := eligibility.callback_blocker(trainer) or eligibility.known_blocker(trainer):
            trainer.say(f"The step is not replayed: {blocker}.")
            return
        trainer.train_data.bucketed = on_gpu
        recorder = CudaRecorder(trainer.graph.device) if on_gpu else tape.TapeRecorder()
        trainer.train_step = ReplayedStep(trainer, recorder)

    def on_epoch_start(self, trainer: Trainer) -> None:
        self._note_access(trainer)

    def on_log(self, trainer: Trainer, losses: dict[str, float | None]) -> None:
        if not all(callback.only_watches for callback in trainer.callbacks):
            self._note_access(trainer)

    def on_validation_end(self, trainer: Trainer, metrics: Metrics) -> None:
        self._note_access(trainer)

    def _note_access(self, trainer: Trainer) -> None:
        if isinstance(trainer.train_step, ReplayedStep):
            trainer.train_step.python_has_run = True


class _Recording(NamedTuple):
    replay: Callable[[], None]
    inputs: list[MicroBatch]  # it reads these tensors, and writes the following
    losses: Losses
    gradients: list[Tensor | None]


class _Unchecked(NamedTuple):
    """What it takes to run a step again."""

    step: int
    batches: Sequence[Batch]
    random_state: Tensor


class ReplayedStep:
    """Stands in for the plain step. The losses that it returns are good until its next call."""

    def __init__(self, trainer: Trainer, recorder: CudaRecorder | tape.TapeRecorder) -> None:
        self.trainer, self.recorder, self.guard = trainer, recorder, Guard(trainer)
        self.plain_step, (self.phase,) = trainer.train_step, trainer.phases
        self.device = trainer.graph.device
        self.python_has_run = False  # on the model, since the guard last looked at it

        self._recordings: dict[Key, _Recording] = {}
        self._last_replayed: _Recording | None = None
        self._met: set[Key] = set()
        self._ready: dict[Key, list[MicroBatch]] = {}  # the layouts that have warmed up, each with its last batch
        self._is_full = self._has_given_up = False

        # Nothing is read back after a step. A bad one, and all after it, are skipped and counted.
        self._not_finite = NotFiniteFlag.for_phase(self.phase)
        self._skipped = torch.zeros((), device=self.device)
        self._unchecked: list[_Unchecked] = []
        self._generator = random_state.device_generator(self.device)

        is_fused = FusedUpdate.suits(self.phase.optimizer)
        self._fused = FusedUpdate(self.phase.optimizer, self._not_finite.flag) if is_fused else None
        self._records_update = is_fused

    def __call__(self, batches: Sequence[Batch]) -> Losses:
        if self.python_has_run and not self._has_given_up:
            self.python_has_run = False
            if objection := self.guard.objection():
                self._give_up(objection)
        if self._fused and self._fused.follow_groups() and self._records_update:
            self._records_update = False  # a recording would keep the old settings
            self._recordings.clear()
            self._is_full = False
        if self._has_given_up or len(self._unchecked) == _MOST_UNCHECKED:
            self.synchronize()
        if self._has_given_up:
            with self._reading_tensors():  # as before, since a rate in a tensor is rounded otherwise on a GPU
                return self.plain_step(batches)

        self._unchecked.append(_Unchecked(self.trainer.step + 1, batches, self._generator.get_state()))
        micro_batches = [self.phase.data.feed(batch) for batch in batches]
        key = tuple([micro_batch.layout for micro_batch in micro_batches])
        recording = self._recordings.get(key)
        losses = self._replay(recording, micro_batches) if recording else self._run_and_record(key, micro_batches)
        if not self._records_update:
            self._update()
        return losses

    def synchronize(self) -> None:
        """If a step was skipped as not finite, it is run again the plain way, to say why."""
        unchecked, self._unchecked = self._unchecked, []
        skipped = int(self._skipped) if unchecked else 0
        if not skipped:
            return
        bad = unchecked[-skipped]
        self._generator.set_state(bad.random_state)
        try:
            self.plain_step(bad.batches)
            raise FloatingPointError("a loss or gradient was NaN or infinite, and was not when run again")
        except Exception as error:
            raise explain_step(error, bad.step, self.phase.data, bad.batches, self.trainer.ranks) from error

    def _step(self, inputs: list[MicroBatch]) -> Losses:
        """What is recorded."""
        losses = self.phase.forward_backward(inputs).losses
        self._not_finite.check([*self.phase.gradients(), *(loss.total for loss in losses.values())])
        self._skipped.add_(self._not_finite.flag)
        if self._records_update:
            self._update()
        return losses

    def _update(self) -> None:
        if not self._fused:
            self.synchronize()  # this optimizer cannot be told to skip a step
            for parameter in self.phase.parameters:
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.clone()  # it may keep this one, and a replay overwrites the other
        with self._reading_tensors():
            self.phase.update()

    def _reading_tensors(self) -> AbstractContextManager[None]:
        return self._fused.reading_tensors() if self._fused else nullcontext()

    def _replay(self, recording: _Recording, micro_batches: list[MicroBatch]) -> Losses:
        for slots, micro_batch in zip(recording.inputs, micro_batches, strict=True):
            for slot, tensor in zip(slots.tensors, micro_batch.tensors, strict=True):
                slot.copy_(tensor, non_blocking=True)
        try:
            recording.replay()
        except Exception:
            self._step(recording.inputs)  # fails too, and within a component that the message can name
            raise
        if recording is not self._last_replayed or not self._records_update:  # `.grad` holds other tensors
            for parameter, gradient in zip(self.phase.parameters, recording.gradients, strict=True):
                parameter.grad = gradient
            self._last_replayed = recording
        return recording.losses

    def _run_and_record(self, key: Key, micro_batches: list[MicroBatch]) -> Losses:
        """A layout first warms up on two or three steps. They are real steps, so nothing is trained twice."""
        inputs = [micro_batch.to(self.device, copy=True) for micro_batch in micro_batches]
        step = partial(self._step, inputs)
        if self._is_full:
            losses = step()
        elif key in self._ready:
            losses = self._record_and_prove(key, inputs)
        elif key in self._met:
            losses = self.recorder.warm_up(partial(self.guard.watch, step))
            if not self.guard.has_met_new_code:
                self._ready[key] = inputs
        else:
            losses = self.recorder.warm_up(step)  # not watched, since it may import or compile something
            self._met.add(key)
        self._last_replayed = None
        self.python_has_run = True
        return losses

    def _record_and_prove(self, key: Key, inputs: list[MicroBatch]) -> Losses:
        """Records on the last batch of this layout, and replays on the new one. Only the plain step's work is kept."""
        slots, changeable = self._ready.pop(key), self._changeable_tensors()
        has_room = self.recorder.has_room_for(3 * proof.size_in_bytes(changeable))
        if not has_room or len(self._recordings) == self.recorder.most_recordings:
            self._is_full = True
            if not self._recordings:
                self._give_up("a recording would not fit in memory beside it")
            return self._step(inputs)

        snapshot = proof.Snapshot(self.phase, changeable)
        try:
            replay, recorded_losses = self.recorder.record(partial(self._step, slots))
            recording = _Recording(replay, slots, recorded_losses, [each.grad for each in self.phase.parameters])
            replayed = snapshot.outcome_of(partial(self._replay, recording, inputs))
        except Exception as error:  # if the step itself is at fault, the plain one will show it
            self._give_up(str(error) if isinstance(error, NotReplayable) else f"replaying it failed ({error})")
            snapshot.restore()
            return self._step(inputs)

        snapshot.restore()
        losses = self._step(inputs)
        if differing := snapshot.difference(replayed, losses):
            self._give_up(f"a replay gave other {differing} than the plain step")
        else:
            self._recordings[key] = recording
        return losses

    def _changeable_tensors(self) -> proof.Groups:
        trained = set(self.phase.parameters)
        return {
            "weights": self.phase.parameters,
            "buffers": [tensor for tensor in self.guard.kept_tensors() if tensor not in trained],
            "optimizer states": self.guard.optimizer_tensors() if self._records_update else [],
            "metrics": [running for sums in self.phase.metrics.sums.values() for running in sums],
            "checks": [self._not_finite.flag, self._skipped],
        }

    def _give_up(self, reason: str) -> None:
        self._has_given_up = True
        self._recordings.clear()
        self._ready.clear()
        self.trainer.say(f"The step is not replayed: {reason}.")
