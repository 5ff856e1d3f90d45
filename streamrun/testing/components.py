"""Puts a component through all the checks, inside a small experiment that is built as any other is."""

import sys
import tempfile
import types
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from streamrun.errors import Mistake, suggest
from streamrun.formats.arrow import from_numpy
from streamrun.formats.writers.binary import write_npz
from streamrun.graph.random_state import get_state, seed_all, set_state
from streamrun.plugins import describe
from streamrun.testing import samples
from streamrun.testing.checks import CHECKS
from streamrun.testing.trial import NAME, Trial

_CPU = torch.device("cpu")
_MODULE = "under_test"


def check_component(
    component: Any,
    inputs: str | Sequence[str] | Mapping[str, Any],
    /,
    *,
    upstream: Mapping[str, Any] | None = None,
    data: Mapping[str, Any] | None = None,
    expect_to_fail: Sequence[str] = (),
    **parameters: Any,
) -> None:
    """Raises AssertionError with every check that a component fails.

    `component` is a class, a function or a `type` of a config. `inputs` and `parameters` are as in a config.
    `upstream` holds more entries of a pipeline, and `data` the columns to use in place of the samples.
    `expect_to_fail` names the checks that it fails by nature. One that it passes is then a fault.
    """
    __tracebackhide__ = True
    names = [check.__name__ for check in CHECKS]
    for name in expect_to_fail:
        if name not in names:
            raise ValueError(f"no check is named '{name}'.{suggest(name, names)}")
    with tempfile.TemporaryDirectory() as folder, _named(component) as kind, _own_random_state():
        entry = {"type": kind, "inputs": inputs, **parameters}
        pipeline = {**(upstream or {}), NAME: entry}
        config = {
            "seed": 0,
            "data": {"samples": {"train": str(_write(data or samples.columns(), Path(folder)))}},
            "pipeline": pipeline if data else samples.with_their_streams(pipeline),
            "training": {"device": "cpu"},
        }
        try:
            trial = Trial(config, Path(folder))
        except Mistake as mistake:
            raise AssertionError(f"{kind} fails:\nbuild: {mistake}") from None
        faults = dict(_faults(trial))
    lines = [f"{name}: {fault}" for name, fault in faults.items() if name not in expect_to_fail]
    lines += [f"{name}: was expected to fail, and does not." for name in expect_to_fail if name not in faults]
    if lines:
        raise AssertionError("\n".join([f"{kind} fails:", *lines]))


def _faults(trial: Trial) -> Iterator[tuple[str, str]]:
    for check, roles in CHECKS.items():
        if trial.node.role not in roles:
            continue
        try:
            fault = check(trial)
        except Exception as error:
            fault = describe(error)
        if fault:
            yield check.__name__, fault


def _write(columns: Mapping[str, Any], folder: Path) -> Path:
    arrays = {name: from_numpy(cells) if isinstance(cells, np.ndarray) else cells for name, cells in columns.items()}
    path = folder / "samples.npz"
    with path.open("wb") as stream:
        write_npz(stream, iter([pa.record_batch(arrays)]))
    return path


@contextmanager
def _named(component: Any) -> Iterator[str]:
    """A name that a config can use, also for a class that was made inside a test."""
    if isinstance(component, str):
        yield component
        return
    sys.modules[_MODULE] = module = types.ModuleType(_MODULE)
    setattr(module, component.__name__, component)
    try:
        yield f"{_MODULE}.{component.__name__}"
    finally:
        del sys.modules[_MODULE]


@contextmanager
def _own_random_state() -> Iterator[None]:
    state = get_state(_CPU)
    try:
        seed_all(_CPU, 0)
        yield
    finally:
        set_state(_CPU, state)
