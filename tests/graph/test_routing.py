"""Several data sets and masks: each component gets its own rows."""

import copy
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from streamrun.engine.distributed import Distributed
from streamrun.engine.fast.eligibility import known_blocker
from streamrun.jobs.assemble import assemble
from streamrun.jobs.build import prepare
from streamrun.rundir import checkpoints
from tests.support import ROOT, read_csv, table_text

TWO_TASKS = """\
seed: 1
data:
  big: {train: big.csv, validation: big.csv}
  small: {train: small.csv, validation: small.csv, test: small.csv}
pipeline:
  features: {type: tabular, inputs: {numeric: [a, b]}}
  shared: {type: mlp, inputs: features, size: 4}
  sign: {type: labels, inputs: kind, only: big}
  sign_head: {type: mlp, inputs: shared, size: sign, only: big}
  sign_loss: {type: cross_entropy, inputs: [sign_head, sign]}
  shade: {type: labels, inputs: colour, only: small}
  shade_head: {type: mlp, inputs: shared, size: shade, only: small}
  shade_loss: {type: cross_entropy, inputs: [shade_head, shade]}
training:
  epochs: 1
  batch_size: {big: 6, small: 2}
  device: cpu
  optimizer: {type: adam, lr: 1e-2}
"""


@pytest.fixture
def two_tasks(project):
    project.write("big.csv", table_text(100).replace("colour", "hue"))
    project.write("small.csv", table_text(10, seed=1).replace("kind", "sort"))
    return project.write("c.yaml", TWO_TASKS)


def added(*components):
    return [f"pipeline.{component}" for component in components]


def trainer_of(config, *overrides):
    return assemble(prepare(config, overrides), Distributed()).trainer


def take_step(trainer, *batches):
    return trainer.train_step(batches)


def test_quotas_hold_in_every_batch_repeats_are_reported_and_validation_sees_each_row_once(project, two_tasks):
    assert trainer_of(two_tasks).sampler.epoch(0).counts.tolist() == [[6, 2]] * 17
    run = project.train(two_tasks)
    assert "An epoch goes through 'small' 3.40 times (34 rows of 10)." in (run / "run.log").read_text()
    rows = project.streams(run, "sign,sign_head,shade_head", "--split", "validation")
    assert [(row["dataset"], row["row"]) for row in rows] == [
        *(("big", row) for row in range(100)),
        *(("small", row) for row in range(10)),
    ]
    assert all(
        (row["sign_head"] is None, row["shade_head"] is None) == (i >= 100, i < 100) for i, row in enumerate(rows)
    )
    expected = cross_entropy(*(torch.tensor([row[key] for row in rows[:100]]) for key in ("sign_head", "sign")))
    scores = project.scores(run, "validation")
    assert scores["rows"] == 110 and scores["sign_loss"] == pytest.approx(expected.item(), abs=1e-6)


def test_a_data_set_without_a_split_leaves_its_scores_empty(project, two_tasks):
    scores = project.scores(project.train(two_tasks))
    assert scores["rows"] == 10 and scores["sign_loss"] is None and scores["shade_loss"] > 0


def test_a_head_without_rows_stands_still_and_is_logged_as_empty(project, two_tasks):
    overrides = ["training.mix=in_turn", "training.optimizer.weight_decay=0.1", "training.log_every=1"]
    trainer = trainer_of(two_tasks, *overrides)
    epoch, optimizer = trainer.sampler.epoch(0), trainer.optimizers[0]
    take_step(trainer, epoch[1])
    head = trainer.graph.nodes["shade_head"].weights
    before = copy.deepcopy([head, [optimizer.state[weight] for weight in head]])
    assert list(take_step(trainer, epoch[0])) == ["sign_loss"]
    torch.testing.assert_close([head, [optimizer.state[weight] for weight in head]], before, rtol=0, atol=0)
    first, second, *_ = read_csv(project.train(two_tasks, *overrides) / "steps.csv")
    assert (first["shade_loss"], second["sign_loss"]) == ("", "") and float(first["sign_loss"]) > 0


