from collections import Counter

import numpy as np
import pytest
import yaml
from hypothesis import assume, given
from hypothesis import strategies as st

from streamrun.config.tree import Origin, from_python
from streamrun.data.dataset import Dataset
from streamrun.data.dataset_config import declare_dataset
from streamrun.errors import Mistake, Problems
from streamrun.jobs.build import reader_catalog

READERS = reader_catalog()


def write_table(project, size=100):
    lines = [f"{i},{'rare' if i % 10 == 0 else 'common'},p{i // 4},{['old', 'mid', 'new'][i % 3]}" for i in range(size)]
    project.write("table.csv", "\n".join(["id,kind,patient,age", *lines]) + "\n")


def declared(project, entry):
    problems = Problems()
    config = declare_dataset("table", from_python(entry, Origin("config", project.path)), READERS, problems)
    problems.raise_any()
    return config


def splits(project, seed=1, **entry):
    """Each split's rows, which the saved form of the entry must give too."""
    config = declared(project, {"train": "table.csv"} | entry)
    found = []
    for form in (config, declared(project, config.saved())):
        dataset = Dataset(form, {"id": False}, seed)
        found.append({name: dataset.rows(name).numbers.tolist() for name in form.splits})
    assert found[0] == found[1]
    return found[0]


@given(
    size=st.integers(40, 150),
    seed=st.integers(0, 99),
    test=st.sampled_from([None, "1%", "25%", "last 10%", {"where": {"age": "new"}}, {"rows": ["3", "10:20"]}]),
    validation=st.sampled_from([None, "10%", "40%", 3]),
    stratify=st.sampled_from([None, "kind"]),
    group=st.sampled_from([None, "patient"]),
)
def test_the_splits_partition_the_rows(project, size, seed, test, validation, stratify, group):
    drawn = [
        name for name, value in [("test", test), ("validation", validation)] if value in ("1%", "25%", "10%", "40%", 3)
    ]
    assume(drawn or not (stratify or group))
    write_table(project, size)
    held = [{"folds": 3, "fold": fold} for fold in range(3)] if validation == 3 else [{"validation": validation}]
    found = [splits(project, seed, test=test, stratify=stratify, group=group, **keys) for keys in held]
    for rows in found:
        assert sorted(row for part in rows.values() for row in part) == list(range(size))
        for name in drawn if group else ():
            assert not {row // 4 for row in rows[name]} & {row // 4 for row in rows["train"]}
    if validation == 3:
        assert len({tuple(rows.get("test", ())) for rows in found}) == 1
        everything = [row for rows in found for row in rows["validation"]] + found[0].get("test", [])
        assert sorted(everything) == list(range(size))
        sizes = [len(rows["validation"]) for rows in found]
        assert max(sizes) - min(sizes) <= (8 if group else 1)


@pytest.mark.parametrize("seed", range(5))
def test_stratified_splits_keep_the_mix_of_classes(project, seed):
    write_table(project)
    rows = splits(project, seed, validation={"share": "20%", "stratify": "kind"}, test="10%")
    assert {name: Counter(row % 10 == 0 for row in part) for name, part in rows.items()} == {
        "train": {True: 7, False: 63},
        "validation": {True: 2, False: 18},
        "test": {True: 1, False: 9},
    }
    folds = [splits(project, seed, folds=5, fold=fold, stratify="kind")["validation"] for fold in range(5)]
    assert [sum(row % 10 == 0 for row in fold) for fold in folds] == [2] * 5


def test_ranges_values_and_limits(project):
    write_table(project, 25)
    rows = splits(project, train={"files": "table.csv", "limit": 3}, validation={"rows": "80%:90%"}, test="last 10%")
    assert rows == {"train": [0, 1, 2], "validation": [20, 21], "test": [22, 23, 24]}
    rows = splits(project, train={"files": "table.csv", "where": {"age": ["old", "mid"]}}, validation="50%")
    assert sorted(rows["train"] + rows["validation"]) == [row for row in range(25) if row % 3 < 2]
    assert len(rows["validation"]) == 8
    assert splits(project, test={"files": "table.csv", "rows": [4, 2]})["test"] == [2, 4]


def test_changing_the_validation_share_leaves_the_test_rows_alone(project):
    write_table(project)
    tests = [splits(project, test="10%", **keys)["test"] for keys in ({"validation": "5%"}, {"folds": 4}, {})]
    assert tests[0] == tests[1] == tests[2] != splits(project, 2, test="10%")["test"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"test": {"where": {"age": "nwe"}}}, "no row has 'nwe' in column 'age'. Did you mean 'new'?"),
        ({"test": "10%", "group": "patinet"}, "Did you mean 'patient'?"),
        ({"test": "10%", "stratify": "id"}, "needs classes"),
        ({"stratify": "kind"}, "has no effect"),
        ({"test": {"rows": "90:200"}}, "within the 100 rows"),
        ({"test": {"rows": "10"}}, "'first 10'"),
        ({"test": {"rows": "a-b"}}, "should be rows such as"),
        ({"test": "last 10", "validation": "last 20"}, "shares 10 rows with validation"),
        ({"folds": 3, "fold": 3}, "counts from 0"),
        ({"folds": 3, "validation": "last 10"}, "Set this to null"),
        ({"folds": 4, "group": "age"}, "3 groups cannot fill 4 folds"),
        ({"test": "first 100"}, "has no rows"),
    ],
)
def test_mistakes(project, entry, message):
    write_table(project)
    with pytest.raises(Mistake) as caught:
        splits(project, **entry)
    assert message in str(caught.value)


