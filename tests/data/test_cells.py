import datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamrun.data.cells import BadCell, as_numbers, as_text, decimal_mark
from streamrun.data.dates import as_seconds, shown_order


def numbers(cells, neighbour=None, missing=()):
    """Read a cell at a time, the hardest way to keep one decision for the column."""
    table = pa.table({"x": pa.chunked_array([[cell] for cell in cells]), "y": neighbour or cells})
    mark = decimal_mark(table["x"].chunks, table)
    apart = np.concatenate([as_numbers(chunk, missing, mark) for chunk in table["x"].chunks])
    np.testing.assert_array_equal(apart, as_numbers(pa.array(cells), missing, mark))
    return [None if np.isnan(value) else value for value in apart]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.234", "-2e3", "+.5", " 7 "], [1.234, -2000, 0.5, 7]),
        (["", "NA", "n/a", "NaN", "null", "?", "-", "#N/A", "1"], [None] * 8 + [1]),
        (["1,234", "0,5", "NA"], [1.234, 0.5, None]),
        (["1,234", "2.5", "12,34,567.8"], [1234, 2.5, 1234567.8]),
        (["1.234", "1.234,5"], [1234, 1234.5]),
        (["1.234", "1.234.567"], [1234, 1234567]),
        (["1\u00a0234,567", "\u22122 000"], [1234.567, -2000]),
        (["1'234.5"], [1234.5]),
        (["1,5", "2.5"], [1.5, 2.5]),
        (["$1,234.50", "-$2", "$ (3)", "($4.5)", "$-6", "7", " $ - "], [1234.5, -2, -3, -4.5, -6, 7, None]),
        (["1.234,5 €", "(2)", "-3\u00a0€"], [1234.5, -2, -3]),
        (["5%", "12,5 %", "(50%)", "0", "NA"], [0.05, 0.125, -0.5, 0, None]),
        (["TRUE", "no", "1"], [1, 0, 1]),
    ],
)
def test_numbers_as_people_write_them(cells, expected):
    assert numbers(cells) == expected


def test_neighbours_settle_what_a_column_leaves_open():
    assert numbers(["1,234"], ["0,5"]) == [1.234]
    assert numbers(["1,234"], ["0.5"]) == [1234]


@pytest.mark.parametrize(
    ("cells", "neighbour", "message"),
    [
        (["1,234", "12"], None, "'1,234'.*'decimal'"),
        (["1.234"], ["0,5"], "'1.234'.*'decimal'"),
        (["1.234", "0,5"], None, "'1.234'.*'decimal'"),
        (["0.5"] * 1000 + ["0,5"], None, "'0,5', but its decimal mark is '.'"),
        (["1", "inf"], None, "finite"),
        *((["1", cell], None, "should hold a number") for cell in ("1 2", "1,2,3", "10²", "5 kg", "0x1f", "1_000")),
        *((["1", cell], None, "should hold a number") for cell in ("$", "%5", "$5%", "(-5)", "(5", "5%%")),
    ],
)
def test_a_number_is_never_guessed(cells, neighbour, message):
    with pytest.raises(BadCell, match=message):
        numbers(cells, neighbour)


def test_missing_says_more():
    assert numbers(["-999", "-999.0", "x", "1"], missing=["-999", "x"]) == [None, None, None, 1]
    assert numbers([-999.0, 1.0], missing=["-999"]) == [None, 1]
    assert as_text(pa.array(["", "NA", " ?", "007"]), ["?"]).to_pylist() == [None, "NA", None, "007"]


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]))
def test_any_notation_gives_the_same_numbers(cents, marks):
    cells = [f"{cent / 100:,.2f}".translate(str.maketrans(",.", marks)) for cent in cents]
    assert numbers(cells) == [cent / 100 for cent in cents]


@pytest.mark.parametrize(
    ("spelling", "order"),
    [
        ("%Y-%m-%dT%H:%M:%S", None),
        ("%Y-%m-%d %H:%M:%S.000Z", None),
        ("%Y/%m/%d %H:%M:%S UTC", None),
        ("%d.%m.%Y %H:%M:%S", "day_first"),
        ("%m/%d/%Y %I:%M:%S %p", "month_first"),
        ("%a, %d %b %Y %H:%M:%S %z", None),
        ("%B %d, %Y, %H:%M:%S", None),
        ("%Y%m%d %H:%M:%S%z", None),
    ],
)
@given(st.lists(st.integers(-(2**31), 2**32), min_size=1))
def test_dates_as_people_write_them(spelling, order, seconds):
    zone = datetime.timezone(datetime.timedelta(minutes=-330 if "%z" in spelling else 0))
    cells = [datetime.datetime.fromtimestamp(second, zone).strftime(spelling) for second in seconds]
    np.testing.assert_array_equal(as_seconds(pa.array([*cells, None]), order), [*seconds, np.nan])


@pytest.mark.parametrize(
    ("cell", "message"),
    [("01/02/2024", "date_order"), ("31/01/24", "century"), ("2024-02-30", "a date"), ("45322", "a date")],
)
def test_a_date_is_never_guessed(cell, message):
    with pytest.raises(BadCell, match=message) as caught:
        as_seconds(pa.array(["2024-01-01", "NA", cell]), None)
    assert caught.value.index == 2


def test_one_date_can_settle_the_order():
    assert shown_order(pa.array(["01/02/2024", "2024-01-31", "13 Jan 2024"])) is None
    assert shown_order(pa.array(["01/02/2024", "1/13/2024 10:00"])) == "month_first"


@pytest.mark.parametrize("cells", [["5%", "7", "6%"], ["$5", "€7", "$6"], ["$5", "7%", "$6"]])
def test_numbers_have_one_unit(cells):
    with pytest.raises(BadCell, match="one unit") as caught:
        as_numbers(pa.array(cells), ())
    assert caught.value.index == 1
