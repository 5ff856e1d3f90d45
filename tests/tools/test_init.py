import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from tests.support import read_csv, table_text


def written(name):
    return yaml.safe_load(Path(name).read_text())


def test_with_no_file_it_writes_the_built_in_example_and_never_overwrites(project):
    project.run("init")
    assert project.scores(project.train("digits.yaml", "training.epochs=6"))["accuracy"] >= 0.95
    project.write("digits.yaml", "mine")
    assert "--force" in project.refused("init")
    assert Path("digits.yaml").read_text() == "mine"
    project.run("init", "--force")
    assert json.loads(Path(Path("digits.yaml").read_text().splitlines()[0].rpartition("=")[2]).read_text())[
        "properties"
    ]


def test_each_kind_of_column_gets_its_encoder(project):
    random = np.random.default_rng(0)
    lines = ["Customer ID;loss;$cost, net;zip;joined;note;photo;same;copy;target"]
    for row in range(60):
        Image.new("RGB", (9, 9), (row, 0, 0)).save(project.write(f"in/{row}.png", b""))
        note, kind = " ".join(random.choice(["good", "bad", "fast", "slow"], 4)), "ab"[row % 2]
        lines.append(
            f"{7000 + 3 * row};{row % 7},5;{row % 9};0214{row % 3};"
            f"{1 + row % 28}.03.2024;{note};{row}.png;x;{kind}!;{kind}"
        )
    project.write("in/my table.csv", "\n".join(lines))
    said = project.run("init", "in/my table.csv", "--target", "target", "--output", "out/c.yaml").stdout
    assert all(f"Left out '{name}'" in said for name in ("Customer ID", "same", "copy"))
    pipeline = written("out/c.yaml")["pipeline"]
    ports = {"numeric": ["data.loss", "$$cost, net"], "categorical": ["zip"], "dates": ["data.joined"]}
    assert (pipeline["features"]["inputs"], pipeline["words"]["inputs"], pipeline["pixels"]["inputs"]) == (
        ports,
        "note",
        "photo",
    )
    run = project.train("out/c.yaml", "training.epochs=1")
    assert list(read_csv(run / "exports/predictions.test.csv")[0]) == ["row", "Customer ID", "target", "prediction"]


def test_an_image_folder_and_a_folder_of_texts(project):
    for row in range(40):
        colour = ("red", "blue")[row % 2]
        Image.new("RGB", (20 + row, 20), colour).save(project.write(f"pictures/{colour}/{row}.png", b""))
    for name in ("cats", "dogs"):
        project.write(f"texts/{name}.txt", "".join(f"a line about {name} number {row}\n" for row in range(40)))
    for folder in ("pictures", "texts"):
        project.run("init", folder)
        assert project.scores(project.train(f"{folder}.yaml", "training.epochs=10"))["accuracy"] == 1


@pytest.mark.parametrize(("arguments", "metric"), [(["amount"], "rmse"), (["4"], "accuracy"), (["-1"], "rmse")])
def test_the_target_decides_the_task(project, arguments, metric):
    project.run("init", project.write("t.csv", table_text()), "--target", *arguments)
    assert metric in written("t.yaml")["pipeline"] and "columns" not in written("t.yaml")["data"]["rows"]


@pytest.mark.parametrize(
    ("target", "expected"),
    [("knid", "Did you mean 'kind'?"), ("0", "from 1"), ("kind", "t.csv:3  column 'a' should hold a number")],
)
def test_mistakes(project, target, expected):
    lines = table_text().splitlines()
    project.write("t.csv", "\n".join([*lines[:2], "forty,1,red,no,1", *lines[2:]]))
    assert expected in project.refused("init", "t.csv", "--target", target)
    assert not Path("t.yaml").exists()


@pytest.mark.parametrize(
    ("file", "target", "rows", "reference"),
    [
        ("penguins/penguins.csv", "species", 344, {"accuracy": 1.0}),
        ("wine-quality/winequality-red.csv", "quality", 1599, {"rmse": 0.692}),
        ("wine-quality/winequality-white.csv", "quality", 4898, {"rmse": 0.769}),
        ("sms-spam/SMSSpamCollection", "1", 5574, {"accuracy": 0.978}),
        ("adult/adult.data", "15", None, {"accuracy": 0.853}),
    ],
)
def test_the_written_config_trains_as_well_as_scikit_learn(project, shared, file, target, rows, reference):
    project.run("init", shared / "data" / file, "--target", target, "--output", "c.yaml")
    config = written("c.yaml")
    if rows:
        config["data"]["rows"]["test"] = {"rows": list(range(4, rows, 5))}
    else:  # the published test file ends its labels with a full stop
        lines = (shared / "data/adult/adult.test").read_text().splitlines()[1:]
        config["data"]["rows"]["test"] = str(project.write("adult.test", "\n".join(line.rstrip(".") for line in lines)))
    scores = project.scores(project.train(project.write("c.yaml", yaml.safe_dump(config))))
    assert scores["rows"] == (rows // 5 if rows else 16_281)
    assert scores.get("accuracy", 1) >= reference.get("accuracy", 0) - 0.015
    assert scores.get("rmse", 0) <= reference.get("rmse", 1) * 1.03


def test_quotes_that_are_ordinary_text_are_switched_off(project):
    rows = "".join(f'{number % 2},"so" said number {number}\n' for number in range(20))
    project.run("init", project.write("said.csv", f"kind,text\n{rows}"), "--target", "kind")
    assert written("said.yaml")["data"]["rows"]["quote"] == "none"
