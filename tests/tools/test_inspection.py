import json

import jsonschema
import pytest
import yaml

from tests.support import CLASSIFIER, ROOT, SHARED

CONFIG = """
data: {d: {train: train.csv, test: test.csv}}
pipeline:
  words: {type: tokens, inputs: text}
  embedded: {type: embedding, inputs: words, size: 2}
  pooled: {type: pool, inputs: embedded}
  sizes: {type: tabular, inputs: {numeric: [size]}}
  both: {type: concat, inputs: [pooled, sizes]}
  target: {type: labels, inputs: kind}
  logits: {type: mlp, inputs: both, size: target}
  spare: {type: mlp, inputs: sizes, size: 4}
  loss: {type: cross_entropy, inputs: [logits, target]}
"""


def test_validate_reports_on_the_data(project):
    project.write("train.csv", "id,text,size,kind\n1,a b c,1,x\n2,a,2,x\n3,b a,,x\n4,c,4,y\n")
    project.write("test.csv", "id,text,size,kind\n5,a,2,y\n6,a b,,x\n7,z,4,y\n8,c,5,y\n")
    lines = project.run("validate", project.write("c.yaml", CONFIG)).stdout.splitlines()
    assert {
        "Unknown tokens in 'words': train 0.0%, test 20.0%.",
        "Classes of 'target' in train: x 75.0%, y 25.0%.",
        "test: 1 of the 4 rows of 'd' have the same inputs as a training row.",
        "train: 1 cell in 'size' missing, and filled with the training mean.",
        "No component reads: spare, id.",
        "No loss reaches the weights of 'spare', so they stay as they start.",
    } <= set(lines)
    assert next(line for line in lines if line.startswith("logits")).split()[-2] == str(3 * 2 + 2)


@pytest.fixture
def checker(project):
    schema = json.loads(project.run("components", "--schema").stdout)
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_the_schema_accepts_working_configs_and_not_mistakes(project, checker):
    for file in (
        *ROOT.glob("configs/**/*.yaml"),
        *SHARED.glob("examples/*.yaml"),
        project.train(project.classifier()) / "config.yaml",
    ):
        assert [error.message[:200] for error in checker.iter_errors(yaml.safe_load(file.read_text()))] == [], file
    for right, wrong in (
        ("hidden:", "hiden:"),
        ("type: mlp", "type: mpl"),
        ("epochs: 2", "epochs: many"),
        ("[8]", "[0]"),
    ):
        assert not checker.is_valid(yaml.safe_load(CLASSIFIER.replace(right, wrong))), wrong


def test_a_column_that_splits_or_draws_rows_is_in_use(project):
    config = project.classifier()
    assert "No component reads: amount." in project.run("validate", config).stdout
    for use in "training.sample_by=amount", "data.table.group=amount":
        assert "No component reads" not in project.run("validate", config, use).stdout
