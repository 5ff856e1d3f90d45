"""Small slips on the command line and in data, each of which must end in the right result or a clear message."""

import pytest

from tests.support import table_text


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("training.learning_rate=0.1", "training.optimizer.lr"),
        ("training.schedule={type: cosine, every: validation}", "must be step or epoch"),
        ("pipeline.logits.type=torch.nn.Sequential", "gets 5 scores for 2 classes"),
        (
            "pipeline.each={type: torchmetrics.F1Score, task: multiclass, average: none, inputs: [logits, target]}",
            "Set its 'average'",
        ),
    ],
)
def test_it_is_found_before_the_run(project, override, said):
    assert said in project.refused("validate", project.classifier(), override)


def test_a_misspelt_score_comes_with_the_other_mistakes(project):
    message = project.refused("validate", project.classifier(), "pipeline.logits.hiden=3", "training.best=acuracy")
    assert "Did you mean 'hidden'?" in message and "Did you mean 'accuracy'?" in message


def test_validate_names_a_target_that_is_also_a_feature(project):
    config, leak = project.classifier(), "gives the model column 'kind'"
    assert leak not in project.run("validate", config).stdout
    assert leak in project.run("validate", config, "pipeline.features.inputs.categorical=[kind]").stdout


def test_an_export_replaces_no_log_and_no_file_of_a_pattern(project):
    config = project.classifier()
    part = project.write("part1.csv", table_text())
    run = project.train(config, "data.table.train=part*.csv", "data.table.test=table.csv")
    for file in (run / "metrics.csv", part):
        before = file.read_bytes()
        assert "Choose another --output" in project.refused("export-streams", run, "--output", file)
        assert file.read_bytes() == before
    assert "no effect" in project.refused("export-streams", run, "--exact", "--output", "rows.parquet")


def test_na_among_numeric_labels_is_missing(project):
    labels = ["0", "1", "NA", "1.0"] * 10
    project.write("rows.csv", "x,y\n" + "".join(f"{number / 7},{label}\n" for number, label in enumerate(labels)))
    assert "one of 2 classes" in project.run("init", "rows.csv", "--target", "y").stdout
    rows = project.streams("rows.yaml", "target", "--split", "train")
    assert [row["target"] for row in rows] == [[0, 1, None, 1][row["row"] % 4] for row in rows]


def test_init_takes_a_year_as_a_name_and_refuses_a_target_of_ids(project):
    project.write("years.csv", "name,2020,2021\n" + "".join(f"n{n},{n / 7},{n / 3}\n" for n in range(50)))
    assert "too many for classes" in project.refused("init", "years.csv", "--target", "name")
    assert "Predicts '2021'" in project.run("init", "years.csv", "--target", "2021").stdout
