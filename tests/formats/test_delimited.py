import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamrun.errors import Mistake
from streamrun.formats.readers import text_blocks
from streamrun.formats.readers.csv_records import Splitter
from streamrun.formats.readers.delimited import Csv, Tsv
from streamrun.formats.readers.grid import is_blank
from streamrun.formats.readers.headers import matched
from streamrun.formats.writers import Dialect, write_stream

WANTED = ["name", "unit price"]
CLEAN = 'name,unit price,note\nAnn,1.5,"a, b"\nBo,2,\n'
ROWS = [["Ann", "1.5", "a, b"], ["Bo", "2", ""]]


def table(file, wanted=(), reader=Csv, **options):
    found = pa.Table.from_batches(reader(**options).read(file, wanted))
    return found.rename_columns(matched(found.column_names, wanted))


def rows(found):
    return [list(row.values()) for row in found.to_pylist()]


@pytest.fixture
def saved(project):
    return lambda text, name="t.csv": project.write(name, text if isinstance(text, bytes) else text.encode())


@pytest.mark.parametrize(
    ("text", "last_line"),
    [
        (CLEAN, 3),
        ("\ufeff" + CLEAN, 3),
        (CLEAN.replace("\n", "\r\n"), 3),
        (CLEAN.replace("\n", "\r"), 3),
        (CLEAN.strip(), 3),
        ("name;unit price;note\nAnn;1.5;a, b\nBo;2;\n", 3),
        ("name\tunit price\tnote\nAnn\t1.5\ta, b\nBo\t2\t\n", 3),
        ("sep=:\nname:unit price:note\nAnn:1.5:a, b\nBo:2:\n", 4),
        ('name, unit price, note\nAnn, 1.5, "a, b"\nBo, 2,\n', 3),
        ('"name", "unit price", "note"\n"Ann", 1.5, "a, b"\nBo, 2, \n', 3),
        ('  name   "unit price" note\n  Ann \t 1.5  "a, b" \nBo 2 ""\n', 3),
        (CLEAN.replace("name,unit price", "NAME ,Unit_Price"), 3),
        ("Prices\n\nExported,2024\n" + CLEAN, 6),
        ("Name,,\n,,\n" + CLEAN, 5),
        (CLEAN.replace("\nBo", "\n\n  \n,,\nBo") + ",,\n\n", 6),
        (CLEAN.replace("\nBo", "\nname,unit price,note\nBo"), 4),
        (CLEAN.replace("\nBo", "\n\ufeffname,unit price,note\nNAME,Unit Price,note\nBo"), 5),
        ("# " + CLEAN, 3),
        ('# name unit_price note\nAnn 1.5 "a, b"\nBo 2 ""\n', 3),
        (CLEAN.replace('"\n', '",\n'), 3),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(saved, text, last_line):
    found = table(file := saved(text), WANTED)
    assert found.column_names == [*WANTED, "note"]
    assert rows(found) == ROWS
    assert Csv().place(file, 1, WANTED) == f"t.csv:{last_line}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "Cy,3\n", "t.csv:4  this row has 2 cells, and the header has 3"),
        (CLEAN + '"C\ny",3,\nDee,4,5,x\n', "t.csv:6  this row has 4 cells"),
        (CLEAN + 'Cy,3,"open\nDee,4,\n', "t.csv:4  a quote opens here and never closes.*'quote: none'"),
        (CLEAN + 'Cy,3,"so" what\n', "t.csv:4  a cell starts with a quote"),
        ('name\tnote\na\t"one\nb\ttwo"\n', "t.csv:2  a quote makes one cell of lines"),
        ("name,name\na,b\n", "t.csv:1  2 columns are named 'name'"),
        (CLEAN + "Total,3.5,\n", "t.csv:4  .*'totals_row: true'"),
        (CLEAN.encode() + "Zoë,3,\n".encode("cp1252"), "t.csv:4  this is not utf-8 text. Set 'encoding'"),
        (CLEAN.encode("utf-16"), "t.csv:1  .*'encoding'"),
        (CLEAN.encode("utf-16-le"), "t.csv:1  .*'encoding'"),
        (gzip.compress(CLEAN.encode(), mtime=0), "gzip"),
    ],
)
def test_a_fault_is_named_with_its_line(saved, text, message):
    with pytest.raises(Mistake, match=message):
        table(saved(text), WANTED)


