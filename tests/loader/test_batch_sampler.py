"""The plan on its own: which rows each batch holds."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamrun.config.training import Training
from streamrun.data.dataset import Rows
from streamrun.loader.batch_sampler import BatchSampler
from streamrun.loader.row_sampler import RowAttributes

SIZES = st.lists(st.integers(1, 60), min_size=2, max_size=4)


def plan_of(sizes, attributes=None, seed=0, **keys):
    """The data sets are named a, b, c and d, and `attributes` are those of the first."""
    rows = {name: Rows(None, np.arange(size)) for name, size in zip("abcd", sizes, strict=False)}
    training = Training(**keys)
    assert not list(training.mistakes(rows))
    return BatchSampler(rows, training, seed, {"a": attributes or RowAttributes()})


def batches_of(plan, number=0):
    epoch = plan.epoch(number)
    assert len(epoch) == plan.length
    return [epoch[index].positions.tolist() for index in range(len(epoch))]


def visits(plan, *epochs):
    """For each data set, how often each row is drawn. It checks that a batch's rows are of the data sets it says."""
    total = np.zeros(plan.starts[-1], int)
    for epoch in map(plan.epoch, epochs):
        owners = np.repeat(np.tile(np.arange(len(plan.names)), len(epoch)), epoch.counts.reshape(-1))
        assert np.array_equal(np.searchsorted(plan.starts, epoch.positions, "right") - 1, owners)
        assert epoch.counts.sum(1).all()
        np.add.at(total, epoch.positions, 1)
    return np.split(total, plan.starts[1:-1])


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [5, 5, 2, 5, 5, 2]),
        ({"remainder": "last_pass"}, [5, 5, 5, 5, 4]),
        ({"drop_last": True}, [5, 5, 5, 5]),
        ({"limit": 4}, [5, 5, 2, 5]),
    ],
)
def test_repeat_puts_the_remainder_where_it_is_asked_to(keys, expected):
    batches = batches_of(plan_of([12], batch_size=5, repeat=2, shuffle=False, **keys))
    assert [len(batch) for batch in batches] == expected
    rows = [row for batch in batches for row in batch]
    assert rows == (list(range(10 if "drop_last" in keys else 12)) * 2)[: len(rows)]


@given(st.integers(1, 60), st.integers(1, 20), st.integers(2, 4), st.booleans(), st.booleans(), st.integers(0, 5))
def test_one_data_set_is_seen_as_often_as_it_is_repeated(size, quota, repeat, shuffle, joined, epoch):
    remainder = "last_pass" if joined else "each_pass"
    plan = plan_of([size], batch_size=quota, repeat=repeat, shuffle=shuffle, remainder=remainder)
    assert (visits(plan, epoch)[0] == repeat).all()
    assert plan.length == (math.ceil(size * repeat / quota) if joined else math.ceil(size / quota) * repeat)


@settings(max_examples=200)
@given(
    SIZES,
    st.integers(4, 12),
    st.sampled_from(["together", "in_turn", "drawn"]),
    st.sampled_from(["longest", "shortest", "once"]),
    st.sampled_from([{}, {"weights": "equal"}, {"temperature": 3}]),
    st.booleans(),
    st.integers(0, 3),
)
def test_every_mix_visits_each_row_as_often_as_it_says(sizes, quota, mode, ends, weighing, shuffle, epoch):
    mix = {"mode": mode, "epoch": ends} | (weighing if mode != "in_turn" else {})
    plan = plan_of(sizes, batch_size=quota, shuffle=shuffle, mix=mix)
    seen, counts = visits(plan, epoch), plan.epoch(epoch).counts
    if mode != "together":
        assert ((counts > 0).sum(1) == 1).all()
    if ends == "once":
        assert all((own == 1).all() for own in seen)
        return
    assert (counts.sum(1) == quota).all()
    if ends == "longest":
        assert all(own.min() >= 1 and np.ptp(own) <= 1 for own in seen)
        assert any(own.sum() < len(own) + 2 * quota for own in seen)
    else:
        assert all(own.sum() < len(own) + quota for own in seen)
        assert any(own.sum() >= len(own) - quota for own in seen)
    # It depends on nothing that was drawn before.
    plan.epoch(epoch + 2)
    assert batches_of(plan, epoch) == batches_of(plan_of(sizes, batch_size=quota, shuffle=shuffle, mix=mix), epoch)


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("mode", ["together", "in_turn", "drawn"])
def test_a_short_epoch_starves_no_row(mode, shuffle):
    mix = {"mode": mode, "epoch": "shortest"} | ({"weights": "equal"} if mode == "drawn" else {})
    plan = plan_of([100, 10], batch_size={"a": 5, "b": 5}, mix=mix, shuffle=shuffle)
    assert [own.tolist() for own in visits(plan, *range(10))] == [[1] * 100, [10] * 10]
    assert (visits(plan_of([100], batch_size=5, limit=2, shuffle=shuffle), *range(10))[0] == 1).all()


