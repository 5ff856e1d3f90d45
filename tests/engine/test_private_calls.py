"""Each use of torch's private parts equals the public way, and gives way to it where it does not."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

from streamrun.engine.fast import onednn, optimizers
from streamrun.engine.fast.finite import NotFiniteFlag
from tests.support import ROOT

needs_onednn = pytest.mark.skipif(not onednn.agrees_with_torch(), reason="torch has no oneDNN here")


@needs_onednn
@pytest.mark.parametrize("shape", [(64, 784), (8, 64, 100)])
def test_onednns_product_equals_torchs_with_its_first_and_second_gradients(monkeypatch, shape):
    products, product = [], onednn._product
    monkeypatch.setattr(onednn, "_product", lambda *tensors: products.append(None) or product(*tensors))
    torch.manual_seed(0)
    inputs = [torch.randn(size, requires_grad=True) for size in (shape, (128, shape[-1]), (128,))]

    def results(linear):
        output = linear(*inputs).relu_()
        first = torch.autograd.grad(output.square().mean(), inputs, retain_graph=True)
        (of_x,) = torch.autograd.grad(output.square().mean(), inputs[0], create_graph=True)
        return output, first, torch.autograd.grad(of_x.square().sum(), inputs[1])

    torch.testing.assert_close(results(onednn.linear), results(nn.functional.linear), atol=1e-3, rtol=1e-4)
    assert products


@needs_onednn
def test_a_layer_on_onednn_keeps_its_class_and_hooks_and_its_copy_has_its_own_weights(monkeypatch):
    monkeypatch.setattr(onednn, "is_faster_here", lambda: True)
    layer, x, outputs = nn.Linear(256, 256), torch.randn(128, 256), []
    onednn.attach(layer)
    twin = copy.deepcopy(layer)
    nn.init.zeros_(twin.weight)
    layer.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    torch.testing.assert_close(layer(x), x @ layer.weight.T + layer.bias)
    torch.testing.assert_close(twin(x), twin.bias.expand(128, -1))
    assert type(layer) is nn.Linear and len(outputs) == 1


def test_a_product_that_is_wrong_is_not_used(monkeypatch):
    monkeypatch.setattr(onednn, "_product", lambda x, weight, bias: x @ weight.T)
    assert not onednn.agrees_with_torch()


def missing(*arguments):
    raise AttributeError("renamed")


@pytest.mark.parametrize("kernel", [None, lambda *arguments: None, missing], ids=["as it is", "blind", "missing"])
@pytest.mark.parametrize("size", [3, 2**16])
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_the_flag_rises_on_a_bad_number_and_stays(monkeypatch, kernel, size, bad):
    if kernel:
        monkeypatch.setattr(torch, "_amp_foreach_non_finite_check_and_unscale_", kernel)
    not_finite, good = NotFiniteFlag(torch.device("cpu"), {torch.float32}), torch.full((size,), 2.0)
    not_finite.check([good, good])
    assert not not_finite.flag and (good == 2).all()
    not_finite.check([good, good.index_fill(0, torch.tensor(1), bad)])
    not_finite.check([good])
    assert not_finite.flag == 1


def test_an_optimizer_that_fails_its_check_gives_way_to_torchs_own(monkeypatch):
    assert optimizers.without_compiler.__wrapped__(torch.optim.Adam) is not torch.optim.Adam
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: None)
    assert optimizers.without_compiler.__wrapped__(torch.optim.Adam) is torch.optim.Adam


def test_training_does_not_import_torchs_compiler(project):
    program = (
        "import sys, streamrun; streamrun.train('config.yaml'); print({'torch._dynamo', 'sympy'} & {*sys.modules})"
    )
    project.classifier()
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r}); {program}"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "set()\n"