def test_a_masked_loss_is_the_mean_over_its_own_rows(project):
    project.write("t.csv", "x,y,use\n1,1,no\n1,5,no\n3,2,yes\n1,9,\n")
    config = """\
        data: {t: {train: t.csv}}
        pipeline:
          used: {type: mask, inputs: use, values: yes}
          unused: {type: mask, inputs: use, values: yes, invert: true}
          estimate: {type: numbers, inputs: x, standardize: false}
          target: {type: numbers, inputs: y, standardize: false}
          loss: {type: mse, inputs: [estimate, target], when: used}
          other: {type: mse, inputs: [estimate, target], when: unused}
          weights: {type: mlp, inputs: estimate, size: 1}
          trained: {type: mse, inputs: [weights, target]}
    """
    scores = project.scores(project.train(project.write("c.yaml", config), "data.t.test=t.csv"))
    assert (scores["loss"], scores["other"]) == (1.0, 8.0)


@settings(max_examples=20)
@given(
    sizes=st.tuples(*[st.integers(3, 9)] * 3),
    quotas=st.tuples(*[st.integers(1, 4)] * 3),
    mode=st.sampled_from(["together", "in_turn", "drawn"]),
    accumulate=st.integers(1, 2),
    heads=st.lists(
        st.tuples(
            st.sets(st.integers(0, 2), min_size=1),
            st.sampled_from([None, "from_column", "from_model", "from_both"]),
            st.booleans(),
            st.sampled_from([1.0, 0.3, "learned"]),
        ),
        min_size=1,
        max_size=3,
    ),
)
def test_losses_and_gradients_equal_those_of_a_loop_that_indexes_rows_by_hand(
    tmp_path_factory, sizes, quotas, mode, accumulate, heads
):
    folder, random, names = tmp_path_factory.mktemp("routing"), np.random.default_rng(sizes), "abc"
    x = torch.tensor(random.normal(size=(sum(sizes), 3)), dtype=torch.float32)
    y, flag = (torch.tensor(random.integers(0, top, len(x))) for top in (3, 2))
    owner = torch.repeat_interleave(torch.tensor(sizes))
    for index, name in enumerate(names):
        np.savez(folder / name, x=x[owner == index], y=y[owner == index], flag=flag[owner == index])
    pipeline = {
        "shared": {"type": "mlp", "inputs": "x", "size": 4},
        "gate": {"type": "reduce", "inputs": "shared", "mode": "sum"},
        "from_column": {"type": "mask", "inputs": "flag", "at_least": 1},
        "from_model": {"type": "mask", "inputs": "gate", "below": 0},
        "from_both": {"type": "mask", "inputs": "gate", "at_least": 0, "when": "from_column"},
    }
    for n, (only, when, early, weight) in enumerate(heads):
        routing = {"only": [names[index] for index in only]} | ({"when": when} if when else {})
        pipeline[f"head{n}"] = {"type": "mlp", "inputs": "shared", "size": 3} | (routing if early else {})
        pipeline[f"loss{n}"] = {"type": "cross_entropy", "inputs": [f"head{n}", "y"], "loss_weight": weight}
        pipeline[f"loss{n}"] |= {} if early else routing
    training = {"batch_size": dict(zip(names, quotas, strict=True)), "mix": mode, "accumulate": accumulate}
    training |= {"optimizer": {"type": "sgd", "lr": 0.5}, "device": "cpu"}
    data = {name: {"train": str(folder / f"{name}.npz")} for name in names}
    trainer = trainer_of({"seed": 1, "data": data, "pipeline": pipeline, "training": training})

    plain, learned = copy.deepcopy(trainer.model), copy.deepcopy(trainer.phases[0].weighting.log_variances)
    optimizer = torch.optim.SGD([*plain.parameters(), *learned.values()], 0.5)
    for epoch in map(trainer.sampler.epoch, range(3)):
        batches = [epoch[index] for index in range(min(accumulate, len(epoch)))]
        rows = np.concatenate([batch.positions for batch in batches])
        shared = plain["shared"](x[rows])
        column, model = flag[rows] == 1, shared.sum(1) < 0
        masks = {None: True, "from_column": column, "from_model": model, "from_both": column & ~model}
        optimizer.zero_grad()
        expected = {}
        for n, (only, when, _, weight) in enumerate(heads):
            if (own := torch.isin(owner[rows], torch.tensor(list(only))) & masks[when]).any():
                loss = cross_entropy(plain[f"head{n}"](shared[own]), y[rows][own])
                expected[f"loss{n}"], s = loss.item(), learned.get(f"loss{n}")
                (weight * loss if s is None else torch.exp(-s) * loss + s / 2).backward(retain_graph=True)
        optimizer.step()
        found = {name: float(loss.total / loss.count) for name, loss in take_step(trainer, *batches).items()}
        assert found == pytest.approx(expected, abs=1e-5)
        torch.testing.assert_close(trainer.model.state_dict(), plain.state_dict(), atol=1e-5, rtol=1e-4)
        torch.testing.assert_close(trainer.phases[0].weighting.log_variances, learned, atol=1e-5, rtol=1e-4)