@pytest.mark.parametrize(
    ("mix", "quotas"),
    [
        ({}, [28, 3, 1]),
        ({"weights": "equal"}, [11, 11, 10]),
        ({"weights": {"a": 1, "b": 2, "c": 1}}, [8, 16, 8]),
        ({"temperature": 2}, [23, 8, 1]),  # as 30 : 10 : 1
    ],
)
def test_one_number_is_shared_out_whole(mix, quotas):
    assert (plan_of([900, 100, 1], batch_size=32, mix=mix).epoch(0).counts == quotas).all()


def test_data_sets_come_in_turn_or_are_drawn_by_weight():
    turns = plan_of([4, 9], batch_size={"a": 2, "b": 3}, mix={"mode": "in_turn", "epoch": "once"}, shuffle=False)
    assert batches_of(turns) == [[0, 1], [4, 5, 6], [2, 3], [7, 8, 9], [10, 11, 12]]
    drawn = plan_of([100, 100], batch_size=2, mix={"mode": "drawn", "weights": {"a": 1, "b": 3}})
    first, second = (drawn.epoch(number).counts for number in (0, 1))
    assert np.count_nonzero(first, 0).tolist() == [50, 150] and not np.array_equal(first, second)


@pytest.mark.parametrize("length", [{"steps": 10}, {"epochs": 1}])
def test_mixing_weights_follow_their_schedule_step_by_step(length):
    weights = {"a": {"start": 1, "end": 0} | length, "b": {"start": 0, "end": 1} | length}
    plan = plan_of([50, 200], batch_size=10, accumulate=2, mix={"weights": weights})
    assert plan.length == 20
    assert plan.epoch(0).counts[::2].tolist() == [[10 - step, step] for step in range(10)]
    assert (plan.epoch(1).counts == [0, 10]).all()


@given(st.lists(st.sampled_from([0, 0.5, 1, 7]), min_size=1, max_size=50).filter(any), st.integers(0, 9))
def test_weighted_rows_are_drawn_as_often_as_expected(weights, epoch):
    weights = np.array(weights, float)
    seen = visits(plan_of([len(weights)], RowAttributes(weights=weights), batch_size=4), epoch)[0]
    assert seen.sum() == len(weights) and (abs(seen - weights / weights.mean()) < 1).all()


def test_balanced_classes_get_equal_shares_and_every_row_a_turn():
    classes = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [80, 8, 2]))
    plan = plan_of([90], RowAttributes(classes=classes), batch_size=9)
    assert np.bincount(classes, visits(plan, 0)[0]).tolist() == [30, 30, 30]
    assert visits(plan, *range(20))[0].all()


@given(st.lists(st.integers(1, 12), min_size=4, max_size=9), st.integers(1, 4), st.integers(1, 4))
def test_a_batch_holds_p_classes_of_k_rows(sizes, p, k):
    classes = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    plan = plan_of([len(classes)], RowAttributes(classes=classes, rows_per_class=k), batch_size=p * k)
    for batch in batches_of(plan):
        groups = np.reshape(batch, (p, k))
        assert (classes[groups] == classes[groups[:, :1]]).all() and len(set(classes[batch])) == p
        assert all(len(set(group)) == min(k, sizes[classes[group[0]]]) for group in groups)
    seen = visits(plan, 0)[0]
    assert all(np.ptp(seen[classes == label]) <= 1 for label in range(len(sizes)))


def test_rows_per_class_keeps_its_share_of_a_mixed_batch():
    # Four rows of each of five classes make a pass over 'a' twice as long as its ten rows.
    classes = np.arange(10) % 5
    plan = plan_of([10, 10], RowAttributes(classes=classes, rows_per_class=4), batch_size=8)
    for batch in batches_of(plan):
        assert [position < 10 for position in batch] == [True] * 4 + [False] * 4
        assert len(set(classes[batch[:4]])) == 1


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("similar", [False, True])
def test_a_curriculum_holds_at_every_step_and_ends_with_all_rows(weighted, similar):
    lengths = np.random.default_rng(0).permutation(200) // 20 + 1
    attributes = RowAttributes(
        np.ones(200) if weighted else None, difficulty=lengths, lengths=lengths if similar else None
    )
    curriculum = {"by": "words", "at_most": {"start": 2, "end": 10, "steps": 32}}
    plan = plan_of([200], attributes, batch_size=10, curriculum=curriculum, similar_lengths=similar)
    longest = np.array([lengths[batch].max() for epoch in (0, 1) for batch in batches_of(plan, epoch)])
    assert (longest <= 2 + np.arange(40) // 4).all() and longest[16:20].max() == 6
    assert (visits(plan, 2)[0] == 1).all()


def test_similar_lengths_cut_the_padding_and_keep_the_rows():
    lengths = np.random.default_rng(0).integers(1, 100, 5003)
    plan = plan_of([5003], RowAttributes(lengths=lengths), batch_size=16, similar_lengths=True)
    batches = batches_of(plan)
    longest = [lengths[batch].max() for batch in batches]
    assert np.dot(longest, [*map(len, batches)]) < 1.05 * lengths.sum()
    assert abs(np.corrcoef(longest, np.arange(len(longest)) % 50)[0, 1]) < 0.2
    assert (visits(plan, 0)[0] == 1).all() and batches != batches_of(plan, 1)
