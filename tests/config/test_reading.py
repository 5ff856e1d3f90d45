from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from streamrun.config.experiment import read_experiment
from streamrun.config.tree import Origin
from streamrun.config.values import read_untyped
from streamrun.config.yaml_text import parse_yaml, to_yaml
from streamrun.errors import Problems
from streamrun.jobs.build import prepare
from tests.support import CLASSIFIER, read_csv


def saved(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_a_number_in_exponent_form_survives_file_override_and_saved_config(project):
    project.classifier()
    config = project.write("config.yaml", CLASSIFIER.replace("1e-2", "1e-3"))
    assert prepare(config).optimizer.options["lr"] == 0.001
    run = project.train(config, "training.optimizer.lr=1e-5")
    assert prepare(run / "config.yaml").optimizer.options["lr"] == 0.00001


@pytest.mark.parametrize("text", ["no", "on", "1:10", "02142", "1e3", "007"])
def test_a_text_field_keeps_its_spelling(project, text):
    config = project.write("named.yaml", f"extends: {project.classifier()}\nname: {text}\n")
    assert prepare(project.train(config) / "config.yaml").experiment.name == text


def test_a_clock_time_is_no_number_of_epochs(project):
    project.classifier()
    config = project.write("config.yaml", CLASSIFIER.replace("epochs: 2", "epochs: 1:10"))
    assert "config.yaml:16  training.epochs: should be a whole number, not '1:10'." in project.refused("train", config)


def test_a_key_given_twice_names_both_lines(project):
    project.classifier()
    message = project.refused("validate", project.write("config.yaml", CLASSIFIER + "  epochs: 3\n"))
    assert "'epochs' is given twice, at config.yaml:16 and at config.yaml:20" in message


def test_a_merged_key_may_be_overridden(project):
    project.classifier()
    text = CLASSIFIER.replace("logits: {", "logits: &head {").replace(
        "training:", "  other: {<<: *head, hidden: [5]}\ntraining:"
    )
    assert prepare(project.write("config.yaml", text)).graph.nodes["other"].parameters["hidden"] == [5]


def test_mistakes_come_together_with_lines_and_suggestions_and_no_run_directory(project):
    project.classifier()
    text = CLASSIFIER.replace("hidden:", "hiden:").replace("batch_size: 16", "batch_size: many")
    text = text.replace("cross_entropy, inputs: [logits", "cross_entropy, inputs: [logit")
    assert project.refused("train", project.write("config.yaml", text)).splitlines() == [
        "config.yaml:10  pipeline.logits.hiden: mlp has no parameter 'hiden'. Did you mean 'hidden'?",
        "config.yaml:11  pipeline.loss.inputs: no stream is named 'logit'. Did you mean 'logits'?",
        "config.yaml:17  training.batch_size: should be a whole number or a map, not 'many'.",
    ]
    assert not (project.path / "runs").exists()


def test_a_misspelt_section_is_never_the_defaults(project):
    project.classifier()
    message = project.refused("train", project.write("config.yaml", CLASSIFIER.replace("training:", "trainig:")))
    assert "config.yaml:15  trainig: unknown key 'trainig'. Did you mean 'training'?" in message


def test_a_cycle_in_extends_is_named(project):
    project.write("b.yaml", "extends: a.yaml")
    assert "a.yaml -> b.yaml -> a.yaml" in project.refused("validate", project.write("a.yaml", "extends: b.yaml"))


def test_extends_merges_maps_replaces_lists_and_removes_with_null(project):
    project.classifier()
    project.write("left.yaml", "extends: config.yaml\ntraining: {epochs: 7}\npipeline: {logits: {hidden: [3, 3]}}")
    project.write("right.yaml", "extends: config.yaml\ntraining: {batch_size: 5}\npipeline: {accuracy: null}")
    setup = prepare(project.write("sub/both.yaml", "extends: [../left.yaml, ../right.yaml]"))
    assert (setup.experiment.training.epochs, setup.experiment.training.batch_size) == (7, 5)
    assert setup.graph.nodes["logits"].parameters["hidden"] == [3, 3]
    assert "accuracy" not in setup.graph.nodes


def test_changing_a_type_drops_only_the_inherited_keys_that_it_lacks(project):
    config = project.classifier()
    project.write("sgd.yaml", "extends: config.yaml\ntraining: {optimizer: {type: sgd, momentum: 0.9}}")
    options = prepare(project.path / "sgd.yaml", ["training.optimizer.type=adamw"]).optimizer.options
    assert options["lr"] == 0.01 and "momentum" not in options
    assert "adam has no parameter 'momentum'" in project.refused("validate", config, "training.optimizer.momentum=0.9")


def test_a_short_form_survives_an_override_inside_it(project):
    project.classifier()
    config = project.write("short.yaml", "extends: config.yaml\ntraining: {optimizer: sgd, early_stopping: 4}")
    setup = prepare(config, ["training.optimizer.lr=0.5", "training.early_stopping.min_delta=0.1"])
    assert (setup.optimizer.name, setup.experiment.training.early_stopping.patience) == ("sgd", 4)


def test_parameters_are_typed_where_they_are_used(project):
    project.classifier()
    text = (
        "extends: config.yaml\nparameters: {w: 4, both: [$w, 2]}\nname: run-${w}\npipeline: {logits: {hidden: $both}}"
    )
    setup = prepare(project.write("p.yaml", text), ["parameters.w=007"])
    assert (setup.experiment.name, setup.graph.nodes["logits"].parameters["hidden"]) == ("run-007", [7, 2])


def test_a_path_starts_where_it_or_its_first_parameter_was_written(project):
    def train_file(*overrides):
        written = read_experiment(project.path / "a" / "child.yaml", overrides, Problems()).data["d"]["train"]
        return (written.origin.folder / written).relative_to(project.path)

    project.write("b/base.yaml", "parameters: {dir: x}\ndata: {d: {train: $dir/t.csv}}")
    project.write("a/child.yaml", "extends: ../b/base.yaml")
    assert train_file() == Path("b/x/t.csv")
    assert train_file("parameters.dir=y") == Path("y/t.csv")
    project.write("a/child.yaml", "extends: ../b/base.yaml\nparameters: {dir: z}")
    assert train_file() == Path("a/z/t.csv")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("parameters.width=3", "has no effect"),
        ("pipeline.acuracy=null", "Did you mean 'accuracy'?"),
        ("training.epoch=3", "Did you mean 'epochs'?"),
        ("training.epochs", "key=value"),
        ("training.epochs=0", "greater than or equal to 1"),
        ("pipeline.logits.hidden.0=3", "a list is replaced whole"),
        ("pipeline.logits.dropout=1.5", "less than or equal to 1"),
        ("pipeline.logits.norm=group", "'batch', 'layer' or 'none'"),
        ("pipeline.logits.type=mpl", "Did you mean 'mlp'?"),
        ("pipeline.accuracy.loss_weight=2", "it applies to losses"),
        ("name=$nothing", "no parameter is named 'nothing'"),
        ("training.optimizer.type=adma", "Did you mean 'adam'?"),
        ("training.optimizer.lr=-1", "Invalid learning rate"),
        ("training.schedule={type: StepLR, stepsize: 2}", "Did you mean 'step_size'?"),
        ("training.best=acuracy", "Did you mean 'accuracy'?"),
        ("training.early_stopping={patiense: 2}", "Did you mean 'patience'?"),
        ("data.table.seperator=;", "Did you mean 'separator'?"),
    ],
)
def test_a_bad_override_is_refused_by_name(project, override, expected):
    assert expected in project.refused("validate", project.classifier(), override)