def test_options(saved):
    assert rows(table(saved(CLEAN.encode("utf-16")), encoding="utf-16")) == ROWS
    assert rows(table(saved(gzip.compress(CLEAN.encode()), "t.csv.gz"))) == ROWS
    assert rows(table(saved(CLEAN + "Total,3.5,\n"), totals_row=True)) == ROWS
    assert len(table(saved(CLEAN + "Total,3.5,\n"), totals_row=False)) == 3
    assert rows(table(saved(CLEAN), columns=["a", "b", "c"], skip_rows=1)) == ROWS
    assert rows(table(saved(CLEAN), columns=[*WANTED, "Note"])) == ROWS
    assert rows(table(saved(" 1  2\n3 4 \n"), columns=["a", "b"])) == [["1", "2"], ["3", "4"]]
    assert rows(table(saved("a b\n1\t2\n"), separator="space")) == [["1", "2"]]
    assert rows(table(saved('a\tb\n1\t"x\ny\tz"\n'), quote='"')) == [["1", "x\ny\tz"]]
    assert table(saved(",x,x\n1,2,3\n")).column_names == ["column_1", "x", "x#2"]


def test_a_header_of_names_from_columns_overrides_their_order(saved):
    assert table(saved("C;a\n3;1\n"), columns=["a", "b", "c"]).to_pylist() == [{"c": "3", "a": "1"}]
    assert len(table(saved("oui,yes\nfr,en\n"), columns=["fr", "en"])) == 2


def test_one_column_keeps_its_commas_and_spaces(saved):
    assert rows(table(saved("text\nwell, yes\nno way\n"), ["text"])) == [["well, yes"], ["no way"]]


def test_a_file_of_another_format_is_named(project):
    pyarrow.parquet.write_table(pa.table({"a": [1]}), "t.csv")
    with pytest.raises(Mistake, match="format: parquet"):
        table(project.path / "t.csv")


def test_a_quoted_line_end_survives_at_every_block_edge(saved, monkeypatch):
    file = saved('a,b\r\n1,2\r\n3,"A\r\nB"\r\n"C\r\n\r\n""é\r\n",4\r\n')
    for size in range(1, 40):
        monkeypatch.setattr(text_blocks, "BLOCK", size)
        assert rows(table(file, ["a"])) == [["1", "2"], ["3", "A\r\nB"], ['C\r\n\r\n"é\r\n', "4"]]
        assert Csv().place(file, 2, ["a"]) == "t.csv:5"


cells = st.text(st.sampled_from('x,;\t"\r\n é'), max_size=5)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=6), st.sampled_from(",;\t"), st.integers(1, 60), st.data()
)
def test_the_cells_are_those_that_python_reads(tmp_path_factory, body, separator, block, data):
    def written(cell):  # a quote inside a cell needs no quoting, and sends the block the exact way
        is_bare = not cell.startswith('"') and not set(cell) & {separator, "\r", "\n"} and data.draw(st.booleans())
        return cell if is_bare else '"' + cell.replace('"', '""') + '"'

    lines = (separator.join(map(written, row)) + data.draw(st.sampled_from(["\n", "\r\n"])) for row in body)
    text = f"a{separator}b\n{''.join(lines)}1{separator}2"
    (file := tmp_path_factory.getbasetemp() / "drawn.csv").write_bytes(text.encode())
    expected = [row for row in csv.reader(io.StringIO(text, newline=""), delimiter=separator) if "".join(row).strip()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_blocks, "BLOCK", block)
        assert rows(table(file, ["a", "b"], quote='"')) == expected[1:]


