"""A large file is stored compactly, and gives what a small one does."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamrun.data import cells, compacting, source
from streamrun.data.table import Table
from streamrun.errors import Mistake
from streamrun.formats.readers import text_blocks
from streamrun.jobs.build import prepare_model
from tests.support import table_text

TRAIN = "features,target,colour", "--split", "train"


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(cells, "SAMPLE", 50)


@pytest.fixture
def both(project, monkeypatch):
    """What a function gives on small data, once it has given the same on large."""

    def compare(function):
        monkeypatch.setattr(text_blocks, "BLOCK", 1500)
        monkeypatch.setattr(compacting, "_FEWEST_ROWS", 70)
        small = function()
        with monkeypatch.context() as patch:
            patch.setattr(source, "LARGE_BYTES", 0)
            assert function() == small
            assert function() == small  # from the cache
        return small

    project.classifier(300)
    return compare


def large_table(project, monkeypatch, **options):
    monkeypatch.setattr(source, "LARGE_BYTES", 0)
    return prepare_model(project.classifier(300), **options).rows("train")["table"].source.table


def test_only_columns_whose_text_nothing_needs_are_parsed(project, monkeypatch):
    table = large_table(project, monkeypatch, streams=["b"])
    assert table.parsed == {"a"} and table.stored.schema.field("a").type == pa.float64()
    assert [f.name for f in table.stored.schema if pa.types.is_dictionary(f.type)] == ["colour", "kind"]
    assert set(table.schema.types) == {pa.string()}


def test_a_parsed_column_still_gives_its_text_unless_the_file_has_changed(project, monkeypatch):
    table = large_table(project, monkeypatch)
    typed = [line.split(",")[0] for line in table_text(300).splitlines()[1:]]
    assert table.take("a", np.arange(300)).to_pylist() == typed
    again = large_table(project, monkeypatch)
    project.run("cache", "--clear")
    project.write("table.csv", table_text(300, seed=1))
    with pytest.raises(Mistake, match="changed"):
        again.take("a", np.arange(300))


@pytest.mark.parametrize("last", ["NA,,,,1", " 1 , 2,RED,yes,1", "-999,1e3,gone,no,1", '"1,234.5",1,new,no,1'])
def test_a_late_odd_row_reads_the_same(project, both, last):
    project.write("table.csv", f"{table_text(300)}{last}\n")
    options = "data.table.missing=[-999,gone]", "pipeline.features.lookalikes=merge", "data.table.test=null"
    assert len(both(lambda: project.streams("config.yaml", *TRAIN, *options))) == 241


@pytest.mark.parametrize("cell", ["bad", "1e39"])
def test_a_late_bad_cell_is_named_only_in_a_row_that_is_used(project, both, cell):
    project.write("table.csv", f"{table_text(300)}{cell},1,red,yes,1\n")
    assert "table.csv:302 " in both(lambda: project.refused("validate", "config.yaml").splitlines()[-1])
    assert both(lambda: project.streams("config.yaml", *TRAIN, "data.table.train.rows=0:300"))


def test_a_neighbours_decimal_commas_decide_what_a_late_point_means(project, both):
    rows = "".join(f"{n};{n},5;red;{'yes' if n % 2 else 'no'}\n" for n in range(300))
    project.write("table.csv", f"a;b;colour;kind\n{rows}1.000;1,5;red;no\n")
    assert "for decimals or for thousands" in both(lambda: project.refused("validate", "config.yaml").splitlines()[-1])


def test_a_parsed_neighbour_still_shows_its_decimal_point(project, both):
    rows = "".join(f"{n}.5;1,{n:03};red;{'yes' if n % 2 else 'no'}\n" for n in range(300))
    project.write("table.csv", f"a;b;colour;kind\n{rows}")
    found = both(lambda: project.streams("config.yaml", *TRAIN, "pipeline.features.standardize=false"))
    assert all(row["features"][1] == 999.5 + row["features"][0] for row in found)


def test_a_short_first_file_does_not_settle_the_decimal_mark(project, both):
    project.write("one.csv", "a;b;colour;kind\n" + "1.000;7;red;no\n" * 10)
    project.write("two.csv", "a;b;colour;kind\n" + "2.980;1.234,5;red;yes\n" * 90)
    options = "data.table.train=[one.csv,two.csv]", "pipeline.features.standardize=false"
    assert {row["features"][0] for row in both(lambda: project.streams("config.yaml", *TRAIN, *options))} == {
        1000,
        2980,
    }


def test_a_unit_may_not_change_between_files(project, both):
    for name, cell in ("one", "5%"), ("two", "5"):
        project.write(f"{name}.csv", "a,b,colour,kind\n" + f"{cell},1,red,no\n" * 60)
    files = "data.table.train=[one.csv,two.csv]"
    assert "one unit" in both(lambda: project.refused("validate", "config.yaml", files).splitlines()[-1])


def test_a_category_of_held_out_rows_is_not_fitted(project, both):
    project.write("table.csv", table_text(300) + "1,1,held,no,1\n")
    splits = "data.table.validation=null", "data.table.test=null", "data.table.train.rows=0:300"
    assert len(both(lambda: project.streams("config.yaml", *TRAIN, *splits))[0]["features"]) == 5


def test_files_whose_columns_differ_in_order_and_type(project, both):
    lines = (f'{{"kind": "yes", "a": "{n}", "b": "{n}", "colour": "red"}}\n' for n in range(50))
    project.write("one.jsonl", "".join(lines))
    project.write("two.jsonl", '{"b": "1", "colour": 7, "kind": "no"}\n' * 50)
    project.write("three.jsonl", '{"a": 1.5, "b": "1", "colour": "red", "kind": "no"}\n' * 50)
    project.write("four.jsonl", '{"a": "1", "b": "1", "colour": ["red"], "kind": "no"}\n')
    refused = "validate", "config.yaml", "data.table.train=[one.jsonl,four.jsonl]"
    assert "and string in" in both(lambda: project.refused(*refused).splitlines()[-1])
    for files in ("[one.jsonl,two.jsonl]", "[one.jsonl,three.jsonl]", "[three.jsonl,one.jsonl]"):
        assert len(both(lambda files=files: project.streams("config.yaml", *TRAIN, f"data.table.train={files}"))) == 60


@given(st.lists(st.lists(st.sampled_from(["a", "b", "", None])), min_size=1), st.data())
def test_rows_come_in_the_order_that_is_asked_for(chunks, data):
    texts = [cell for chunk in chunks for cell in chunk]
    rows = data.draw(st.lists(st.integers(0, len(texts) - 1))) if texts else []
    arrays = [pa.array(chunk, pa.string()) for chunk in chunks]
    coded = [array.dictionary_encode() for array in arrays]
    table = Table(pa.table({"plain": pa.chunked_array(arrays), "coded": pa.chunked_array(coded)}))
    for column in table.column_names:
        assert table.take(column, np.array(rows, int)).to_pylist() == [texts[row] for row in rows]
