"""`runs`, `report` and `validate --graph`."""

import base64
import csv
import io
import json
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

from streamrun.rundir.summary import differences, read_log
from streamrun.tools.report.curves import MOST_POINTS, thinned
from tests.support import ROOT, read_csv

LR = "training.optimizer.lr"
HOSTILE = ["<img src=x onerror=alert(1)>", "[bold red]x[/nothing]", r"$\frac{$ & </td>", "=1+1", "@cmd"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.tables, self.text, self.in_cell = [], [], "", False
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self.tables[-1][-1].append("")
            self.in_cell = True

    def handle_endtag(self, tag):
        self.in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self.in_cell:
            self.tables[-1][-1][-1] += data

    def table(self, corner):
        return next(table for table in self.tables if table[0][0].startswith(corner))

    def records(self, corner):
        header, *rows = self.table(corner)
        return [dict(zip(header, row, strict=True)) for row in rows]


def report(project, *arguments):
    project.run("report", *arguments)
    return Page(project.path / "report.html")


def test_runs_shows_scores_and_only_the_settings_that_differ(project):
    config = project.classifier()
    runs = [project.train(config, f"{LR}={lr}") for lr in (0.1, 0.0001, 0.01)]
    rows = json.loads(project.run("runs", ".", "--json", "--sort", "lr").stdout)
    assert [(row["run"], row["status"], row[LR]) for row in rows] == [
        ("run2", "finished", 0.0001),
        ("run3", "finished", 0.01),
        ("run1", "finished", 0.1),
    ]
    assert [key for key in rows[0] if key.startswith(("training", "pipeline", "data", "seed"))] == [LR]
    assert rows[2]["test.accuracy"] == project.scores(runs[0])["accuracy"]
    table = list(csv.DictReader(io.StringIO(project.run("runs", ".", "--csv", "--sort", "loss", "-r").stdout)))
    assert [float(row["validation.loss"]) for row in table] == sorted(row["validation.loss"] for row in rows)[::-1]
    assert "Did you mean 'status'?" in project.refused("runs", ".", "--sort", "stats")


def test_runs_needs_no_torch_and_survives_killed_and_damaged_runs(project):
    killed, damaged = (project.train(project.classifier()) for _ in range(2))
    record = json.loads((killed / "run.json").read_text())
    loss = record.pop("scores")["validation"]["loss"]
    (killed / "run.json").write_text(json.dumps(record | {"status": "running", "best": None}))
    (damaged / "run.json").write_text("{")
    command = [sys.executable, "-X", "importtime", "-m", "streamrun", "runs", "."]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (
        "killed" in result.stdout and f"{loss:.4g}" in result.stdout and "Left out: cannot read run2" in result.stderr
    )
    assert "torch" not in {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def test_a_change_of_type_is_one_difference():
    adam, sgd = {"type": "adam", "lr": 1, "eps": 2}, {"type": "sgd", "lr": 1, "momentum": 0}
    assert differences([{"o": adam}, {"o": sgd}]) == [{"o.type": "adam"}, {"o.type": "sgd"}]
    assert differences([{"o": adam}, {"o": sgd | {"lr": 3}}]) == [
        {"o.type": "adam", "o.lr": 1},
        {"o.type": "sgd", "o.lr": 3},
    ]
    assert differences([{"o": adam}, {}]) == [{"o.type": "adam"}, {"o.type": None}]


def test_a_log_line_that_is_being_written_is_left_out(project):
    log = project.write("metrics.csv", "step,split,loss\n1,train,0.25\n2,train,\n3,train,0.")
    assert [row["loss"] for row in read_log(log)] == [0.25, None]


def test_long_curves_keep_their_level():
    points = thinned(np.stack([np.arange(40_000), np.arange(40_000) % 2], 1))
    assert len(points) == MOST_POINTS and (points[:, 1] == 0.5).all()


def test_the_report_agrees_with_scikit_learn_and_shows_the_right_images(project):
    run = project.train(ROOT / "configs/digits.yaml", "training.epochs=1")
    rows = project.streams(run, "data.digit,prediction,loss,pixels")
    true, predicted = [str(row["digit"]) for row in rows], [row["prediction"] for row in rows]
    page = report(project, run, "--worst", 3)
    assert [list(map(int, row[1:])) for row in page.table("true")[1:]] == metrics.confusion_matrix(
        true, predicted
    ).tolist()
    scores = [[float(row[key]) for row in page.records("class")] for key in ("precision", "recall", "F1", "count")]
    assert np.allclose(scores, metrics.precision_recall_fscore_support(true, predicted), atol=6e-4)
    images = [base64.b64decode(found["src"].split(",")[1]) for tag, found in page.tags if tag == "img"]
    for image, row in zip(images, sorted(rows, key=lambda row: -row["loss"])[:3], strict=True):
        assert np.allclose(np.asarray(Image.open(io.BytesIO(image))) / 255, row["pixels"][0], atol=0.01)


def test_the_worst_rows_of_a_regression_are_in_its_own_units(project):
    changes = ["target={type: numbers, inputs: amount}", "loss.type=mse", "accuracy=null", "prediction=null"]
    run = project.train(project.classifier(), *(f"pipeline.{c}" for c in [*changes, "predictions.inputs=logits"]))
    rows = project.streams(run, "amount,logits", "--split", "validation")
    errors = {row["row"]: (float(row["amount"]) - np.ravel(row["logits"])[0]) ** 2 for row in rows}
    shown = report(project, run, "--split", "validation", "--worst", 5).records("row")
    assert [int(row["row"]) for row in shown] == sorted(errors, key=errors.get, reverse=True)[:5]
    assert float(shown[0]["loss"]) == pytest.approx(max(errors.values()), rel=1e-3)


def test_a_confusion_matrix_of_sequences_counts_no_padding(project):
    rows = '{"words": ["a", "b", "a"], "tags": ["x", "y", "x"]}\n{"words": ["b"], "tags": ["y"]}\n'
    project.write("tags.jsonl", rows * 10)
    config = """
        data: {tags: {train: tags.jsonl}}
        pipeline:
          ids: {type: tokens, inputs: words}
          vectors: {type: embedding, inputs: ids, size: 4}
          target: {type: labels, inputs: tags}
          logits: {type: mlp, inputs: vectors, size: target}
          loss: {type: cross_entropy, inputs: [logits, target]}
        training: {epochs: 1}
    """
    page = report(project, project.train(project.write("config.yaml", config)))
    assert {row["class"]: row["count"] for row in page.records("class")} == {"x": "20", "y": "20"}


def test_without_its_data_a_report_keeps_curves_settings_and_graph(project):
    runs = [project.train(project.classifier(), f"{LR}={lr}") for lr in (0.1, 0.01)]
    (project.path / "table.csv").unlink()
    page = report(project, *runs)
    assert [["run", LR], ["run1", "0.1"], ["run2", "0.01"]] in page.tables
    assert [tag for tag, _ in page.tags].count("svg") == 4 and "mlp: float[2]" in page.text
    assert "there is no file" in page.text


def test_markup_and_formulas_stay_text_everywhere(project):
    lines = io.StringIO()
    rows = [[number, HOSTILE[number % 5], HOSTILE[number % 3]] for number in range(50)]
    csv.writer(lines).writerows([["x", "<script>", "kind"], *rows])
    project.write("table.csv", lines.getvalue())
    config = """
        name: "=SUM(1) <b> [red]"
        data: {table: {train: table.csv, validation: 50%}}
        pipeline:
          features: {type: tabular, inputs: {numeric: x, categorical: "<script>"}}
          target: {type: labels, inputs: "<script>"}
          logits: {type: mlp, inputs: features, size: target}
          loss: {type: cross_entropy, inputs: [logits, target]}
          accuracy: {type: accuracy, inputs: [logits, target], by: "<script>"}
        training: {epochs: 1}
    """
    project.write("config.yaml", config)
    folder = "<i>[blink]$x$"
    swept = project.run("sweep", "config.yaml", "name==1+1,'[b]',@x <u>", "--run-dir", folder)
    assert "'[b]'" in swept.stdout and "@x <u>" in swept.stderr and folder in swept.stdout
    project.run("train", "config.yaml", "--run-dir", "=A1 [red]")
    assert "=A1 [red]" in project.run("runs", ".").stdout

    tables = [project.run("runs", ".", "--csv").stdout, *(f.read_text() for f in project.path.glob("[<=]*/**/*.csv"))]
    cells = {cell for text in tables for row in csv.reader(io.StringIO(text)) for cell in row}
    assert {"'=1+1", "'@x <u>", "'=A1 [red]", "'=SUM(1) <b> [red]"} <= cells
    assert not [cell for cell in cells if cell.startswith(("=", "@", "+"))]

    page = report(project, ".", "--details", 4)
    assert {row["class"] for row in page.records("class")} == set(HOSTILE)
    assert all(text in page.text for text in (folder, "=SUM(1) <b> [red]", "<script>"))
    assert not {tag for tag, _ in page.tags} & {"script", "img", "b", "u", "link", "iframe"}
    links = [value for _, found in page.tags for key, value in found.items() if key.endswith(("href", "src"))]
    assert all(link.startswith("#") for link in links)


def test_a_sweep_is_reported_best_first(project):
    project.run("sweep", project.classifier(), f"{LR}=1e-5,1e-1,1e-3", "--run-dir", "sweep")
    ranking = [row["trial"] for row in read_csv("sweep/summary.csv")]
    assert [row["run"] for row in report(project, "sweep", "--details", 0).records("run")] == ranking != sorted(ranking)


def test_validate_draws_the_graph(project):
    config = project.classifier()
    project.write("table.csv", (project.path / "table.csv").read_text().replace("colour", 'c"]<&\\'))
    for name in ("g.mmd", "g.dot", "g.svg"):
        project.run("validate", config, """pipeline.features.inputs.categorical='c"]<&\\'""", "--graph", name)
    mermaid, dot = ((project.path / name).read_text() for name in ("g.mmd", "g.dot"))
    assert 'n0["a<br/>b<br/>c#34;]#60;#38;#92;"]' in mermaid and r'label="a\nb\nc\"]<&amp;\\"' in dot
    assert mermaid.count("-->") == dot.count("->") == 11
    assert 'c"]<&\\' in ElementTree.parse("g.svg").getroot().itertext()
    assert ".dot" in project.refused("validate", config, "--graph", "g.png")
