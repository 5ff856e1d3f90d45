import json
import random
import re

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamrun.errors import Mistake
from streamrun.formats.readers import text_blocks
from streamrun.formats.readers.conllu import Conllu
from streamrun.formats.readers.json_records import Json, Jsonl
from streamrun.formats.readers.plain_text import Lines, Windows

TREEBANK = """\
# sent_id = 1
# text = Don't #
1-2\tDon't\t_\t_\t_\t_\t_\t_\t_\t_
1\tDo\tdo\tAUX\t_\t_\t0\troot\t_\t_
2\tn't\tnot\tPART\t_\t_\t1\tadvmod\t_\t_
2.1\tgo\tgo\tVERB\t_\t_\t_\t_\t_\t_
3\t#\t#\t_\t_\t_\t1\tpunct\t_\t_

1\t_\t_\tSYM\t_\t_\t0\troot\t_\t_
"""


@pytest.fixture
def read(project):
    def read(reader, content, wanted=()):
        file = project.write("t.x", content if isinstance(content, bytes) else content.encode())
        return pa.Table.from_batches(reader.read(file, wanted)).to_pydict()

    return read


def test_lines_skip_blank_ones_and_know_their_place(read, project):
    assert read(Lines(), "\ufeffone\r\n\r\n  \r\n two \u2028x") == {"text": ["one", " two \u2028x"], "file": ["t", "t"]}
    assert Lines().place(project.path / "t.x", 1, ()) == "t.x:4"
    assert read(Lines(), "one\rtwo\r")["text"] == ["one", "two"]


def test_blank_lines_never_shift_aligned_files(project):
    project.write("a.txt", b"one\n\nth\rree\n")
    project.write("b.txt", b"un\ndeux\n\n")
    project.write("config.yaml", "data: {pairs: {train: {files: {a: a.txt, b: b.txt}}}}")
    found = project.streams("config.yaml", "a,b", "--split", "train")
    assert [(row["a"] or "", row["b"] or "") for row in found] == [("one", "un"), ("", "deux"), ("th\rree", "")]


@settings(max_examples=100)
@given(st.text(st.sampled_from("aé😀 \n"), max_size=30), st.integers(1, 6), st.integers(1, 8), st.booleans())
def test_windows_are_slices_of_the_text_whatever_the_blocks(tmp_path_factory, text, size, stride, by_word):
    (file := tmp_path_factory.getbasetemp() / "running.txt").write_bytes(text.encode())
    items, expected = text.split() if by_word else list(text), []
    for start in range(0, len(items) - 1, stride):
        following = items[start + 1 : start + 1 + size]
        expected.append({"text": items[start : start + len(following)], "next": following, "file": "running"})
        if start + size >= len(items) - 1:
            break
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_blocks, "BLOCK", 2)
        batches = Windows(size=size, stride=stride, unit="words" if by_word else "characters").read(file, ())
        assert [row for batch in batches for row in batch.to_pylist()] == expected


def test_conllu(read, project):
    found = read(Conllu(), TREEBANK.replace("\n", "\r\n"))
    assert found["form"] == [["Do", "n't", "#"], ["_"]]
    assert found["upos"] == [["AUX", "PART", None], ["SYM"]]
    assert found["text"] == ["Don't #", None]
    assert Conllu().place(project.path / "t.x", 1, ()) == "t.x:9"
    with pytest.raises(Mistake, match=r"t.x:8  the id should be 4.*blank line"):
        read(Conllu(), TREEBANK.replace("\n\n", "\n"))


def test_the_ewt_test_file(shared):
    found = pa.Table.from_batches(Conllu().read(shared / "data/ud-english-ewt/en_ewt-ud-test.conllu", ()))
    assert (len(found), sum(map(len, found["form"].to_pylist()))) == (2_077, 25_094)


