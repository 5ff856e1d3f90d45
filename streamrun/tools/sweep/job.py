"""Plans a sweep, checks every trial, and runs those that are not finished."""

import shlex
from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from streamrun.errors import Interrupted, Mistake, Problem, shown
from streamrun.files import cache
from streamrun.files.atomic import replacing
from streamrun.jobs.listener import Listener
from streamrun.jobs.train import resume, train
from streamrun.jobs.warm_start_seed import source_run_seed
from streamrun.rundir.directory import RunDirectory
from streamrun.rundir.summary import Summary, write_rows
from streamrun.tools.sweep import workers
from streamrun.tools.sweep.checking import Base, Checked, blame, check, common_goal
from streamrun.tools.sweep.ledger import FILE, Ledger, Request
from streamrun.tools.sweep.results import Group, Trial, ranked, summary_rows
from streamrun.tools.sweep.search import Search
from streamrun.tools.sweep.space import Point, check_size, product, read_space, spelled

QUICK_TO_CHECK = 50


def run_sweep(request: Request, folder: Path | None, jobs: int | None, listener: Listener) -> "Sweep":
    # What checking reads, fits and encodes stays in memory, where the forked trials find it.
    with workers.forkable() as threads, cache.in_memory():
        sweep = Sweep(request, folder, listener)
        if signal := sweep.run(jobs, threads):
            command = f"streamrun sweep --resume {shlex.quote(str(sweep.directory))}"
            raise Interrupted(signal, f"The sweep was interrupted. Continue it with: {command}")
    return sweep