@given(
    st.lists(st.text(st.sampled_from("a,;\"\r\n ='-@1é"), max_size=5), min_size=1),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_an_export_reads_back(tmp_path_factory, texts, separator, sep_line):
    with (file := tmp_path_factory.getbasetemp() / "export.csv").open("wb") as stream:
        batch = pa.record_batch({"row": range(len(texts)), "text": texts})
        write_stream(stream, "csv", [batch], Dialect(separator, sep_line=sep_line), lambda said: None)
    assert table(file, ["text"])["text"].to_pylist() == texts


def test_csv_spectrum(shared):
    files = sorted((shared / "data/csv-spectrum/csvs").glob("*.csv"))
    assert len(files) == 11
    for file in files:
        expected = json.loads((file.parent.parent / "json" / f"{file.stem}.json").read_bytes())
        assert table(file).to_pylist() == expected, file.name


def test_published_tables(shared):
    data, names = shared / "data", [*"abcdefghijklmno"]
    adult = table(data / "adult/adult.data", columns=names)
    assert (len(adult), rows(adult[:1])[0][:2]) == (32_561, ["39", "State-gov"])
    assert len(table(data / "adult/adult.test", columns=names, skip_rows=1)) == 16_281
    with pytest.raises(Mistake, match=r"adult.test:1 .*skip_rows"):
        table(data / "adult/adult.test", columns=names)
    for name, separator in ("penguins/penguins_raw.csv", ","), ("wine-quality/winequality-white.csv", ";"):
        with (data / name).open(newline="") as stream:
            assert table(data / name).to_pylist() == list(csv.DictReader(stream, delimiter=separator))
    sms = data / "sms-spam/SMSSpamCollection"
    assert len(table(sms, reader=Tsv, columns=["kind", "text"], quote="none")) == 5_574
    with pytest.raises(Mistake, match=r"SMSSpamCollection:\d+ .*'quote: none'"):
        table(sms, reader=Tsv, columns=["kind", "text"])


@settings(max_examples=200)
@given(st.lists(st.sampled_from(["a", " ", ",", ", ", '"', '""', '" b, "', "\n", "\r\n"]), max_size=12), st.booleans())
def test_arrow_gets_only_what_it_splits_as_python_does(pieces, padded):
    text, splitter = "x, y\n" + "".join(pieces), Splitter(",", '"', padded)
    if splitter.whole_records(text) == (len(text), True) and (batch := splitter.by_arrow(text, ["x", "y"])):
        by_python = [cells for _, _, cells in splitter.records(text) if not is_blank(cells)]
        assert [cells for cells in rows(batch) if not is_blank(cells)] == by_python


@settings(max_examples=300)
@given(st.lists(st.sampled_from(["é,b\n", "c,\r\n", ",\r\n", "a", ",", "\n", "\r"]), min_size=1, max_size=6))
def test_text_without_quotes_is_split_as_python_does(pieces):
    text = "".join(pieces)
    expected = [row for row in csv.reader(io.StringIO(text, newline="")) if not is_blank(row)]
    if (batch := Splitter(",", '"').by_arrow(text, ["x", "y"])) is None:
        assert any(len(row) != 2 for row in expected)
    else:
        assert [cells for cells in rows(batch) if not is_blank(cells)] == expected


def test_plain_text_is_not_split_into_a_label_and_a_text(project):
    project.write("old.csv", "ham\tsee you\nspam\twin now\n")
    config = project.write("c.yaml", "data: {d: {train: old.csv, columns: [kind, text]}}")
    new = project.write("new.csv", "hello, world\nyes, please\n")
    assert "need a header" in project.refused("export-streams", config, "--data", new, "--output", "-")
    for text in "ham\thello, world\n", "text\nhello, world\n", 'kind,text\nham,"hello, world"\n':
        assert project.streams(config, "text", "--data", project.write("new.csv", text))[0]["text"] == "hello, world"


def test_a_note_below_the_table_is_dropped_only_when_asked(saved):
    with pytest.raises(Mistake, match=r"t\.csv:5 .*totals_row"):
        table(file := saved(CLEAN + "\nSource: census\n,,\n"), WANTED)
    assert rows(table(file, WANTED, totals_row=True)) == ROWS
    with pytest.raises(Mistake, match=r"t\.csv:4 .*1 cell"):
        table(saved(CLEAN + "Cy\nSource: census\n"), WANTED, totals_row=True)


def test_a_run_remembers_its_separator(project):
    run = project.train(project.classifier(), "data.table.columns=[a,b,colour,kind,amount]", "training.steps=1")
    (project.path / "table.csv").unlink()
    assert len(project.streams(run, "prediction", "--data", project.write("new.csv", "1,2,red,yes,3\n"))) == 1
    new = project.write("new.csv", "these are just five words\n")
    assert "need a header" in project.refused("export-streams", run, "--data", new, "--output", "-")
