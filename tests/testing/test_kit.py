"""Each of the kit's checks fails on a component with that fault, and only that check does."""

import random
import re
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

from streamrun.graph import Column, Features, Ids, Loss, Padded, Score, Spec, Steps, Streams, Tokens
from streamrun.testing import check_component
from streamrun.testing.checks import CHECKS


class Gate(nn.Module):
    def __init__(self, x: Spec, *, dropout: float = 0.0):
        super().__init__()
        self.gate, self.dropout = nn.Linear(x.width, x.width), nn.Dropout(dropout)

    def forward(self, x: Features) -> Features:
        return self.dropout(x * self.gate(x).sigmoid())


class Two(NamedTuple):
    first: Features
    second: Ids


def says_ids(x: Features) -> Ids:
    return x * 2


def second_is_not_ids(x: Features) -> Two:
    return Two(x * 2, x * 3)


class NarrowInTraining(nn.Module):
    def forward(self, x: Features) -> Features:
        return x[:, :2] if self.training else x * 2


def detached(x: Features) -> Features:
    return x.detach() * 2


def steep(x: Features) -> Features:
    return (x - x).sqrt()


class Unused(Gate):
    def forward(self, x: Features) -> Features:
        return x * 2


class Blocks(Gate):
    def forward(self, x: Features) -> Features:
        return self.gate(x.detach())


class Unregistered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.randn(8)

    def forward(self, x: Features) -> Features:
        return x * self.scale


def centred(x: Features) -> Features:
    return x - x.mean(0)


def mean_of_means(x: Features) -> Score:
    return Score(x.square().mean().sqrt(), 1)


def counts_id(ids: Tokens) -> Ids:
    return (ids.values > 0).sum(1)


def sums_padding(x: Steps) -> Features:
    return x.values.sum(1)


def reads_back(x: Features) -> Loss:
    return Loss(x.square().sum(), int((x[:, 0] == x[:, 0]).sum()))


class PythonDraw(nn.Module):
    def forward(self, x: Features) -> Features:
        return x * (random.random() if self.training else 0.5)


class Length:
    def fit(self, column: Column):
        return max(len(text) for text in column.counts())

    def encode(self, column: Column):
        return np.array([[len(text) / self.fitted] for text in column.text().to_pylist()])


class ByChunk:
    def encode(self, column: Column):
        return column.numbers() - column.numbers().mean()


class Forgetful:
    mean = 0.0

    def fit(self, column: Column):
        self.mean = column.numbers().mean()

    def encode(self, column: Column):
        return column.numbers() - self.mean


class NotJson(Length):
    def fit(self, column: Column):
        return set(column.counts())


class WritesNothing:
    def write(self, streams: Streams):
        return streams.folder / "absent.txt"


FAULTY = [
    (says_ids, "vector", "ports", "declared as int"),
    (second_is_not_ids, "vector", "ports", "'component.second' is declared as int"),
    (NarrowInTraining, "vector", "ports", "in training mode"),
    (detached, "vector", "gradients", "no gradient flows"),
    (steep, "vector", "gradients", "NaN"),
    (Unused, "vector", "gradients", "gate.weight, gate.bias"),
    (Blocks, "vector", "gradients", "its inputs"),
    (Unregistered, "vector", "saving", "saved and loaded"),
    (Forgetful, "number", "saving", "what `fit` returned"),
    (centred, "vector", "batch", "row 0 of its result changes"),
    (mean_of_means, "vector", "batch", "its result changes"),
    (ByChunk, "number", "batch", "one row at a time"),
    (counts_id, "tokens", "padding", "other values in the padding"),
    (reads_back, "vector", "capture", r"calls int\(\)"),
    (PythonDraw, "vector", "capture", "random numbers in Python"),
    (WritesNothing, "vector", "writing", "did not write"),
    (sums_padding, "steps", "build", "lets padding reach"),
    (NotJson, "text", "build", "JSON"),
]


@pytest.mark.parametrize(("component", "stream", "check", "message"), FAULTY)
def test_a_fault_is_found(project, component, stream, check, message):
    with pytest.raises(AssertionError, match=message) as failure:
        check_component(component, stream)
    assert re.findall(r"^(\w+): ", str(failure.value), re.MULTILINE) == [check]


def test_every_check_is_seen_to_fail():
    assert {check for _, _, check, _ in FAULTY} >= {check.__name__ for check in CHECKS}


def test_sound_components_pass(project):
    def last(x: Padded) -> Features:
        return x.values[torch.arange(len(x.lengths)), x.lengths - 1]

    state = torch.get_rng_state()
    check_component(Gate, "steps", dropout=0.5)
    check_component(last, "steps")
    check_component("torch.nn.Linear", "vector", out_features=2)
    check_component(Length, "name", data={"name": ["a", "bcd", "ef"]})
    check_component(Gate, "wide", upstream={"wide": {"type": "mlp", "inputs": "logits", "size": 20}})
    assert torch.equal(state, torch.get_rng_state())


def test_an_expected_failure_must_happen(project):
    check_component(centred, "vector", expect_to_fail=["batch"])
    with pytest.raises(AssertionError, match="batch: was expected to fail"):
        check_component(Gate, "vector", expect_to_fail=["batch"])
    with pytest.raises(ValueError, match="Did you mean 'batch'"):
        check_component(Gate, "vector", expect_to_fail=["batches"])
