import contextlib
import itertools

import pytest
import sacrebleu
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.overrides import BaseTorchFunctionMode

from streamrun.components.models.decoder import Decoder
from streamrun.components.models.embedding import Spelling
from streamrun.components.models.generate import Generate
from streamrun.components.models.layers import Dropout
from streamrun.components.models.pooling import Pool
from streamrun.components.models.recurrent import RNN
from streamrun.components.models.transformer import Transformer
from streamrun.graph import Padded, Spec
from tests.support import read_csv

STEPS, VECTOR = Spec("float", (None, 8)), Spec("float", (3,))
TARGET = Spec("int", (None,), ("<unk>", "</s>", "a", "b", "c"))


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        yield torch.manual_seed(0)


@pytest.fixture(params=[contextlib.nullcontext, BaseTorchFunctionMode], ids=["cpu", "as on a gpu"])
def either_path(request):
    with request.param():
        yield


def batch(*lengths):
    return Padded(torch.randn(len(lengths), max(lengths), 8, requires_grad=True), torch.tensor(lengths))


def assert_same_with_gradient(found, expected, x):
    found, expected = found[x.mask], expected[x.mask]
    seed = torch.randn_like(found)
    gradients = (torch.autograd.grad(result, x.values, seed)[0] for result in (found, expected))
    torch.testing.assert_close((found, next(gradients)), (expected, next(gradients)), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("cell", "kind"), [("lstm", nn.LSTM), ("gru", nn.GRU), ("tanh", nn.RNN)])
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("started", [False, True])
def test_rnn_equals_torchs_packed_layers(either_path, cell, kind, directions, started):
    ours = RNN(STEPS, VECTOR if started else None, size=5, cell=cell, layers=2, bidirectional=directions == 2)
    theirs = kind(8, 5, 2, batch_first=True, bidirectional=directions == 2)
    weights = {}
    for index, layer in enumerate(ours.layers):
        depth, is_reverse = divmod(index, directions)
        suffix = f"_l{depth}_reverse" if is_reverse else f"_l{depth}"
        for name, weight in layer.state_dict().items():
            weights[name.removesuffix("_l0") + suffix] = weight
    theirs.load_state_dict(weights)
    x, initial = batch(3, 14, 1, 5), torch.randn(4, 3)
    first = ours.bridge(initial).tanh() if started else torch.zeros(4, 10 * directions)
    first = first.view(4, -1, 5).transpose(0, 1).contiguous()
    packed = pack_padded_sequence(x.values, x.lengths, True, enforce_sorted=False)
    states, last = theirs(packed, (first, torch.zeros_like(first)) if cell == "lstm" else first)
    found = ours(x, initial)
    assert_same_with_gradient(found.states.values, pad_packed_sequence(states, True)[0], x)
    torch.testing.assert_close(found.final, torch.cat([*(last[0] if cell == "lstm" else last)[-directions:]], 1))


@given(st.lists(st.integers(0, 9), min_size=1, max_size=9))
def test_lanes_give_the_states_and_weight_gradients_of_padded_rows(lengths):
    model, x, results = RNN(STEPS, None, size=4, bidirectional=True), batch(*lengths, 2), []
    for path in (contextlib.nullcontext, BaseTorchFunctionMode):
        with path():
            states = model(x).states.values[x.mask]
        results.append([states, *torch.autograd.grad(states.sin().sum(), [*model.parameters()])])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 1e-12])
def test_transformer_equals_torchs_encoder(either_path, causal, dropout):
    ours = Transformer(STEPS, heads=2, causal=causal, positions="sinusoidal", activation="gelu", dropout=dropout)
    layer = nn.TransformerEncoderLayer(8, 2, 32, 0.0, "gelu", batch_first=True, norm_first=True)
    theirs = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), enable_nested_tensor=False)
    theirs.load_state_dict(ours.state_dict())
    x = batch(3, 7, 1, 5)
    angles = torch.arange(7)[:, None] / 10_000 ** (torch.arange(0, 8, 2) / 8)
    waves = torch.stack([angles.sin(), angles.cos()], 2).flatten(1)
    future = torch.ones(7, 7, dtype=torch.bool).triu(1) if causal else None
    assert_same_with_gradient(ours(x).values, theirs(x.values * 8**0.5 + waves, future, ~x.mask), x)