def test_fixed_quotas_can_be_captured_with_one_layout_and_a_mask_is_named_as_the_obstacle(two_tasks):
    joined = added("answer={type: join, inputs: [sign_head, shade_head]}", "truth={type: join, inputs: [sign, shade]}")
    trainer = trainer_of(two_tasks, *joined, "pipeline.right={type: accuracy, inputs: [answer, truth]}")
    epoch = trainer.sampler.epoch(0)
    assert known_blocker(trainer) is None
    assert len({trainer.train_data.feed(epoch[index]).layout for index in range(len(epoch))}) == 1
    masked = trainer_of(two_tasks, *added("m={type: mask, inputs: a, below: 0}", "sign_loss.when=m"))
    assert "'sign_loss'" in known_blocker(masked)


def test_a_loss_weight_follows_its_schedule_and_stopping_waits_for_it(project, two_tasks):
    ramp = ["pipeline.shade_loss.loss_weight={start: 0, end: 1, epochs: 3}", "training.epochs=5"]
    run = project.train(two_tasks, *ramp, "training.steps=1")
    first = trainer_of(two_tasks).model.state_dict()
    moved = {
        key
        for key, weight in checkpoints.read(run / "checkpoints/last.safetensors")[0].items()
        if not weight.equal(first[key])
    }
    assert {key.partition(".")[0] for key in moved} == {"shared", "sign_head"}
    for waits, epochs in ((True, 3), (False, 1)):
        run = project.train(two_tasks, *ramp, "training.stop_at={sign_loss: 9}", f"training.finish_curriculum={waits}")
        assert [row["split"] for row in read_csv(run / "metrics.csv")].count("train") == epochs


def test_a_run_with_a_moving_mix_and_a_learned_weight_resumes_exactly(project, two_tasks):
    mix = "training.mix={mode: drawn, epoch: shortest, weights: {big: {start: 1, end: 3, steps: 9}, small: 3}}"
    overrides = [mix, "training.balance=kind", "pipeline.sign_loss.loss_weight=learned"]
    runs = [project.train(two_tasks, *overrides, f"training.epochs={epochs}") for epochs in (4, 2)]
    project.run("train", "--resume", runs[1], "training.epochs=4")
    torch.testing.assert_close(
        *(checkpoints.read(run / "checkpoints/last.safetensors")[0] for run in runs), rtol=0, atol=0
    )


def test_a_score_is_broken_down_by_data_set_or_by_column(project, two_tasks):
    parts = added(
        "y={type: numbers, inputs: amount}",
        "e={type: mlp, inputs: shared, size: y}",
        "m={type: mask, inputs: a, below: 0.5}",
        "by_set={type: mse, inputs: [e, y], by: dataset}",
        "by_kind={type: mse, inputs: [e, y], by: kind, when: m}",
    )
    run = project.train(two_tasks, *parts)
    scores, rows = project.scores(run, "validation"), project.streams(run, "e,y,m,kind", "--split", "validation")
    groups = {
        "by_set/small": [row for row in rows if row["dataset"] == "small"],
        "by_kind/yes": [row for row in rows if row["m"] and row["kind"] == "yes"],
        "by_kind/missing": [row for row in rows if row["m"] and row["kind"] is None],
    }
    for key, own in groups.items():
        assert scores[key] == pytest.approx(np.mean([np.subtract(row["e"], row["y"]) ** 2 for row in own]), rel=1e-4)


