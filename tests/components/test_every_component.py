"""Every built-in component passes the public test kit. docs/writing-a-component.md lists the streams to wire to."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from streamrun.components.models.pretrained import Pretrained
from streamrun.engine.fast.tape import TapeRecorder
from streamrun.graph import Gathered
from streamrun.graph.declaration import ENCODER, LOSS, METRIC, MODEL
from streamrun.jobs.build import component_catalog
from streamrun.loader.encoded_split import EncodedSplit
from streamrun.testing import check_component
from streamrun.testing.checks import CHECKS
from streamrun.testing.trial import NAME

CLASSES, STEPS, NUMBERS = ["logits", "target"], ["step_logits", "step_target"], ["estimate", "quantity"]
PAIR, PEOPLE = ["vector", "other_vector"], ["vector", "target"]
UNCAPTURED = {"expect_to_fail": ["capture"]}

# A row gets those of these that it names.
UPSTREAM = {
    "sentence": {"type": "tokens", "inputs": "text", "end": True},
    "reference": {"type": "tokens", "inputs": "text", "unit": "bytes"},
    "log_chances": {"type": "activation", "inputs": "logits", "function": "log_softmax"},
    "letters": {"type": "tokens", "inputs": "text", "spell": 6},
    "embedded": {"type": "embedding", "inputs": "tokens", "size": 8},
    "writer": {"type": "decoder", "inputs": ["sentence", "steps"], "size": 8},
    "picture": {"type": "image", "inputs": "pixels"},
    "score": {"type": "mlp", "inputs": "vector", "size": 1},
    "unflagged": {"type": "mask", "inputs": "flag", "invert": True},
    "flagged": {"type": "flatten", "inputs": "steps", "when": "flag"},
    "others": {"type": "flatten", "inputs": "steps", "when": "unflagged"},
    "pieces": {"type": "pretrained_tokens", "inputs": "text", "model": "bert"},
}

ROWS = [
    ("accuracy", CLASSES, {}),
    ("accuracy", STEPS, {"top_k": 2}),
    ("activation", "steps", {"function": "softmax"}),
    ("attend", ["maps", "vector"], {}),
    ("attend", ["steps", "vector"], {}),
    ("augment", "maps", {"flip": 0.5, "shift": 2}),
    ("augment", "maps", {"rotate": 10, "scale": 0.1, "crop": 6}),
    ("auroc", CLASSES, {}),
    ("bag_of_words", "text", {"weighting": "tfidf", "ngrams": [1, 2]}),
    ("bilinear", PAIR, {"size": 4}),
    ("bilinear", PAIR, {"size": 4, "mode": "factorized"}),
    ("bilinear", PAIR, {"size": 16, "mode": "compact"}),
    ("binary_cross_entropy", ["score", "flag"], {}),
    ("bleu", ["tokens", "reference"], {}),
    ("combine", PAIR, {"mode": "product", "size": 4}),
    ("concat", PAIR, {}),
    ("confusion", CLASSES, {}),
    ("constant", "target", {"value": [1, 2], "learned": True}),
    ("convnet", "maps", {"channels": [4, 4], "norm": "batch", "dropout": 0.1}),
    ("cross_entropy", CLASSES, {"smoothing": 0.1, "class_weights": [1, 2, 3]}),
    ("cross_entropy", STEPS, {}),
    ("cross_entropy", CLASSES, {"hardest": 0.5}),
    ("decode", "step_logits", {}),
    ("decoder", ["sentence", "steps", "vector"], {"size": 8, "dropout": 0.1}),
    ("embedding", "tokens", {"size": 4, "dropout": 0.1}),
    ("export", ["text", "logits", "steps"], {}),
    ("f1", STEPS, {}),
    ("flatten", "maps", {}),
    ("generate", "steps", {"decoder": "writer", "beam": 2, "max_length": 5} | UNCAPTURED),
    ("huber", NUMBERS, {}),
    ("identities", "category", {}),
    ("image", "pixels", {"shape": [6, 6], "normalize": True}),
    ("image_grid", ["picture", "category"], {}),
    ("iou", CLASSES, {}),
    ("join", ["flagged", "others"], {}),
    ("l1", NUMBERS, {}),
    ("labels", "tags", {}),
    ("mae", NUMBERS, {}),
    ("mask", "category", {"values": ["oak"]}),
    ("mask", "target", {"values": ["oak"]}),
    ("mlp", "vector", {"size": 3, "hidden": [4], "norm": "batch", "dropout": 0.1}),
    ("mlp", "steps", {"size": 3, "hidden": [4], "norm": "layer"}),
    ("mse", NUMBERS, {}),
    ("nll", ["log_chances", "target"], {}),
    ("numbers", ["number", "vector"], {}),
    ("one_hot", "tokens", {}),
    ("pad", "steps", {"shape": ["longest", 10], "value": -1}),
    ("pad", "tokens", {"shape": 4, "cut": True}),
    ("pad", "step_logits", {"shape": [12, 3]} | UNCAPTURED),
    ("perplexity", STEPS, {}),
    *(("pool", "steps", {"mode": mode}) for mode in ("mean", "max", "last", "attention")),
    ("precision", CLASSES, {}),
    ("pretrained", "pieces", UNCAPTURED),
    ("pretrained_pixels", "pixels", {"model": "resnet"}),
    ("pretrained_tokens", "text", {"model": "bert"}),
    ("r2", NUMBERS, {}),
    ("rank_k", PEOPLE, {}),
    ("recall", CLASSES, {"average": "weighted"}),
    ("reduce", "steps", {"mode": "max"}),
    ("relation", ["steps", "vector"], {"hidden": [8]}),
    ("reshape", "steps", {"shape": [2, 4]}),
    ("retrieval_map", PEOPLE, {}),
    ("rmse", NUMBERS, {}),
    ("rnn", "steps", {"size": 4, "layers": 2, "bidirectional": True, "dropout": 0.1, "learn_initial": True}),
    ("rnn", "steps", {"size": 4, "layers": 2, "bidirectional": True}),
    ("rnn", ["steps", "vector"], {"size": 8, "cell": "gru"}),
    ("spelling", "letters", {"size": 4}),
    ("tabular", {"numeric": ["number"], "categorical": ["category"]}, {}),
    ("tokens", "text", {"unit": "characters", "ngrams": [1, 2]}),
    ("transformer", "steps", {"heads": 2, "dropout": 0.1}),
    ("transformer", "steps", {"heads": 2, "causal": True}),
    ("triplet", PEOPLE, {}),
    ("unembed", "steps", {"embedding": "embedded"}),
    ("view", ["text", "logits"], {}),
    ("word_noise", "tokens", {"dropout": 0.3, "swap": 0.3}),
]


def replay_on_a_cpu(trial):
    """Outputs and gradients, recorded on some rows and replayed on others."""
    store = EncodedSplit(trial.graph, trial.rows, [NAME])
    nodes = [node for node in trial.graph.needed([NAME]) if node.role != ENCODER]
    has_sequences = any(trial.graph.specs[stream].is_sequence for node in nodes for stream in node.sources)
    is_blocked = any(node.capture_blocker or node.cover.masks for node in nodes)
    if has_sequences or is_blocked or trial.node.declaration.returns is Gathered:
        return
    model = trial.setup.model.train()
    weights = [weight for node in nodes for weight in node.weights]
    first, *others = itertools.islice(store.in_order(6), 3)
    slots = store.feed(first).to(trial.graph.device, copy=True)

    def function():
        outputs = tree_leaves(model(store.streams(slots), [NAME]))
        totals = [x.sum() for x in outputs if isinstance(x, torch.Tensor) and x.requires_grad]
        return outputs, torch.autograd.grad(totals, weights, allow_unused=True) if totals else None

    replay, replayed = TapeRecorder().record(function)
    for seed, batch in enumerate(others):
        slots.tensors[0].copy_(store.feed(batch).tensors[0])
        torch.manual_seed(seed)
        replay()
        torch.manual_seed(seed)
        torch.testing.assert_close(replayed, function(), atol=0, rtol=0, equal_nan=True)


def hooks_fire(trial):
    """On a whole batch, whose sequences are padded, and on one row, which is not."""
    parts = {name: part for name, part in trial.node.module.named_modules() if type(part) is not nn.ModuleList}
    if isinstance(trial.node.module, Pretrained):  # whether a dropout within it is called is up to transformers
        parts = {name: part for name, part in parts.items() if not isinstance(part, nn.Dropout)}
    del parts[""]
    fired = set()
    handles = [part.register_forward_hook(lambda module, *_: fired.add(module)) for part in parts.values()]
    for rows, training in itertools.product([slice(None), slice(1)], [True, False]):
        values = trial.inputs(rows)
        fired.clear()
        trial.outputs(values, training)
        assert [name for name, part in parts.items() if part not in fired] == []
    for handle in handles:
        handle.remove()


def can_be_copied(trial):
    """After a forward pass in training, which must leave behind no tensor that is part of a graph."""
    trial.outputs(trial.inputs(), training=True)
    original = trial.node.module
    torch.testing.assert_close(copy.deepcopy(original).state_dict(), original.state_dict(), atol=0, rtol=0)


def test_every_component_has_a_row():
    assert {kind for kind, _, _ in ROWS} == set(component_catalog().built_in)


@pytest.mark.parametrize(("kind", "inputs", "parameters"), ROWS, ids=[row[0] for row in ROWS])
def test_a_component_passes_the_kit(request, project, monkeypatch, kind, inputs, parameters):
    if kind.startswith("pretrained"):
        monkeypatch.chdir(request.getfixturevalue("tiny_models"))
    upstream = {}
    for name in reversed(UPSTREAM):
        if f"'{name}'" in repr([inputs, parameters, upstream]):
            upstream[name] = UPSTREAM[name]
    for check in (replay_on_a_cpu, hooks_fire, can_be_copied):
        monkeypatch.setitem(CHECKS, check, (MODEL, LOSS, METRIC))
    check_component(kind, inputs, **{"upstream": upstream} | parameters)


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory):
    """A folder with `bert` and `resnet`, untrained."""
    transformers, folder = pytest.importorskip("transformers"), tmp_path_factory.mktemp("models")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "red", "fox", "a", "slow", "river"]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder / "bert")
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(folder / "bert")
    resnet = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetModel(resnet).save_pretrained(folder / "resnet")
    (folder / "resnet/preprocessor_config.json").write_text('{"size": {"shortest_edge": 16}}')
    return folder