def test_rotary_positions_tell_order_and_a_causal_step_never_sees_a_later_one():
    model, x = Transformer(STEPS, layers=1, heads=2, causal=True), batch(4)
    before, after = (model(Padded(x.values[:, order], x.lengths)).values[0] for order in ([0, 1, 2, 3], [0, 2, 1, 3]))
    torch.testing.assert_close(before[0], after[0])
    assert not torch.allclose(before[3], after[3], atol=1e-4)


def test_pool_equals_the_plain_reduction_of_each_row():
    x = batch(3, 5, 0)
    plain = {"mean": torch.mean, "sum": torch.sum, "max": torch.amax}
    plain |= {"first": lambda row, _: row[0], "last": lambda row, _: row[-1]}
    for mode, reduce in plain.items():
        expected = [reduce(x.values[0, :3], 0), reduce(x.values[1], 0), torch.zeros(8)]
        torch.testing.assert_close(Pool(STEPS, mode=mode)(x), torch.stack(expected))
    pool, row = Pool(STEPS, mode="attention", heads=2), x.values[0, :3]
    torch.testing.assert_close(pool(x)[0], (pool.scorer(row).softmax(0).T @ row).flatten())


def test_spelling_is_a_convolution_and_a_maximum(either_path):
    model = Spelling(TARGET, size=6, embedding_size=4)
    letters = Padded(torch.randint(5, (2, 6, 7)), torch.tensor([6, 1]))
    filters = model.filters.weight.view(6, 3, 4).mT
    vectors = model.embedding(letters.values[letters.mask]).mT
    expected = torch.conv1d(vectors, filters, model.filters.bias, padding=1).relu().amax(2)
    torch.testing.assert_close(model(letters).values[letters.mask], expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: RNN(STEPS, None, size=4, layers=2, bidirectional=True, learn_initial=True),
        lambda: Transformer(STEPS, heads=2),
        lambda: Transformer(STEPS, heads=2, dropout=1e-12),
        lambda: Pool(STEPS, mode="attention", heads=2),
    ],
)
def test_a_row_is_the_same_alone_and_an_empty_one_keeps_gradients_finite(either_path, make):
    def rows(x):
        result = model(x)
        result = getattr(result, "states", result)
        return result.values[result.mask] if isinstance(result, Padded) else result

    model, x = make(), batch(2, 0, 9)
    alone = [rows(Padded(x.values[[row], : max(1, length)], x.lengths[[row]])) for row, length in enumerate(x.lengths)]
    together = rows(x)
    torch.testing.assert_close(together, torch.cat(alone))
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(together.sum(), [*model.parameters()]))


def test_dropout_drops_its_share_and_follows_torchs_seed():
    dropout, ones = Dropout(0.3), torch.ones(301, 333)
    first, second = dropout(ones), dropout(ones)
    assert (first == 0).float().mean() == pytest.approx(0.3, abs=0.005)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.7], abs=1e-4)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.09, abs=0.005)
    torch.manual_seed(0)
    assert torch.equal(dropout(ones), first) and dropout.eval()(ones) is ones


def sharp_decoder(cell, attends):
    decoder = Decoder(TARGET, STEPS if attends else None, VECTOR, size=6, cell=cell, layers=2, tied=attends).eval()
    for weight in decoder.parameters():
        nn.init.normal_(weight, std=0.8)
    return decoder


