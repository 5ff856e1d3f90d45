"""The triplet loss and retrieval metrics, against loops and scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score
from torch.nn.functional import cosine_similarity, softplus

from streamrun.components import retrieval
from streamrun.components.retrieval import RankK, RetrievalMAP, Triplet
from streamrun.graph import MISSING, UNKNOWN
from tests.support import ROOT

DISTANCES = {"euclidean": torch.dist, "cosine": lambda a, b: 1 - cosine_similarity(a, b, 0)}


def scored(metric, *inputs):
    return metric.finish(*metric(*inputs).items)


@pytest.mark.parametrize("margin", [0.3, "soft"])
@pytest.mark.parametrize("distance", DISTANCES)
def test_the_triplet_loss_and_its_gradient_equal_a_loop(distance, margin):
    x = torch.randn(10, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    ids = [0, 1, 0, 2, 1, 1, MISSING, MISSING, 0, UNKNOWN]
    terms = []
    for anchor in (0, 1, 2, 4, 5, 8):
        others = [(DISTANCES[distance](x[anchor], x[row]), ids[row]) for row in range(10) if ids[row] >= 0]
        gap = max(d for d, i in others if i == ids[anchor]) - min(d for d, i in others if i != ids[anchor])
        terms.append(softplus(gap) if margin == "soft" else (gap + margin).relu())
    total, count = Triplet(margin=margin, distance=distance)(x, torch.tensor(ids))
    assert count == 6
    torch.testing.assert_close(total, sum(terms))
    torch.testing.assert_close(torch.autograd.grad(total, x), torch.autograd.grad(sum(terms), x))


@pytest.mark.parametrize("ids", [[0], [0, 0, 0], [0, 1, 2], [0, 0, 1]])
def test_equal_rows_and_batches_without_triplets_have_a_finite_gradient(ids):
    x = torch.ones(len(ids), 3, requires_grad=True)
    total, count = Triplet()(x, torch.tensor(ids))
    assert count == (2 if ids == [0, 0, 1] else 0) and torch.autograd.grad(total, x)[0].isfinite().all()


@pytest.mark.parametrize("with_gallery", [False, True])
@pytest.mark.parametrize("distance", DISTANCES)
def test_retrieval_equals_scikit_learn(monkeypatch, distance, with_gallery):
    monkeypatch.setattr(retrieval, "PAIRS_AT_ONCE", 200)
    random = np.random.default_rng(0)
    x, ids, cameras = torch.tensor(random.normal(size=(40, 3))), random.integers(0, 12, 40), random.integers(0, 3, 40)
    ids[:2], asks = MISSING, random.random(40) < 0.4
    precisions, firsts = [], []
    for query in np.flatnonzero((ids >= 0) & (asks | (not with_gallery))):
        searched = (ids >= 0) & (np.arange(40) != query)
        if with_gallery:
            searched &= ~asks & ~((ids == ids[query]) & (cameras == cameras[query]))
        right = ids[searched] == ids[query]
        if right.any():
            distances = np.array([DISTANCES[distance](x[query], row) for row in x[searched]])
            precisions.append(average_precision_score(right, -distances))
            firsts.append(right[distances.argsort()].argmax())
    inputs = [x, *map(torch.tensor, [ids, asks, cameras] if with_gallery else [ids])]
    assert scored(RetrievalMAP(distance=distance), *inputs) == pytest.approx(np.mean(precisions))
    for k in (1, 5):
        assert scored(RankK(k=k, distance=distance), *inputs) == pytest.approx(np.mean(np.less(firsts, k)))


def test_a_collapsed_embedding_gains_nothing_from_sorted_rows():
    inputs = torch.ones(6, 2), torch.tensor([0, 0, 0, 1, 1, 1])
    assert (scored(RankK(), *inputs), scored(RetrievalMAP(), *inputs)) == (0, pytest.approx(0.4))
    assert scored(RankK(), torch.ones(2, 2), torch.tensor([0, 1])) is None


def test_identities_that_training_never_saw_are_told_apart(project):
    project.write("train.csv", "x,who\n" + "".join(f"{row % 2},{'ab'[row % 2]}\n" for row in range(8)))
    project.write("test.csv", "x,who\n0,c\n10,d\n1,c\n11,d\n30,c\n5,\n")
    config = """\
        data: {people: {train: train.csv, test: test.csv}}
        pipeline:
          place: {type: tabular, inputs: {numeric: [x]}}
          embedding: {type: mlp, inputs: place, size: 2}
          person: {type: identities, inputs: who}
          loss: {type: triplet, inputs: [embedding, person]}
          first: {type: rank_k, inputs: [place, person]}
        training: {epochs: 1, batch_size: 4, balance: who, rows_per_class: 2}
    """
    assert project.scores(project.train(project.write("c.yaml", config)))["first"] == pytest.approx(0.8)


def test_metric_learning_on_digits_beats_the_pixels(project):
    baseline = "pipeline.of_pixels={type: retrieval_map, inputs: [flat, identity]}"
    scores = project.scores(project.train(ROOT / "configs/metric_learning.yaml", "training.epochs=5", baseline))
    assert scores["of_pixels"] < 0.7 and scores["map"] > 0.88 and scores["rank_1"] > 0.95
