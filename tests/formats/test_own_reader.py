"""A user's reader needs only `extensions` and `read`, and each optional part works without a base class."""

import pytest

READERS = """
import pyarrow as pa

class Bare:
    extensions = (".pairs",)

    def read(self, file, wanted):
        rows = [dict(pair.split("=") for pair in line.split()) for line in file.read_text().splitlines()]
        yield pa.RecordBatch.from_pylist(rows)

class Full(Bare):
    omits_missing = True
    overlap = 1
    notes = {"oddities": 1200}

    def place(self, file, row, wanted):
        return f"{file.name}:{row + 1}"
"""

CONFIG = """
data: {rows: {train: a.pairs, format: readers.Bare}}
pipeline: {value: {type: tabular, inputs: {numeric: x}}}
"""

FULL = "data.rows.format=readers.Full"


@pytest.fixture
def config(project):
    project.write("readers.py", READERS)
    project.write("a.pairs", "".join(f"x={number} y=a\n" for number in range(10)))
    return project.write("config.yaml", CONFIG)


def train_rows(project, config, *overrides):
    return [row["x"] for row in project.streams(config, "x", "--split", "train", *overrides)]


def test_a_bad_cell_is_named_by_its_row_or_by_the_readers_place(project, config):
    project.write("a.pairs", "x=1\nx=two\n")
    assert "a.pairs (row 1)" in project.refused("export-streams", config, "--streams", "value", "--split", "train")
    assert "a.pairs:2 " in project.refused("export-streams", config, FULL, "--streams", "value", "--split", "train")


def test_files_may_differ_in_their_columns_only_if_the_reader_omits_missing_values(project, config):
    project.write("b.pairs", "x=10\n")
    files = "data.rows.train=[a.pairs,b.pairs]"
    assert "columns differ" in project.refused("export-streams", config, files, "--streams", "x", "--split", "train")
    assert len(train_rows(project, config, files, FULL)) == 11


def test_a_row_that_overlaps_a_held_out_one_is_not_trained_on(project, config):
    assert train_rows(project, config, "data.rows.test=last 2") == list("01234567")
    assert train_rows(project, config, "data.rows.test=last 2", FULL) == list("0123456")


def test_the_readers_notes_are_logged(project, config):
    assert "1,200 oddities." in project.run("export-streams", config, FULL, "--streams", "x", "--split", "train").stderr