def test_stray_spaces_and_case_move_no_row_in_silence(project):
    project.write("table.csv", "id,patient,part\n0,a,fit\n1,b,held \n2,A ,fit\n3,B,held\n")
    assert splits(project, test={"where": {"part": "held"}})["test"] == [1, 3]
    assert all(splits(project, seed, test="50%", group="patient")["test"] in ([0, 2], [1, 3]) for seed in range(6))
    with pytest.raises(Mistake, match=r"table.csv:5  column 'patient' holds 'B'"):
        splits(project, test={"where": {"patient": "b"}})


def test_a_run_repeats_its_fold(project):
    run = project.train(project.classifier(), "data.table.folds=4", "data.table.fold=1", "data.table.stratify=kind")
    saved = yaml.safe_load((run / "config.yaml").read_text())["data"]["table"]
    assert (saved["folds"], saved["fold"], "validation" in saved) == (4, 1, False)
    scores = project.scores(run, "validation")
    assert scores["rows"] == 20
    assert np.isclose(scores["loss"], project.scores(project.train(run / "config.yaml"), "validation")["loss"])


def test_overlapping_windows_never_put_held_out_text_in_training(project):
    for name in "ab":
        project.write(f"{name}.txt", " ".join(f"{name}{i}" for i in range(40)))
    windows = {"train": "?.txt", "format": "windows", "unit": "words", "size": 5, "stride": 2}
    for held_out in {"test": "10%"}, {"folds": 3}:
        with pytest.raises(Mistake, match="rows overlap"):
            splits(project, **windows, **held_out)
    assert len(splits(project, **windows, test="50%", group="file")["train"]) == 18
    found = splits(project, **windows, test={"rows": ["5:8", "17"]})
    assert found["train"] == [0, 1, 2, *range(10, 15), *range(18, 36)]  # the second file starts at 18


def test_a_group_is_one_however_its_number_is_spelt(project):
    project.write("table.csv", "id,patient\n" + "".join(f"{i},{i // 2}{'.0' * (i % 2)}\n" for i in range(40)))
    found = splits(project, test="50%", group="patient")
    assert not {row // 2 for row in found["train"]} & {row // 2 for row in found["test"]}


@pytest.mark.parametrize("each", [2, 3])
def test_small_classes_get_their_share_of_every_stratified_split(project, each):
    kinds = [f"rare{i // each}" for i in range(120)] + ["only"] + ["common"] * 879
    project.write("table.csv", "id,kind\n" + "".join(f"{i},{kind}\n" for i, kind in enumerate(kinds)))
    found = splits(project, test="20%", validation="10%", stratify="kind")
    assert {kinds[row] for row in found["train"]} == set(kinds)
    folds = [splits(project, folds=5, fold=fold, stratify="kind")["validation"] for fold in range(5)]
    for rows in found["test"], found["validation"], *folds:
        assert sum(row < 120 for row in rows) == pytest.approx(0.12 * len(rows), abs=2)
