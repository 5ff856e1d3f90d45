"""The convnet, augmentation and fusion, against plain torch."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from streamrun.components.augmentation import Augment
from streamrun.components.models.convnet import Convnet
from streamrun.components.models.fusion import Attend, Bilinear, Combine, Relation
from streamrun.graph import MISSING, Mistake, Padded, Spec
from streamrun.jobs.build import prepare
from tests.support import ROOT, read_csv

close = torch.testing.assert_close


def floats(*shape):
    return Spec("float", shape)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_convnet_can_be_lenet5():
    ours = Convnet(
        floats(1, 32, 32),
        channels=[6, 16, 120],
        kernel=5,
        padding=0,
        pool=[2, 2, 1],
        pool_mode="mean",
        activation="tanh",
    )
    plain = nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Conv2d(16, 120, 5), nn.Tanh()),
    )
    plain.load_state_dict(dict(zip(plain.state_dict(), ours.state_dict().values(), strict=True)))
    x = torch.rand(3, 1, 32, 32)
    close(ours(x), plain(x))


@given(st.integers(26, 33), st.integers(26, 33), st.integers(1, 2), st.integers(0, 1))
def test_the_convnets_shortcuts_change_neither_values_nor_gradients(height, width, stride, padding):
    ours = Convnet(floats(1, height, width), channels=[4, 4], stride=[stride, 1], padding=padding)
    plain = nn.Sequential(
        *(nn.Conv2d(1, 4, 3, stride, padding), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 4, 3, 1, padding), nn.ReLU(), nn.MaxPool2d(2)),
    )
    plain.load_state_dict(dict(zip(plain.state_dict(), ours.state_dict().values(), strict=True)))
    x = torch.randn(3, 1, height, width)
    found, expected = ours(x), plain(x)
    assert found.is_contiguous(memory_format=torch.channels_last)
    close(found, expected)
    with torch.no_grad():
        close(ours(x), expected)
    found_gradients = torch.autograd.grad(found.square().mean(), list(ours.parameters()))
    expected_gradients = torch.autograd.grad(expected.square().mean(), list(plain.parameters()))
    close(found_gradients, expected_gradients)


def test_too_many_stages_are_refused():
    with pytest.raises(Mistake, match="stage 4 leaves nothing"):
        Convnet(floats(1, 9, 9), channels=[4] * 4)


@given(st.integers(3, 9), st.integers(3, 9), st.integers(0, 2), st.integers(0, 2))
def test_flips_shifts_and_crops_move_whole_pixels_and_their_labels(height, width, shift, cut):
    labels = torch.arange(1, height * width + 1).view(height, width)
    crop = [height - cut, width - 1]
    augment = Augment(floats(1, height, width), flip=0.5, flip_vertical=0.5, shift=shift, crop=crop)
    padded = nn.functional.pad(labels, [shift] * 4)
    windows = padded.unfold(0, crop[0], 1).unfold(1, crop[1], 1).flatten(0, 1)
    allowed = torch.cat([windows, windows.flip(1), windows.flip(2), windows.flip(1, 2)])
    moved = augment(labels.float().expand(40, 1, -1, -1), labels.expand(40, -1, -1))
    assert (moved.images == allowed).all((2, 3)).any(1).all()
    assert len(moved.images.unique(dim=0)) > 3
    close(moved.labels, moved.images[:, 0].long().where(moved.images[:, 0] > 0, MISSING))
    centre = labels[cut // 2 : cut // 2 + crop[0], : width - 1]
    close(augment.eval()(labels.float()[None, None])[0, 0], centre.float())


@pytest.mark.parametrize(("rotate", "scale"), [(30, 0), (0, 0.25)])
def test_a_warp_spans_its_range_on_an_image_that_is_not_square(rotate, scale):
    dots = torch.zeros(300, 1, 41, 61)
    dots[..., 19:22, 44:47] = 1  # 15 pixels right of the centre
    with torch.autocast("cpu", torch.bfloat16):
        moved = Augment(floats(1, 41, 61), rotate=rotate, scale=scale)(dots)[:, 0]
    moved /= moved.sum((1, 2), keepdim=True)
    place = torch.complex(moved.sum(1) @ (torch.arange(61.0) - 30), moved.sum(2) @ (torch.arange(41.0) - 20))
    close(torch.stack(place.angle().rad2deg().aminmax()), torch.tensor([-1.0, 1]) * rotate, atol=1.5, rtol=0)
    close(torch.stack(place.abs().aminmax()), 15 * torch.tensor([1.0 - scale, 1 + scale]), atol=0.3, rtol=0)


DIGITS = """\
seed: 1
data:
  digits: {train: "builtin:digits", validation: 10%}
pipeline:
  pixels: {type: image, inputs: image, max_value: 16}
  moved: {type: augment, inputs: pixels, shift: 1, rotate: 10}
  flat: {type: flatten, inputs: moved}
  target: {type: labels, inputs: digit}
  logits: {type: mlp, inputs: flat, size: target}
  loss: {type: cross_entropy, inputs: [logits, target]}