def test_the_saved_config_repeats_a_run_with_a_drawn_seed(project):
    first = project.train(project.classifier(), "seed=null", "pipeline.logits.hidden=[6,4]", "name=a$$b")
    second = project.train(first / "config.yaml")
    assert isinstance(saved(first)["seed"], int) and saved(first) == saved(second)
    assert read_csv(first / "exports/predictions.test.csv") == read_csv(second / "exports/predictions.test.csv")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: " + "[" * 100 + "]" * 100, "levels deep"),
        ("a: " + "[" * 100_000, "nest"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(30)), "200,000 values"),
        (
            "name: $p30\nparameters:\n  p0: xx\n" + "".join(f"  p{i + 1}: $p{i}$p{i}\n" for i in range(30)),
            "200,000 values",
        ),
        ("parameters: {a: $b, b: $a}\nname: $a", "a -> b -> a"),
        ("a: &a [*a]", "no anchor"),
        ("#" * 3_000_000, "2 MiB"),
        ("name: !!python/object/apply:os.mkdir [made]", "tags"),
        ("pipeline: {a: {size: ${width}}}", "in quotes"),
        ("data:\n\ttable: 1", "not tabs"),
        ("", "a config is a map"),
    ],
    ids=lambda value: value[:20],
)
def test_hostile_or_broken_yaml_is_refused(project, text, expected):
    assert expected in project.refused("validate", project.write("bad.yaml", text))
    assert not (project.path / "made").exists()


scalars = st.integers(-(10**9), 10**9) | st.floats(allow_nan=False, allow_infinity=False) | st.booleans() | st.none()


@given(st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text("abc", min_size=1), inner)))
def test_saved_values_read_back(value):
    tree = parse_yaml(to_yaml({"key": value}).encode(), lambda line: Origin("", Path()), Problems())
    assert read_untyped(tree) == {"key": value}
