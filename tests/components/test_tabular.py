import numpy as np
import pytest


@pytest.fixture
def config(project):
    def config(component, train, test=None, name="csv", options=""):
        project.write(f"train.{name}", train)
        project.write(f"test.{name}", test or train)
        data = f"data: {{t: {{train: train.{name}, test: test.{name}, {options}}}}}"
        return project.write("config.yaml", f"{data}\npipeline: {{out: {{{component}}}}}\n")

    return config


def encoded(project, config):
    return [row["out"] for row in project.streams(config, "out", "--split", "test")]


def refused(project, config):
    return project.refused("export-streams", config, "--streams", "out", "--split", "test", "--output", "out.csv")


NUMERIC = "type: tabular, standardize: false, inputs: {numeric: [x]}"
DATES = "type: tabular, inputs: {dates: [x]}"


def test_a_late_letter_loads_as_text_and_is_named_as_a_number(project, config):
    table = "x\n" + "1\n" * 5000 + "A\n"
    assert encoded(project, config("type: labels, inputs: x", table))[-2:] == [0, 1]
    assert "train.csv:5002  column 'x' should hold a number, and holds 'A'" in refused(project, config(NUMERIC, table))


def test_an_empty_number_is_filled_and_an_infinite_one_refused(project, config):
    assert encoded(project, config(NUMERIC, "x,y\n1,a\n3,a\n", "x,y\n,a\n9,a\n")) == [[2], [9]]
    assert "test.csv:3 " in refused(project, config(NUMERIC, "x\n1\n", "x\n1\ninf\n"))


def test_numbers_are_standardised_as_numpy_would_over_many_chunks(project, config, monkeypatch):
    monkeypatch.setattr("streamrun.data.column.CHUNK_BYTES", 100)
    values = np.random.default_rng(0).normal(1e6, 3, 60)
    values[5:25] = np.nan
    table = "x\n" + "\n".join(map(str, values))
    found = encoded(project, config("type: tabular, inputs: {numeric: [x]}", table))
    np.testing.assert_allclose(
        np.ravel(found), np.nan_to_num((values - np.nanmean(values)) / np.nanstd(values)), atol=1e-6
    )


def test_decimal_commas_and_a_header_in_another_case(project, config):
    assert encoded(project, config(NUMERIC, "X;y\n1,250;a\n0,5;b\n")) == [[1.25], [0.5]]
    assert "'decimal'" in refused(project, config(NUMERIC, "x;y\n1,250;a\n"))
    assert encoded(project, config(NUMERIC, "x;y\n1,250;a\n", options='decimal: "."')) == [[1250]]


def test_lists_of_one_length_are_vectors(project, config):
    train = '{"x": [1, 2]}\n{"x": null}\n{"x": [3, 6]}\n'
    assert encoded(project, config(NUMERIC, train, name="jsonl")) == [[1, 2], [2, 4], [3, 6]]
    message = refused(project, config(NUMERIC, train, '{"x": [1, 2]}\n{"x": [1]}\n', name="jsonl"))
    assert "test.jsonl:2  column 'x' should hold 2 numbers" in message


def test_training_dates_settle_the_order_for_every_split(project, config):
    found = encoded(
        project, config(DATES, "x\n01/01/2024\n31/01/2024\n", "x,y\n08/01/2024,a\n2024-01-15 06:00,a\n,a\n")
    )
    days = np.array([[19730], [19737.25]])
    angles = 2 * np.pi * days / [365.2425, 7, 1]
    expected = np.hstack([(days - 19738) / 15, np.sin(angles), np.cos(angles)])
    np.testing.assert_allclose(found, [*expected, np.zeros(7)], atol=1e-6)
    assert "test.csv:2 " in refused(project, config(DATES, "x\n31/01/2024\n", "x\n01/31/2024\n"))


def test_an_open_order_of_day_and_month_is_an_error(project, config):
    table = "x\n01/02/2024\n02/01/2024\n"
    assert "'date_order'" in refused(project, config(DATES, table))
    assert [row[0] for row in encoded(project, config(DATES + ", date_order: day_first", table))] == [1, -1]


@pytest.mark.parametrize(
    ("component", "first", "second"),
    [("type: labels, inputs: x", 0, 1), ("type: tabular, inputs: {categorical: [x]}", [1, 0], [0, 1])],
)
def test_spellings_of_one_value(project, config, component, first, second):
    found = encoded(project, config(component, "x\n1\n1.0\né\n é \n", "x\n1.00\ne\u0301\nÉ\n"))
    assert found == [first, second, second]
    table = "x\nAa\naa\n"
    assert "both 'Aa' and 'aa'" in refused(project, config(component, table))
    assert encoded(project, config(component + ", lookalikes: keep", table)) == [first, second]
    found = encoded(project, config(component + ", lookalikes: merge", table + "b\nAA.\nAa\n"))
    assert found == [first, first, second, first, first]


def test_the_items_of_a_sequence_are_taken_as_they_are(project, config):
    windows = config("type: labels, inputs: next", b"xa A\n", name="txt", options="format: windows, size: 9")
    assert encoded(project, windows) == [[3, 1, 2, 0]]


def test_masks_and_identities_see_one_value_where_labels_do(project, config):
    table = "x\n1\n1.0\n1 \n2\n"
    assert encoded(project, config("type: mask, inputs: x, values: 1", table)) == [True, True, True, False]
    assert len(set(encoded(project, config("type: identities, inputs: x", table)))) == 2
    assert encoded(project, config("type: mask, inputs: x, values: true", "x\nTrue\nFalse\n")) == [True, False]
    mask, table = "type: mask, inputs: x, values: Aa", "x\nAa\naa\nB\nb\n"
    assert "both 'Aa' and 'aa'" in refused(project, config(mask, table))
    assert encoded(project, config(f"{mask}, lookalikes: keep", table)) == [True, False, False, False]
    assert encoded(project, config(f"{mask}, lookalikes: merge", table)) == [True, True, False, False]


def test_a_stray_spelling_is_no_class_to_balance(project):
    config, rows = project.classifier(), "a,b,colour,kind\n" + "1,2,red,no\n" * 40 + "1,2,red,yes\n" * 40
    settings = "data.table.validation=null", "data.table.test=null", "training.balance=kind"
    project.write("table.csv", rows + "1,2,red,yes \n" * 10)
    project.run("golden", config, *settings, "--streams", "target", "--file", "g.npz", "--update")
    with np.load("g.npz") as drawn:
        assert sum(drawn[name].sum() for name in drawn if name.endswith("/values")) == 45
    project.write("table.csv", rows + "1,2,red,Yes\n")
    assert "both 'yes' and 'Yes'" in project.refused("validate", config, *settings, "pipeline.target.lookalikes=merge")


@pytest.mark.parametrize("component", [NUMERIC, "type: numbers, inputs: x", "type: mask, inputs: x, below: 9"])
def test_a_point_is_not_taken_for_decimal_after_training_on_commas(project, config, component):
    train = "x;y\n1.234,5;a\n2,5;b\n"
    assert "'decimal'" in refused(project, config(component, train, "x;y\n1.234;a\n"))
    by_point = encoded(project, config(component, train, "x;y\n1234;a\n0.5;b\n"))
    assert by_point == encoded(project, config(component, train, "x;y\n1.234;a\n0,5;b\n", options="decimal: ','"))