@pytest.mark.parametrize(
    ("reader", "sound"),
    [
        (Conllu(), TREEBANK),
        (Jsonl(), '{"a": 1, "b": {"c": [1.5, null]}}\n{"a": 2, "d": "\\u00e9"}\n'),
        (Json(columns=["a", "b"]), '[\n["x", {"c": 1}],\n["y", null]\n]'),
    ],
)
def test_mangled_bytes_are_read_or_refused_with_a_place(project, reader, sound):
    draw, refused = random.Random(0), 0
    for _ in range(300):
        content = bytearray(sound.encode())
        for _ in range(draw.randint(1, 4)):
            at = draw.randrange(len(content))
            content[at : at + draw.randint(0, 3)] = draw.choices(b'\t\n\r\0\xff#1.-"\\[]{},', k=draw.randint(0, 2))
        try:
            for batch in reader.read(project.write("t.x", bytes(content)), ()):
                batch.validate(full=True)
        except Mistake as mistake:
            assert re.match(r"t\.x:\d+  ", str(mistake))
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("block", [1, 1000])
@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"a": 1}, {"a": 2.5, "b": {"c": "2024-01-02"}}], {"a": [1, 2.5], "b.c": [None, "2024-01-02"]}),
        ([{"a": 1}, {"a": "007"}, {"a": None}, {"a": True}], {"a": ["1", "007", None, "true"]}),
        ([{"a": []}, {"a": None}, {"a": [None, 1]}], {"a": [[], None, [None, 1]]}),
        ([{"a": [None, None]}, {"a": ["x"]}], {"a": [[None, None], ["x"]]}),
        ([{"a": [1, "x"]}, {"a": [2]}], {"a": [["1", "x"], ["2"]]}),
        ([{"a": 1}, {"a": 2**70 + 1}], {"a": ["1", str(2**70 + 1)]}),
    ],
)
def test_json_types_depend_on_all_rows_and_not_on_blocks(read, monkeypatch, block, rows, expected):
    monkeypatch.setattr(text_blocks, "BLOCK", block)
    lines = "\n\n".join(map(json.dumps, rows))
    assert read(Jsonl(), lines) == read(Json(), lines) == read(Json(), json.dumps(rows, indent=1)) == expected
    assert read(Json(rows_key="rows"), json.dumps({"version": 1, "rows": rows}, indent=1)) == expected


def test_a_mapping_with_endless_keys_stays_text(read):
    rows = [{"counts": {f"word{i}": 1}} for i in range(1500)]
    assert read(Jsonl(), "\n".join(map(json.dumps, rows))) == {"counts": [json.dumps(row["counts"]) for row in rows]}


def test_json_arrays_take_their_names_from_columns(read, project):
    reader = Json(columns=["question", "image"])
    assert read(reader, '[\n["why?", 1],\n\n["how?", 2]]') == {"question": ["why?", "how?"], "image": [1, 2]}
    assert reader.place(project.path / "t.x", 1, ()) == "t.x:4"


@pytest.mark.parametrize(
    ("reader", "text", "message"),
    [
        (Jsonl(), '{"a": 1}\n{"a": 2,}\n', "t.x:2  this is not JSON"),
        (Jsonl(), '{"a": 1}\n{"a": 2\n', "t.x:2  this is not JSON"),
        (Jsonl(), '{"a": 1}\n null\n', "t.x:2  this row is not an object"),
        (Jsonl(), '{"a": 1, "a": 2}\n', "t.x:1  an object has the key 'a' twice"),
        (Jsonl(), '{"a": ' + "[" * 100_000 + "]" * 100_000 + "}", "nested too deeply"),
        (Jsonl(), "\n".join(f'{{"k{i}": 1}}' for i in range(20_000)), "different keys"),
        (Json(), "[[1, 2]]", "'columns'"),
        (Json(columns=["a"]), "[[1],\n[1, 2]]", "t.x:2  this row has 2 items"),
        (Json(columns=["a"]), "[1]\n[2]", "format: jsonl"),
        (Json(), '{"rows": [{"a": 1}]}', "rows_key: rows"),
    ],
    ids=range(10),
)
def test_bad_json_is_named(read, reader, text, message):
    with pytest.raises(Mistake, match=message):
        read(reader, text, ["a"])