def test_new_rows_take_the_heads_of_the_data_set_that_they_are_like(project, two_tasks):
    run = project.train(two_tasks, "pipeline.out={type: export, inputs: [kind, colour, sign_head, shade_head]}")
    project.write("new.csv", "a,b\n1,2\n3,4\n")
    assert "--dataset: big, small" in project.refused("export-streams", run, "--data", "new.csv")
    project.run("export-streams", run, "--data", "new.csv", "--dataset", "small", "--output", "out.csv")
    rows = read_csv("out.csv")
    assert [(row["dataset"], row["row"]) for row in rows] == [("small", "0"), ("small", "1")]
    assert all(bool(cell) == ("sign_head" not in key) for row in rows for key, cell in row.items())


TAGGER = """\
seed: 1
data:
  tagged: {train: tagged.jsonl, validation: tagged.jsonl}
  plain: {train: plain.jsonl, validation: plain.jsonl}
pipeline:
  ids: {type: tokens, inputs: words}
  embedded: {type: embedding, inputs: ids, size: 4}
  read: {type: rnn, inputs: embedded, size: 4}
  tag: {type: labels, inputs: tags, only: tagged}
  tag_head: {type: mlp, inputs: read.states, size: tag}
  tag_loss: {type: cross_entropy, inputs: [tag_head, tag]}
  mood: {type: labels, inputs: data.mood, only: plain}
  mood_head: {type: mlp, inputs: read.final, size: mood, only: plain}
  mood_loss: {type: cross_entropy, inputs: [mood_head, mood]}
  is_kept: {type: mask, inputs: kept, values: "1"}
  is_left: {type: mask, inputs: kept, values: "1", invert: true}
  some_ids: {type: tokens, inputs: words, when: is_kept}
  some: {type: embedding, inputs: some_ids, size: 4}
  again: {like: read, inputs: embedded, when: is_left}
  either: {type: join, inputs: [some, again.states]}
  second_head: {type: mlp, inputs: either, size: tag}
  second_loss: {type: cross_entropy, inputs: [second_head, tag]}
training: {epochs: 2, batch_size: {tagged: 2, plain: 2}, device: cpu}
"""


def test_sequences_and_several_outputs_are_routed_and_joined(project):
    tagged = [{"words": list("abc"[:n]), "tags": list("xyx"[:n]), "kept": n % 2} for n in (1, 2, 3, 2)]
    plain = [{"words": list("abcdefgh"[:n]), "mood": "ab"[n % 2], "kept": int(n > 4)} for n in (8, 4, 7, 1)]
    for name, rows in (("tagged", tagged), ("plain", plain)):
        project.write(f"{name}.jsonl", "\n".join(map(json.dumps, rows)))
    run = project.train(project.write("c.yaml", TAGGER))
    streams = "read.states,again.final,read.final,some,either,tag_loss,second_loss"
    rows = project.streams(run, streams, "--split", "validation")
    for row, source in zip(rows, tagged + plain, strict=True):
        assert len(row["either"]) == len(source["words"])
        states = row["read.states"] if "read.states" in row else row["read"]
        np.testing.assert_allclose(row["either"], row["some"] if source["kept"] else states, atol=1e-6)
        assert row["again.final"] == (None if source["kept"] else pytest.approx(row["read.final"], abs=1e-6))
    # A batch that mixes both data sets pads the tags less than the words.
    trainer = trainer_of(run / "config.yaml")
    trainer.model.load_weights(checkpoints.read(run / "checkpoints/best.safetensors")[0])
    batch = trainer.sampler.epoch(0)[0]
    losses = take_step(trainer, batch)
    for name in ("tag_loss", "second_loss"):
        alone = sum(rows[row][name] * len(tagged[row]["tags"]) for row in batch.positions[:2])
        assert float(losses[name].total) == pytest.approx(alone, abs=1e-5)