@pytest.mark.parametrize(
    ("cell", "attends", "penalty"), [("lstm", True, 1.0), ("gru", True, 0.0), ("lstm", False, 2.0)]
)
def test_a_beam_that_holds_every_text_finds_what_brute_force_does(cell, attends, penalty):
    decoder, source, initial = sharp_decoder(cell, attends), batch(4, 1, 0, 3, 2, 4), torch.randn(6, 3)
    texts = [[*words, 1][:3] for count in range(4) for words in itertools.product([2, 3, 4], repeat=count)]
    scores = []
    for text in texts:
        target = Padded(torch.tensor([text] * 6), torch.full((6,), len(text)))
        logits = decoder(target, source if attends else None, initial).values
        scores.append(logits.log_softmax(2).gather(2, target.values[..., None]).sum((1, 2)) / len(text) ** penalty)
    expected = [[token for token in texts[best] if token != 1] for best in torch.stack(scores).argmax(0)]
    search = Generate(
        STEPS if attends else None, VECTOR, decoder=decoder, beam=40, max_length=3, length_penalty=penalty
    )
    found = search(source if attends else None, initial)
    assert [row[:length].tolist() for row, length in zip(*found, strict=True)] == expected


def test_a_beam_of_one_takes_the_likeliest_token_at_each_step():
    decoder, source, initial = sharp_decoder("gru", True), batch(4, 1, 3, 2), torch.randn(4, 3)
    found = Generate(STEPS, VECTOR, decoder=decoder, max_length=6)(source, initial)
    likeliest = decoder(found, source, initial).values[..., 1:].argmax(2) + 1
    assert found.mask.any() and torch.equal(likeliest[found.mask], found.values[found.mask])


TRANSLATION = """
seed: 1
data: {pairs: {train: train.csv, test: test.csv}}
pipeline:
  words: {type: tokens, inputs: source}
  embedded: {type: embedding, inputs: words, size: 16}
  states: {type: rnn, inputs: embedded, size: 16, bidirectional: true}
  target: {type: tokens, inputs: wanted, end: true}
  logits: {type: decoder, inputs: [target, states, states.final], size: 32}
  loss: {type: cross_entropy, inputs: [logits, target]}
  written: {type: generate, inputs: [states, states.final], decoder: logits, beam: 2, max_length: 9}
  reference: {type: tokens, inputs: wanted, unit: bytes}
  bleu: {type: bleu, inputs: [written, reference]}
  out: {type: export, inputs: [wanted, written]}
training: {epochs: 60, optimizer: {lr: 0.02}, device: cpu}
"""


@pytest.fixture
def translation(project):
    project.write("train.csv", "source,wanted\ntea,J'aime le thé vert.\ncat,Où est-il le chat?\n")
    project.write("test.csv", "source,wanted\ntea,J'aime le thé noir.\ncat,Où est-il le chat ?\ncat,\n")
    return project.write("config.yaml", TRANSLATION)


def test_a_translator_is_scored_by_sacrebleu_on_the_exact_references_and_runs_on_new_rows(project, translation):
    run = project.train(translation)
    rows = read_csv(run / "exports/out.test.csv")
    assert [row["written"] for row in rows] == ["J'aime le thé vert.", "Où est-il le chat?", "Où est-il le chat?"]
    expected = sacrebleu.corpus_bleu([row["written"] for row in rows[:2]], [[row["wanted"] for row in rows[:2]]]).score
    assert 0 < expected < 100
    for size in (1, 3):
        assert project.scores(run, "test", f"training.scoring_batch_size={size}")["bleu"] == pytest.approx(expected)
    project.write("new.csv", "source\ncat\n")
    (row,) = project.streams(run, "written", "pipeline.written.beam=5", "--data", "new.csv")
    assert row["written"] == "Où est-il le chat?"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("pipeline.bleu.inputs=[written, target]", "needs each reference exactly as it is written"),
        ("pipeline.target.end=false", "should be tokens with 'end: true'"),
        ("pipeline.written.inputs=states", "needs the inputs that its decoder has"),
        ("pipeline.written.decoder=states", "should name a component of the type decoder"),
    ],
)
def test_a_miswired_translator_is_refused(project, translation, override, message):
    assert message in project.refused("validate", translation, override)
