import sys

import pytest
import torch

from streamrun.jobs.build import prepare
from tests.support import read_csv

PARTS = '''
from typing import Annotated, NamedTuple

import torch
from torch import Tensor, nn

from streamrun.graph import Features, Port, Probability, Spec


class Gate(nn.Module):
    """Scales each feature by a learned gate."""

    def __init__(self, x: Spec, *, dropout: Probability = 0.0) -> None:
        super().__init__()
        self.gate = nn.Linear(x.width, x.width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Features) -> Features:
        return self.dropout(x * self.gate(x).sigmoid())


class Halves(NamedTuple):
    left: Tensor
    right: Tensor


def halves(x) -> Halves:
    return Halves(x[:, :2], x[:, 2:])


def scaled(x, factor: float = 2.0):
    return x * factor


def product(a: Annotated[Tensor, Port("float", "width")], b: Annotated[Tensor, Port("float", "width")]):
    return a * b


def peeks(x):
    return x * float(x.sum() > 0)


def broken(x):
    return x.nothing


def summed(x):
    return x.square().sum()
'''


@pytest.fixture
def config(project):
    project.write("my_parts.py", PARTS)
    return project.classifier()


def inserted(entry, output="extra"):
    return [f"pipeline.extra={entry}", f"pipeline.logits.inputs={output}"]


def test_order_comes_from_the_wiring_and_sizes_from_upstream(config):
    graph = prepare(config, inserted("{type: torch.nn.Linear, inputs: features, out_features: 11}")).graph
    assert list(graph.nodes).index("extra") < list(graph.nodes).index("logits")
    assert graph.nodes["extra"].instance.in_features == 5
    assert (graph.specs["extra"].shape, graph.specs["logits"].vocabulary) == ((11,), ("no", "yes"))


def test_a_users_module_trains_and_its_run_can_be_moved_without_it(project, config):
    run = project.train(config, *inserted("{type: my_parts.Gate, inputs: features, dropout: 0.1}"))
    expected = project.scores(run)
    (project.path / "my_parts.py").unlink()
    assert project.scores(run.rename(project.path / "moved")) == expected


def test_two_experiments_in_one_process_keep_their_own_modules(project, config):
    for folder, factor in ("one", 1), ("two", 2):
        project.write(f"{folder}/own.py", f"def times(x):\n    return x * 0 + {factor}\n")
        other = project.write(
            f"{folder}/c.yaml", "extends: ../config.yaml\npipeline: {x: {type: own.times, inputs: features}}"
        )
        assert project.streams(other, "x")[0]["x"] == [factor] * 5


def test_an_entry_point_offers_a_component(project, config, monkeypatch):
    project.write("site/offered.py", "def negated(x):\n    return -x\n")
    project.write("site/offered-1.dist-info/METADATA", "Name: offered\nVersion: 1\n")
    project.write("site/offered-1.dist-info/entry_points.txt", "[streamrun.components]\nnegate = offered:negated\n")
    monkeypatch.syspath_prepend(project.path / "site")
    row = project.streams(config, "features,x", "pipeline.x={type: negate, inputs: features}")[0]
    assert row["x"] == [-value for value in row["features"]]
    assert "negate" in project.run("components").stdout
    del sys.modules["offered"]