class Sweep:
    """Making one checks its trials. A `folder` that holds the same sweep is continued."""

    def __init__(self, request: Request, folder: Path | None, listener: Listener) -> None:
        self.request, self.listener = request, listener
        self.space, self.base = read_space(request.words, bool(request.search)), Base(Path(request.config))
        if request.search and not self.space.axes:
            raise Mistake("there is nothing to search. Give a range, as in training.optimizer.lr=1e-4..1e-1:log.")
        if not (self.space.axes or self.space.repeats or request.seeds or request.folds):
            raise Mistake("there is nothing to sweep. Give key=a,b, --seeds N or --folds K.")
        first = self.base.experiment(self.space.fixed | self.space.samples()[0])
        earlier = _earlier(folder, request)
        # Where the config has no seed, one is drawn for all trials: they then share their splits.
        lent = source_run_seed(first)
        self.ledger = earlier or Ledger(request, first.seed if lent is None else lent)
        self.fixed = {"seed": str(self.ledger.seed)} | self.space.fixed
        self.repeats = self._repeats(list(first.data))
        points = self.space.samples() if request.search else self.space.grid()
        self.points_wanted = request.trials or len(points)
        check_size(self.points_wanted * len(self.repeats))
        self.search = request.search and Search(self.space, request.search, self.points_wanted, self.ledger.seed)

        self.checked = self._check(points)
        self.goal = common_goal(self.checked, request.rank)
        if self.goal is None and (request.search or request.rank):
            raise Mistake("trials are ranked on validation, and there is no such split. Add one, or give --folds K.")
        digest = cache.key_of([trial.digest for trial in self.checked])
        if earlier and earlier.digest != digest:
            config = shown(Path(request.config))
            raise Mistake(f"{config} or its data has changed since this sweep began. Undo that, or start a new one.")
        self.ledger.request, self.ledger.digest = request, digest
        self.ledger.points = self.ledger.points if request.search else points
        while request.search == "random" and (point := self._propose([])):
            self._check([point])
        self.directory = RunDirectory(folder) if folder and earlier else RunDirectory.create(first.name, folder)
        self.directory.lock = self.directory.path / "sweep.lock"  # or it would pass for a run that never began
        self.summary = self.directory.path / "summary.csv"
        self.groups: list[Group] = []

    @property
    def trials(self) -> list[Trial]:
        return [trial for group in self.groups for trial in group.trials]

    def run(self, jobs: int | None, threads: int) -> int | None:
        """`threads` is the most that a trial may choose. Returns the signal that stopped the sweep, if one did."""
        size = (self.points_wanted if self.request.search == "tpe" else len(self.ledger.points)) * len(self.repeats)
        slots = workers.choose_slots([trial.needs for trial in self.checked], size, jobs, *workers.machine())
        slots = [slot._replace(threads=min(slot.threads, threads)) for slot in slots]
        with self.directory.locked(), workers.Workers(slots) as pool:
            waiting = deque(
                trial for point in self.ledger.points for trial in self._add(point) if trial.status != "finished"
            )
            done = len(self.trials) - len(waiting)
            self.ledger.failures.clear()
            self._save()
            already = f", {done} of them finished already" * bool(done)
            self.listener.say(
                f"{size} trial{'s' * (size > 1)}{already}, {len(slots)} at a time, into {self.directory}."
            )
            running: dict[str, Trial] = {}
            while True:
                while pool.free and not pool.signal and (waiting or self._extend(waiting)):
                    trial = waiting.popleft()
                    running[trial.name] = trial
                    trial.status, settings = "running", self.fixed | trial.point | trial.repeat
                    pool.start(trial.name, partial(_train, self.base, settings, self.directory.path / trial.name))
                if not running:
                    return pool.signal
                name, reason = pool.next_ended()
                self._ended(trial := running.pop(name), reason, bool(pool.signal))
                done += trial.status != "interrupted"
                self.listener.say(f"{done:>{len(str(size))}}/{size}  {self._describe(trial)}")
                # Writing all rows after each of thousands of trials would take longer than they do.
                if not running or done % (1 + size // 100) == 0:
                    self._save()

    def _repeats(self, datasets: list[str]) -> list[Point]:
        axes, request = dict(self.space.repeats), self.request
        if request.seeds:
            if "seed" in axes:
                raise Mistake("give --seeds or seed=a,b, not both.")
            axes["seed"] = [str(self.ledger.seed + number) for number in range(request.seeds)]
        if not request.folds:
            return product(axes)
        if any(key.endswith((".fold", ".folds")) for key in (*axes, *self.space.axes, *self.space.fixed)):
            raise Mistake("--folds sets 'folds' and 'fold' itself.")
        self.fixed |= {f"data.{name}.folds": str(request.folds) for name in datasets}
        folds = [{f"data.{name}.fold": str(fold) for name in datasets} for fold in range(request.folds)]
        return [repeat | fold for repeat in product(axes) for fold in folds]

    def _check(self, points: list[Point]) -> list[Checked]:
        trials = [point | repeat for point in points for repeat in self.repeats]
        if len(trials) > QUICK_TO_CHECK:
            self.listener.say(f"Checking {len(trials):,} trials.")
        found: dict[Problem, list[Point]] = {}
        checked: dict[str, tuple[Point, Checked]] = {}
        for settings in trials:
            try:
                trial = check(self.base, self.fixed | settings, self.request.rank)
                if (twin := checked.setdefault(trial.digest, (settings, trial))[0]) is not settings:
                    raise Mistake(f"{spelled(twin)} and {spelled(settings)} are the same experiment.")
            except Mistake as mistake:
                for problem in mistake.problems:
                    found.setdefault(problem, []).append(settings)
        if found:
            raise blame(found, len(trials))
        return [trial for _, trial in checked.values()]

    def _propose(self, groups: list[Group]) -> Point | None:
        if not self.search or len(self.ledger.points) >= self.points_wanted:
            return None
        running = [any(trial.status in ("waiting", "running") for trial in group.trials) for group in groups]
        costs = [None if busy else group.cost(self.goal) for busy, group in zip(running, groups, strict=True)]
        if point := self.search.propose(self.ledger.points, costs):
            self.ledger.points.append(point)
        return point

    def _extend(self, waiting: deque[Trial]) -> bool:
        """Adds the trials of a search's next point."""
        if self.request.search == "tpe" and (point := self._propose(self.groups)):
            self.ledger.write(self.directory.path)
            waiting.extend(self._add(point))
        return bool(waiting)

    def _add(self, point: Point) -> list[Trial]:
        before = len(self.groups) * len(self.repeats)
        trials = [Trial(f"{before + number:03}", point, repeat) for number, repeat in enumerate(self.repeats, 1)]
        self.groups.append(Group(trials))
        for trial in trials:
            self._look_at(trial)
            if (run := trial.run) and self.ledger.configs.get(trial.name) not in (None, cache.key_of(run.config)):
                raise Mistake(f"{run.directory} has since been trained with other settings. Move it out of the sweep.")
            trial.status = "finished" if trial.run and trial.run.status == "finished" else "waiting"
        return trials

    def _look_at(self, trial: Trial) -> None:
        with suppress(Mistake):
            trial.run = Summary.read(self.directory.path / trial.name)

    def _ended(self, trial: Trial, reason: str | None, stopping: bool) -> None:
        self._look_at(trial)
        if trial.run:
            self.ledger.configs[trial.name] = cache.key_of(trial.run.config)
        recorded = trial.run and trial.run.status
        if recorded == "finished":
            trial.status = "finished"
        elif stopping and recorded != "failed":
            trial.status = "interrupted"
        else:
            trial.status = "failed"
            trial.reason = self.ledger.failures[trial.name] = reason or "its directory cannot be read."

    def _describe(self, trial: Trial) -> str:
        score = self.goal and trial.score("validation", self.goal.name)
        outcome = trial.status if score is None else f"{self.goal} {score:#.4g}"
        return f"trial {trial.name}  {spelled(trial.labels)}  {outcome}{f': {trial.reason}' * bool(trial.reason)}"

    def _save(self) -> None:
        self.ledger.ranking = [trial.name for _, group in ranked(self.groups, self.goal) for trial in group.trials]
        self.ledger.write(self.directory.path)
        if self.groups:
            with replacing(self.summary, sync=False) as stream:
                write_rows(stream, summary_rows(self.groups, self.goal))


def _earlier(folder: Path | None, request: Request) -> Ledger | None:
    if folder is None:
        return None
    if not (folder / FILE).exists():
        RunDirectory(folder).require_unused()
        return None
    ledger = Ledger.read(folder)
    if replace(ledger.request, trials=request.trials) != request:  # a search may be given more trials
        raise Mistake(f"{shown(folder)} holds another sweep. Continue it with --resume, or give a new directory.")
    if request.trials and request.trials < len(ledger.points):
        raise Mistake(f"this search has {len(ledger.points)} points already. --trials counts those too.")
    return ledger


def _train(base: Base, settings: Point, path: Path) -> None:
    if RunDirectory(path).record.exists():
        resume(path)
    else:
        train(base.prepare(settings), run_dir=path)