def test_an_encoder_under_a_predicted_mask_is_exported_on_its_own(project, two_tasks):
    parts = added("m={type: mask, inputs: sign_head, values: yes}", "picked={type: numbers, inputs: a, when: m}")
    run = project.train(two_tasks, *parts)
    scores = project.streams(run, "sign_head", "--split", "validation")
    expected = [row["row"] for row in scores if row["sign_head"][1] > row["sign_head"][0]]
    assert expected and [row["row"] for row in project.streams(run, "picked", "--split", "validation")] == expected


def test_join_names_each_heads_class_and_keeps_each_heads_units(project, two_tasks):
    parts = added(
        "answer={type: join, inputs: [sign_head, shade_head]}",
        "signs={type: decode, inputs: sign_head}",
        "shades={type: decode, inputs: shade_head}",
        "first={type: numbers, inputs: amount, only: big}",
        "second={type: numbers, inputs: a, only: small}",
        "number={type: join, inputs: [first, second]}",
    )
    run = project.train(two_tasks, *parts)
    for row in project.streams(run, "answer,signs,shades,number,amount,a", "--split", "validation"):
        is_big = row["dataset"] == "big"
        assert row["answer"] == row["signs" if is_big else "shades"]
        assert np.ravel(row["number"])[0] == pytest.approx(float(row["amount" if is_big else "a"]), abs=1e-3)


def test_masks_that_overlap_in_a_join_end_the_run(project, two_tasks):
    parts = added(
        "m={type: mask, inputs: a, below: 1}",
        "n={type: mask, inputs: a, at_least: -1}",
        "one={type: mlp, inputs: shared, size: sign, when: m}",
        "two={type: mlp, inputs: shared, size: sign, when: n}",
        "both={type: join, inputs: [one, two]}",
        "sign_loss.inputs=[both, sign]",
    )
    assert "its inputs overlap" in project.run("train", two_tasks, *parts, status=1).stderr


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("pipeline.sign.only=bgi", "no data set is named 'bgi'. Did you mean 'big'?"),
        ("pipeline.sign.only=all", "'small' has no column 'kind'. Set only: [big]."),
        ("pipeline.sign_loss.inputs=[shade_head, sign]", "share no data set"),
        ("pipeline.sign_loss.when=kind", "'kind' is text. 'mask' makes that."),
        ("pipeline.sign.only=[]", "names no data set"),
        ("pipeline.sign.only=[all, big]", "'small' has no column 'kind'"),
        ("pipeline={m: {type: mask, inputs: a, at_least: 99}, sign_loss: {when: m}}", "true for no training row"),
        ("training.batch_size=1e12", "is far more than the 110 training rows"),
        ("training.mix={mode: drawn, weights: {big: 1e-9, small: 1}}", "Set training.limit"),
        ("pipeline.sign_loss.when=shared", "needs true or false for each row"),
        ("pipeline.sign_loss.loss_weight={start: -1, end: 1, steps: 5}", "should stay at 0 or above"),
        ("pipeline.m={type: mask, inputs: kind, values: yess, only: big}", "Did you mean 'yes'?"),
        ("pipeline.m={type: mask, inputs: sign_head, values: yess}", "Did you mean 'yes'?"),
        ("pipeline.m={type: mask, inputs: a}", "needs either 'values', or a range"),
        ("pipeline.m={type: mask, inputs: shared, below: 1}", "needs one value for each row"),
        ("pipeline.j={type: join, inputs: [shared, shared]}", "its inputs overlap"),
        ("pipeline.j={type: join, inputs: [sign_head, shared]}", "needs streams of one kind"),
        ("training.batch_size={big: 1, smal: 1}", "Did you mean 'small'?"),
        ("training.mix.temperature=2", "have no effect where batch_size gives"),
        ("training.remainder=last_pass", "has no effect without 'repeat'"),
        ("training.similar_lengths=true", "training uses no sequence"),
        ("training.balance=knid", "Did you mean 'kind'?"),
        ("training.balance={small: kind}", "'kind' has no rows of 'small'"),
        ("training.balance=shared", "is computed during the step"),
        ("training.sample_by=a", "should hold a weight of 0 or more"),
        ("training={balance: kind, rows_per_class: 4}", "should divide the 6 rows"),
        ("training={balance: sign, rows_per_class: 2}", "needs 3 classes to fill a batch, and 'big' has 2"),
        ("training={batch_size: {small: 11}, drop_last: true}", "'small' has fewer rows than batch_size"),
        ("training.curriculum={by: a, at_most: {start: -9, end: 9, steps: 5}}", "the bound -9 leaves no row of 'big'"),
    ],
)
def test_a_mistake_is_found_before_the_run(project, two_tasks, override, message):
    assert message in project.refused("validate", two_tasks, override)