def test_functions_take_parameters_and_give_several_outputs(project, config):
    added = [
        "pipeline.h={type: my_parts.halves, inputs: features}",
        "pipeline.s={type: my_parts.scaled, inputs: h.right, factor: 3}",
    ]
    row = project.streams(config, "features,h.left,s", *added)[0]
    assert row["h"] == row["features"][:2] and row["s"] == [3 * value for value in row["features"][2:]]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (inserted("{type: my_parts.Gate, inputs: logits}"), "the wiring has a cycle: "),
        (inserted("{type: my_parts.Gat, inputs: features}"), "Did you mean 'Gate'?"),
        (inserted("{type: no_parts.Gate, inputs: features}"), "no module 'no_parts'"),
        (inserted("{type: my_parts.Gate, inputs: features, dropuot: 0.1}"), "Did you mean 'dropout'?"),
        (inserted("{type: my_parts.Gate, inputs: target}"), "takes float[time?, width], and 'target' is int"),
        (inserted("{type: my_parts.broken, inputs: features}"), "my_parts.py:4"),
        (inserted("{type: my_parts.halves, inputs: features}", "extra.rite"), "Did you mean 'right'?"),
        (inserted("{type: my_parts.Gate, inputs: features, disable: true}"), "'extra' is disabled"),
        (["pipeline.x={type: my_parts.product, inputs: [features, logits]}"], "its 'width' does not match"),
        (["pipeline.x={type: my_parts.summed, inputs: features}"], "returns a sum over the rows"),
        (["pipeline.logits.inputs=a"], "Pass it through an encoder first"),
        (["pipeline.logits.size=3"], "3 scores for 2 classes"),
        (["pipeline.loss.inputs=[target, logits]"], "port 'logits' takes float"),
        (["pipeline.loss.inputs=logits"], "needs a stream for 'target'"),
        (["pipeline.target.inputs=features"], "reads columns"),
        (["pipeline.loss=null"], "there is no loss"),
        (["pipeline.logits.freeze=true"], "no weights to train"),
        (["pipeline.loss.only=tabel"], "Did you mean 'table'?"),
    ],
)
def test_a_wiring_mistake_is_named(project, config, overrides, expected):
    assert expected in project.refused("validate", config, *overrides)


def test_a_component_hides_its_column_and_data_dot_reaches_it(project, config):
    rows = project.streams(
        config,
        "a,data.a",
        "pipeline.a={type: numbers, inputs: a, standardize: false}",
        "pipeline.features.inputs.numeric=[data.a]",
    )
    assert all(row["a"] == pytest.approx([float(row["data.a"])]) for row in rows)


def test_a_prediction_sized_by_number_learns_its_classes_and_units_from_its_loss(project, config):
    estimate = [
        "pipeline.y={type: numbers, inputs: amount}",
        "pipeline.e={type: torch.nn.Linear, inputs: features, out_features: 1}",
    ]
    run = project.train(config, "pipeline.logits.size=2", *estimate, "pipeline.l={type: mse, inputs: [e, y]}")
    assert {row["prediction"] for row in read_csv(run / "exports/predictions.test.csv")} == {"yes", "no"}
    assert all(200 < row["e"][0] < 1800 for row in project.streams(run, "e"))


def test_building_changes_neither_random_state_nor_batch_statistics(config):
    before = torch.get_rng_state()
    model = prepare(config, ["pipeline.logits.norm=batch", "pipeline.logits.dropout=0.5"]).model
    assert torch.equal(before, torch.get_rng_state())
    assert model.state_dict()["logits.layers.1.num_batches_tracked"] == 0


def test_only_the_components_behind_a_stream_run(config):
    graph = prepare(config).graph
    assert [node.name for node in graph.needed(["prediction"])] == ["features", "logits", "prediction"]


def test_sizes_that_a_kernel_reads_from_a_tensor_keep_a_step_from_being_replayed(project, config):
    project.write("splits.py", "def first(x):\n    return x.tensor_split(x.new_ones(1).long(), 1)[0]")
    graph = prepare(config, inserted("{type: splits.first, inputs: features}")).graph
    assert "tensor_split" in graph.nodes["extra"].capture_blocker


def test_a_component_that_reads_back_from_the_device_is_found(config):
    graph = prepare(config, inserted("{type: my_parts.peeks, inputs: features}")).graph
    assert {node.name for node in graph.nodes.values() if node.capture_blocker} == {"extra"}


def test_like_applies_one_set_of_weights_to_another_stream(project, config):
    added = [
        "pipeline.s={type: my_parts.scaled, inputs: features, factor: 1}",
        "pipeline.again={like: logits, inputs: s}",
    ]
    assert all(row["again"] == row["logits"] for row in project.streams(project.train(config, *added), "logits,again"))
