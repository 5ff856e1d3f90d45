"""Built-in models use whatever module is put in the place of one of their layers."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

from streamrun.components.models.mlp import MLP
from streamrun.components.models.recurrent import RNN
from streamrun.components.models.transformer import Transformer
from streamrun.graph import Padded, Spec

STEPS = Spec("float", (None, 8))


class LowRankAdapter(nn.Module):
    """Shows the wrapped layer's weight and bias, as peft's layers do, so a model that reads them raises no error."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 2, bias=False)
        self.up = nn.Linear(2, base.out_features, bias=False)

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@pytest.fixture
def batch():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield Padded(torch.randn(3, 7, 8), torch.tensor([7, 2, 3]))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("mlp", "layers.0"),
        ("mlp", "layers.2"),
        ("transformer", "layers.0.self_attn.out_proj"),
        ("transformer", "layers.0.linear1"),
        ("transformer", "layers.1.linear2"),
    ],
)
def test_an_adapter_changes_the_output_as_its_merged_weight_does(batch, kind, name, training):
    def output(model):
        model.train(training)
        values = model(batch.values) if kind == "mlp" else model(batch).values
        return values[batch.mask]

    plain = MLP(STEPS, size=3, hidden=[5]) if kind == "mlp" else Transformer(STEPS, heads=2)
    adapted, merged = copy.deepcopy(plain), copy.deepcopy(plain)
    adapter = LowRankAdapter(adapted.get_submodule(name))
    adapted.set_submodule(name, adapter)
    with torch.no_grad():
        merged.get_submodule(name).weight += adapter.up.weight @ adapter.down.weight
    assert not torch.allclose(output(adapted), output(plain), atol=1e-3)
    torch.testing.assert_close(output(adapted), output(merged))


def test_an_rnn_takes_a_plain_lstm_in_place_of_its_own(batch):
    model = RNN(STEPS, None, size=4, bidirectional=True)
    expected = model(batch).final
    plain = nn.LSTM(8, 4, batch_first=True)
    plain.load_state_dict(model.layers[1].state_dict())
    model.layers[1] = plain
    torch.testing.assert_close(model(batch).final, expected)


def test_a_transformer_starts_from_the_weights_of_torchs_layers(batch):
    torch.manual_seed(1)
    ours = Transformer(STEPS, layers=2, heads=2).layers
    torch.manual_seed(1)
    theirs = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 32) for _ in range(2))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)


def test_the_layers_can_be_reloaded_and_do_not_import_the_compiler():
    program = """
import importlib, sys, torch
from streamrun.components.models import layers
importlib.reload(layers)
assert 0.4 < (layers.Dropout(0.5)(torch.ones(10_000)) == 0).float().mean() < 0.6
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