def test_sampling_and_a_curriculum_read_columns(project, two_tasks):
    table = read_csv("big.csv")
    bounded = trainer_of(
        two_tasks, "training.curriculum={by: a, at_least: {start: 0.8, end: 0, steps: 1}}"
    ).sampler.epoch(0)
    assert min(float(table[row]["a"]) for row in bounded[0].positions[:6]) >= 0.8
    for name in ("hue", "{big: hue}"):
        drawn = trainer_of(two_tasks, f"training.balance={name}").sampler.epoch(0).positions
        counts = np.unique([table[row]["hue"] for row in drawn[drawn < 100]], return_counts=True)[1]
        assert np.ptp(counts) <= 3


@pytest.mark.parametrize("by", ["ids", "words"])
def test_a_curriculum_bounds_the_length_of_a_sequence_and_leaves_the_number_of_steps_alone(project, by):
    for name, key in (("tagged", "tags"), ("plain", "mood")):
        rows = [
            {"words": ["a"] * n, key: ["x"] * n if key == "tags" else "ab"[n % 2], "kept": n % 2} for n in range(1, 9)
        ]
        project.write(f"{name}.jsonl", "\n".join(map(json.dumps, rows)))
    bound = f"training.curriculum={{by: {by}, at_most: {{start: 2, end: 10, epochs: 2}}}}"
    overrides = [bound, "training.similar_lengths=true"]
    assembly = assemble(prepare(config := project.write("c.yaml", TAGGER), overrides), Distributed())
    longest = (assembly.trainer.sampler.epoch(0).positions % 8 + 1).reshape(4, 4).max(1)
    assert (longest <= [2, 3, 4, 5]).all()
    assert read_csv(project.train(config, *overrides) / "metrics.csv")[-1]["step"] == str(assembly.total_steps) == "8"


def test_validate_shows_the_data_sets_and_masks_of_each_stream(project, two_tasks):
    parts = added("m={type: mask, inputs: colour, values: red, invert: true, only: small}", "shade.when=m")
    shown = {line.split()[0]: line for line in project.run("validate", two_tasks, *parts).stdout.splitlines() if line}
    assert "110 / 110 / 10 of big, small" in shown["shared"] and "100 / 100 / 0 of big " in shown["sign_loss"]
    assert "up to 10 / 10 / 10 of small, by m" in shown["shade_loss"] and "int of 2" in shown["shade"]


def test_two_heads_answer_by_the_gate_and_not_by_the_label(project):
    run = project.train(ROOT / "configs/two_heads.yaml", "training.epochs=6")
    rows = project.streams(run, "digit,prediction,seems_low")
    assert len(rows) == 359 and all((int(row["prediction"]) < 5) == row["seems_low"] for row in rows)
    right = np.mean([int(row["prediction"]) == row["digit"] for row in rows])
    assert right > 0.88 and project.scores(run)["accuracy"] == pytest.approx(right)


def test_the_two_tasks_example_reaches_its_scores(project, shared):
    scores = project.scores(project.train(shared / "examples/two_tasks.yaml"))
    assert scores["spam_accuracy"] >= 0.975 and scores["language_accuracy"] >= 0.93


def test_a_learned_loss_weight_is_shown(project):
    run = project.train(project.classifier(), "pipeline.loss.loss_weight=learned", "training.steps=1")
    # The loss starts above 1/2, so Adam's first step raises s by the learning rate, and exp(-0.01) is 0.99.
    assert "Learned loss weights, at the last step: loss 0.9900" in (run / "run.log").read_text()
