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
from streamrun.tools.sweep.checking import (
    BaseConfig,
    CheckedTrial,
    check,
    common_monitor,
    is_same_experiment,
    merge_problems,
)
from streamrun.tools.sweep.ledger import FILE, Ledger, Request
from streamrun.tools.sweep.results import Group, Trial, ranked, summary_rows
from streamrun.tools.sweep.search import Search
from streamrun.tools.sweep.space import Point, check_size, product, read_space, spelled

QUICK_TO_CHECK = 50  # checking more trials than this takes long enough to announce


def run_sweep(request: Request, folder: Path | None, jobs: int | None, listener: Listener) -> "Sweep":
    # What checking reads, fits and encodes stays in memory, where the forked trials find it.
    with workers.forkable() as threads, cache.in_memory():
        sweep = Sweep(request, folder, listener)
        signal = sweep.run(jobs, threads)
        if signal:
            command = f"streamrun sweep --resume {shlex.quote(str(sweep.directory))}"
            raise Interrupted(signal, f"The sweep was interrupted. Continue it with: {command}")
    return sweep


class Sweep:
    """The constructor checks every trial and makes the directory. A `folder` that holds the same sweep is resumed."""

    def __init__(self, request: Request, folder: Path | None, listener: Listener) -> None:
        self.request, self.listener = request, listener
        self.space = read_space(request.words, bool(request.search))
        self.base = BaseConfig(Path(request.config))
        if request.search and not self.space.axes:
            raise Mistake("there is nothing to search. Give a range, as in training.optimizer.lr=1e-4..1e-1:log.")
        if not (self.space.axes or self.space.repeats or request.seeds or request.folds):
            raise Mistake("there is nothing to sweep. Give key=a,b, --seeds N or --folds K.")
        first = self.base.experiment(self.space.fixed | self.space.samples()[0])
        earlier = _earlier_ledger(folder, request)
        # Where the config has no seed, one is drawn for all trials: they then share their splits.
        source_seed = source_run_seed(first)
        self.ledger = earlier or Ledger(request, first.seed if source_seed is None else source_seed)
        self.fixed = {"seed": str(self.ledger.seed)} | self.space.fixed
        self.repeats = self._repeats(list(first.data))
        points = self.space.samples() if request.search else self.space.grid()
        self.points_wanted = request.trials or len(points)
        check_size(self.points_wanted * len(self.repeats))
        self.search = None
        if request.search:
            self.search = Search(self.space, request.search, self.points_wanted, self.ledger.seed)

        self.checked = self._check(points)
        self.goal = common_monitor(self.checked, request.rank)
        if self.goal is None and (request.search or request.rank):
            raise Mistake("trials are ranked on validation, and there is no such split. Add one, or give --folds K.")
        digest = cache.key_of([trial.digest for trial in self.checked])
        if folder and earlier and earlier.digest != digest and not self._has_same_trials(folder):
            config = shown(Path(request.config))
            raise Mistake(f"{config} or its data has changed since this sweep began. Undo that, or start a new one.")
        self.ledger.request, self.ledger.digest = request, digest
        if not request.search:
            self.ledger.points = points
        elif request.search == "random":  # its points do not depend on scores, so all can be checked now
            while point := self._propose([]):
                self._check([point])

        self.directory = RunDirectory(folder) if folder and earlier else RunDirectory.create(first.name, folder)
        self.directory.lock = self.directory.path / "sweep.lock"  # a run.lock would mark a run that never started
        self.summary = self.directory.path / "summary.csv"
        self.groups: list[Group] = []

    @property
    def trials(self) -> list[Trial]:
        return [trial for group in self.groups for trial in group.trials]

    def run(self, jobs: int | None, threads: int) -> int | None:
        """Trains the unfinished trials, each on at most `threads`. Returns the signal that stopped it, if one did."""
        points = self.points_wanted if self.request.search == "tpe" else len(self.ledger.points)
        total = points * len(self.repeats)
        cores, gpus = workers.machine()
        slots = workers.choose_slots([trial.needs for trial in self.checked], total, jobs, cores, gpus)
        slots = [slot._replace(threads=min(slot.threads, threads)) for slot in slots]
        # Writing the summary after each of thousands of trials would take longer than they do.
        save_every = 1 + total // 100
        with self.directory.locked(), workers.Workers(slots) as pool:
            for point in self.ledger.points:
                self._add(point)
            waiting = deque(trial for trial in self.trials if trial.status != "finished")
            done = len(self.trials) - len(waiting)
            self.ledger.failures.clear()
            self._save()
            trials = "1 trial" if total == 1 else f"{total} trials"
            already = f", {done} of them finished already" if done else ""
            self.listener.say(f"{trials}{already}, {len(slots)} at a time, into {self.directory}.")

            running: dict[str, Trial] = {}
            while True:
                while pool.free and not pool.signal:
                    if not waiting:
                        waiting.extend(self._next_searched_trials())
                    if not waiting:
                        break
                    trial = waiting.popleft()
                    running[trial.name] = trial
                    self._start(trial, pool)
                if not running:
                    return pool.signal
                name, reason = pool.next_ended()
                trial = running.pop(name)
                self._record_outcome(trial, reason, stopping=bool(pool.signal))
                if trial.status != "interrupted":
                    done += 1
                self.listener.say(f"{done:>{len(str(total))}}/{total}  {self._describe(trial)}")
                if not running or done % save_every == 0:
                    self._save()

    def _repeats(self, datasets: list[str]) -> list[Point]:
        """The seeds and folds that each point is trained with."""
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

    def _check(self, points: list[Point]) -> list[CheckedTrial]:
        trials = [point | repeat for point in points for repeat in self.repeats]
        if len(trials) > QUICK_TO_CHECK:
            self.listener.say(f"Checking {len(trials):,} trials.")
        found: dict[Problem, list[Point]] = {}
        settings_by_digest: dict[str, Point] = {}
        checked = []
        for settings in trials:
            try:
                trial = check(self.base, self.fixed | settings, self.request.rank)
                if trial.digest in settings_by_digest:
                    other = settings_by_digest[trial.digest]
                    raise Mistake(f"{spelled(other)} and {spelled(settings)} are the same experiment.")
                settings_by_digest[trial.digest] = settings
                checked.append(trial)
            except Mistake as mistake:
                for problem in mistake.problems:
                    found.setdefault(problem, []).append(settings)
        if found:
            raise merge_problems(found, len(trials))
        return checked

    def _has_same_trials(self, folder: Path) -> bool:
        """Whether each trial that has started would be set up as it was.

        The digest also covers what streamrun chooses itself, such as threads, and another release may choose otherwise.
        """
        all_settings = (self.fixed | point | repeat for point in self.ledger.points for repeat in self.repeats)
        for number, settings in enumerate(all_settings, 1):
            directory = RunDirectory(folder / f"{number:03}")
            if directory.record.exists() and not is_same_experiment(self.base, settings, directory):
                return False
        return True

    def _propose(self, groups: list[Group]) -> Point | None:
        """Asks the search for another point, and enters it in the ledger. None when the search is over."""
        if not self.search or len(self.ledger.points) >= self.points_wanted:
            return None
        costs = [group.cost(self.goal) if group.has_ended else None for group in groups]
        point = self.search.propose(self.ledger.points, costs)
        if point:
            self.ledger.points.append(point)
        return point

    def _next_searched_trials(self) -> list[Trial]:
        """The trials of TPE's next point. Other sweeps know all their points from the start."""
        point = self._propose(self.groups) if self.request.search == "tpe" else None
        if not point:
            return []
        self.ledger.write(self.directory.path)
        return self._add(point)

    def _add(self, point: Point) -> list[Trial]:
        """Makes a point's trials. Those whose directory holds a finished run are marked as finished."""
        before = len(self.groups) * len(self.repeats)
        trials = [Trial(f"{before + number:03}", point, repeat) for number, repeat in enumerate(self.repeats, 1)]
        self.groups.append(Group(trials))
        for trial in trials:
            self._read_run(trial)
            run = trial.run
            if run is None:
                continue
            if self.ledger.configs.get(trial.name) not in (None, cache.key_of(run.config)):
                raise Mistake(f"{run.directory} has since been trained with other settings. Move it out of the sweep.")
            if run.status == "finished":
                trial.status = "finished"
        return trials

    def _read_run(self, trial: Trial) -> None:
        with suppress(Mistake):  # it may not have started
            trial.run = Summary.read(self.directory.path / trial.name)

    def _start(self, trial: Trial, pool: workers.Workers) -> None:
        trial.status = "running"
        settings = self.fixed | trial.point | trial.repeat
        pool.start(trial.name, partial(_train, self.base, settings, self.directory.path / trial.name))

    def _record_outcome(self, trial: Trial, reason: str | None, stopping: bool) -> None:
        self._read_run(trial)
        run_status = None
        if trial.run:
            self.ledger.configs[trial.name] = cache.key_of(trial.run.config)
            run_status = trial.run.status
        if run_status == "finished":
            trial.status = "finished"
        elif stopping and run_status != "failed":
            trial.status = "interrupted"
        else:
            trial.status = "failed"
            trial.reason = reason or "its directory cannot be read."
            self.ledger.failures[trial.name] = trial.reason

    def _describe(self, trial: Trial) -> str:
        score = trial.score("validation", self.goal.name) if self.goal else None
        outcome = trial.status if score is None else f"{self.goal} {score:#.4g}"
        if trial.reason:
            outcome += f": {trial.reason}"
        return f"trial {trial.name}  {spelled(trial.labels)}  {outcome}"

    def _save(self) -> None:
        self.ledger.ranking = [trial.name for _, group in ranked(self.groups, self.goal) for trial in group.trials]
        self.ledger.write(self.directory.path)
        if self.groups:
            with replacing(self.summary, sync=False) as stream:
                write_rows(stream, summary_rows(self.groups, self.goal))


def _earlier_ledger(folder: Path | None, request: Request) -> Ledger | None:
    """The ledger of the sweep that `folder` holds, if any. It has to be the same sweep."""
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


def _train(base: BaseConfig, settings: Point, path: Path) -> None:
    if RunDirectory(path).record.exists():
        resume(path)
    else:
        train(base.prepare(settings), run_dir=path)