training: {epochs: 2, optimizer: {type: sgd, lr: 1e-30}}
"""


def test_draws_differ_between_epochs_repeat_with_the_seed_and_leave_validation_alone(project):
    def losses(run):
        return [round(float(row["loss"]), 5) for row in read_csv(run / "metrics.csv")]

    config = project.write("config.yaml", DIGITS)
    train_1, validation_1, train_2, validation_2 = first = losses(project.train(config))
    assert train_1 != train_2 and validation_1 == validation_2
    assert losses(project.train(config)) == first
    assert losses(project.train(config, "pipeline.flat.inputs=pixels", "pipeline.moved=null"))[1] == validation_1


def test_combine_repeats_a_vector_along_a_sequence():
    steps, vector = torch.randn(3, 3, 4), torch.randn(3, 4)
    close(Combine([floats(None, 4), floats(4)], mode="product")([steps, vector]), steps * vector[:, None])
    close(Combine([floats(4)] * 3)([vector] * 3), 3 * vector)
    with pytest.raises(Mistake, match="Set 'size'"):
        Combine([floats(4), floats(1)])


def root_and_norm(x):
    return nn.functional.normalize(x.sign() * x.abs().sqrt())


def test_bilinear_pooling_equals_the_full_outer_product():
    a, b = 10 * torch.randn(3, 5), 10 * torch.randn(3, 4)
    compact = Bilinear(floats(5), floats(4), size=7, mode="compact")
    expected = torch.zeros(3, 7)
    for i, j in itertools.product(range(5), range(4)):
        place = (compact.a.places[i] + compact.b.places[j]) % 7
        expected[:, place] += compact.a.signs[i] * compact.b.signs[j] * a[:, i] * b[:, j]
    close(compact(a, b), root_and_norm(expected), atol=1e-3, rtol=0)

    factorized = Bilinear(floats(5), floats(4), size=7, mode="factorized", factors=3)
    u, v = (torch.cat([layer.weight, layer.bias[:, None]], 1).view(7, 3, -1) for layer in (factorized.a, factorized.b))
    a1, b1 = (nn.functional.pad(x, (0, 1), value=1) for x in (a, b))
    expected = torch.einsum("ri,oij,rj->ro", a1, u.mT @ v, b1)
    close(factorized(a, b), root_and_norm(expected), atol=1e-3, rtol=0)
    zeros = torch.zeros(3, 5, requires_grad=True)
    assert torch.autograd.grad(compact(zeros, b).sum(), zeros)[0].isfinite().all()


def test_attention_over_maps_equals_that_over_their_places_as_a_padded_sequence():
    maps, query = torch.randn(2, 4, 2, 3), torch.randn(2, 5)
    attend = Attend(floats(4, 2, 3), floats(5), hidden=8, heads=2)
    glimpses, weights = attend(maps, query)
    close(weights.sum((2, 3)), torch.ones(2, 2))
    close(glimpses, torch.einsum("rkhw,rchw->rkc", weights, maps).flatten(1))
    steps = torch.cat([maps.flatten(2).mT, torch.randn(2, 3, 4)], 1)
    close(attend(Padded(steps, torch.tensor([6, 6])), query).glimpses, glimpses)
    assert not torch.allclose(attend(maps, -query).weights, weights)


def test_a_relation_network_equals_an_mlp_on_each_pair():
    steps, query = torch.randn(2, 4, 3), torch.randn(2, 5)
    relation = Relation(floats(None, 3), floats(5), hidden=[6, 7])
    weight = torch.cat([relation.first.weight, relation.second.weight, relation.query.weight], 1)
    found = relation(Padded(steps, torch.tensor([4, 2])), query)
    for row, length in enumerate([4, 2]):
        pairs = torch.stack(
            [torch.cat([a, b, query[row]]) for a, b in itertools.product(steps[row, :length], repeat=2)]
        )
        close(found[row], relation.layers[0]((pairs @ weight.T + relation.first.bias).relu()).relu().mean(0))


FUSIONS = sorted(str(path.relative_to(ROOT / "configs")) for path in ROOT.glob("configs/easy_vqa_fusions/*.yaml"))


@pytest.mark.parametrize("name", ["easy_vqa.yaml", *FUSIONS])
def test_a_vqa_config_trains_and_can_be_captured(project, name):
    rows = [f'["is it {asked}?", "{"yes" if asked == n % 2 else "no"}", {n}]' for n in range(20) for asked in (0, 1)]
    project.write("questions.json", f"[{', '.join(rows)}]")
    (project.path / "images").mkdir()
    for number in range(20):
        Image.new("RGB", (64, 64), ("red", "blue")[number % 2]).save(f"images/{number}.png")
    overrides = ["data.easy_vqa.train=questions.json", "data.easy_vqa.test=null", "training.epochs=1"]
    run = project.train(ROOT / "configs" / name, *overrides)
    assert len(read_csv(run / "exports/predictions.validation.csv")) == 4
    nodes = prepare(run / "config.yaml").graph.nodes.values()
    assert not [node.capture_blocker for node in nodes if node.capture_blocker]


@pytest.mark.parametrize(("name", "data", "at_least"), [("mnist_lenet5", "mnist", 0.7), ("easy_vqa", "easy_vqa", 0.3)])
def test_a_config_learns_from_the_real_files(project, shared, name, data, at_least):
    overrides = [f"parameters.data_dir={shared}/data", "training.steps=40", f"data.{data}.test=null"]
    assert project.scores(project.train(ROOT / f"configs/{name}.yaml", *overrides), "validation")["accuracy"] > at_least
