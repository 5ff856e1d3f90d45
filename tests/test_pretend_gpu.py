"""The pretend GPU keeps CUDA's rules. Where there is a real GPU, the tests that take `gpu` run on it too."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.pretend_gpu import installed

HAS_GPU = torch.cuda.is_available()
pytestmark = pytest.mark.filterwarnings("ignore:This instance was constructed with capturable=True")


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.skipif(not HAS_GPU, reason="no GPU"))])
def gpu(request):
    if request.param == "pretend":
        request.getfixturevalue("pretend_gpu")


def ones(*shape):
    return torch.ones(shape, device="cuda")


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def each(**cases):
    return pytest.mark.parametrize("call", cases.values(), ids=cases)


@each(
    factory=lambda: torch.arange(3, device="cuda"),
    data=lambda: torch.tensor([1.0], device="cuda:0", requires_grad=True),
    to=lambda: torch.ones(3).pin_memory().to("cuda", torch.float64, non_blocking=True),
    to_other=lambda: torch.ones(3).to(ones(1)),
    type_as=lambda: torch.ones(3).type_as(ones(1)),
    cuda=lambda: torch.ones(3).cuda(),
    like=lambda: torch.zeros_like(torch.ones(3), device="cuda"),
    new_tensor=lambda: ones(3).new_tensor([1, 2]),
    view=lambda: ones(3)[1:].detach(),
    host_scalar=lambda: torch.tensor(2.0) * ones(3),
    host_index=lambda: ones(3)[torch.tensor([0, 2])],
    copy_=lambda: ones(3).copy_(torch.zeros(3)),
    deepcopy=lambda: copy.deepcopy(ones(3)),
    module=lambda: copy.deepcopy(nn.BatchNorm1d(2).to("cuda")).running_mean,
    thread=lambda: ThreadPoolExecutor(1).submit(lambda: ones(3) + 1).result(),
)
def test_a_tensor_is_on_the_gpu(gpu, call):
    tensor = call()
    assert tensor.is_cuda and tensor.device == torch.device("cuda", 0)


@each(
    factory=lambda: torch.ones(3),
    cpu=lambda: ones(3).cpu(),
    to_other=lambda: ones(3).to(torch.ones(1)),
    like=lambda: torch.zeros_like(ones(3), device="cpu"),
    copy_=lambda: torch.zeros(3).copy_(ones(3)),
    deepcopy=lambda: copy.deepcopy(torch.ones(3)),
    batch_sizes=lambda: nn.utils.rnn.pack_padded_sequence(ones(3, 2, 1), [3, 2]).batch_sizes,
)
def test_a_tensor_is_on_the_host(gpu, call):
    assert call().device == torch.device("cpu")


@each(
    add=lambda: ones(3) + torch.ones(3),
    module=lambda: nn.Linear(3, 1)(ones(2, 3)),
    stack=lambda: torch.stack([ones(), torch.tensor(1.0)]),
    into_host_scalar=lambda: torch.tensor(1.0).add_(ones()),
    gpu_index=lambda: torch.ones(3)[ones(2).long()],
    gradient=lambda: setattr(ones(3), "grad", torch.ones(3)),
    thread=lambda: ThreadPoolExecutor(1).submit(torch.add, ones(3), torch.ones(3)).result(),
)
def test_mixing_devices_raises(gpu, call):
    with pytest.raises(RuntimeError, match="device"):
        call()


def test_numpy_needs_a_tensor_on_the_host(gpu):
    with pytest.raises(TypeError, match="can't convert cuda:0"):
        ones(3).numpy()
    assert ones(3).cpu().numpy().sum() == 3


def test_gradients_and_hooks_are_on_the_device_of_their_tensor(gpu):
    on_host, seen = torch.ones(3, requires_grad=True), []
    on_gpu = on_host.to("cuda")
    on_gpu.register_hook(lambda gradient: seen.append(gradient.device.type))
    (2 * on_gpu[1:]).sum().backward()
    assert seen == ["cuda"] and on_host.grad.numpy().tolist() == [0, 2, 2]


def test_the_gpu_has_random_numbers_of_its_own(gpu):
    torch.manual_seed(1)
    host_state, gpu_state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = functional.dropout(ones(64))
    assert torch.equal(torch.get_rng_state(), host_state)
    assert not torch.equal(functional.dropout(ones(64)), first)
    torch.cuda.set_rng_state(gpu_state)
    with torch.random.fork_rng([0]):
        assert torch.equal(functional.dropout(ones(64)), first)
    assert torch.equal(functional.dropout(ones(64)), first)


def test_autocast_lowers_the_precision(gpu):
    with torch.autocast("cuda", torch.bfloat16):
        assert (ones(2, 2) @ ones(2, 2)).dtype == torch.bfloat16


def test_weights_are_saved_and_loaded(gpu, tmp_path):
    saved, loaded = nn.Linear(3, 2).to("cuda"), nn.Linear(3, 2).to("cuda")
    save_file({name: tensor.cpu() for name, tensor in saved.state_dict().items()}, tmp_path / "weights")
    loaded.load_state_dict(load_file(tmp_path / "weights"))
    assert loaded.weight.is_cuda and torch.equal(loaded.weight, saved.weight)


def test_capture_changes_nothing_and_a_replay_uses_the_same_memory(gpu):
    total, addend = ones(2), ones(2)
    graph, doubled = capture(lambda: 2 * total.add_(addend))
    assert total.tolist() == [1, 1]
    addend.fill_(10)
    graph.replay()
    graph.replay()
    assert total.tolist() == [21, 21] and doubled.tolist() == [42, 42]


def test_a_replay_misses_what_changed_on_the_host(gpu):
    weight, scale, calls = nn.Parameter(ones(1)), torch.tensor(2.0), torch.tensor(0)
    old_memory = weight.data

    def function():
        calls.add_(1)
        return weight * scale

    graph, result = capture(function)
    scale.fill_(5)
    weight.data = 7 * old_memory
    graph.replay()
    assert result.item() == 2 and calls.item() == 1


def test_a_result_is_nan_until_the_first_replay(pretend_gpu):
    _, result = capture(lambda: ones(2) + 1)
    assert result.isnan().all()


# A failed capture leaves a real GPU unfit for the next test, so these take the pretend one alone.
@each(
    item=lambda x: x.sum().item(),
    condition=lambda x: bool(x[0] > 0),
    inference_mode=torch.inference_mode()(lambda x: bool(x[0] > 0)),
    tolist=lambda x: x.tolist(),
    cpu=lambda x: x.cpu(),
    mask=lambda x: x[x > 0],
    masked_assignment=lambda x: x.index_put_([x > 0], x.clone()),
    nonzero=lambda x: x.nonzero(),
    one_hot_of_unknown_width=lambda x: functional.one_hot(x.long()),
    to=lambda x: torch.ones(3).to("cuda"),
    copy_=lambda x: x.copy_(torch.ones(3)),
    data=lambda x: torch.tensor([1.0], device=x.device),
    host_index=lambda x: x[[0, 2]],
    synchronize=lambda x: torch.cuda.synchronize(),
    seed=lambda x: torch.manual_seed(0),
)
def test_a_capture_fails_if_it_involves_the_host(pretend_gpu, call):
    x, graph = ones(3), torch.cuda.CUDAGraph()
    call(x)
    with pytest.raises(RuntimeError, match="previous error during capture"), torch.cuda.graph(graph):
        x.add_(1)
        with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
            call(x)
    assert x.tolist() == [1, 1, 1] and not pretend_gpu.graphs
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()


@each(
    one_hot=lambda x: functional.one_hot(x.long(), 3),
    index=lambda x: x[x.long()],
    masked_fill=lambda x: x.clone().index_put_([x > 0], torch.tensor(5.0)),
    where=lambda x: torch.where(x > 0, x, 2.0),
)
def test_a_capture_allows_what_stays_on_the_gpu(gpu, call):
    x = ones(3)
    graph, result = capture(lambda: call(x))
    x[1:].zero_()
    graph.replay()
    assert torch.equal(result.cpu(), call(x.cpu()))


def test_a_capture_needs_a_side_stream_and_a_capturable_optimizer(pretend_gpu):
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.cuda.CUDAGraph().capture_begin()
    with pytest.raises(RuntimeError, match="capturable is False"):
        capture(torch.optim.Adam([nn.Parameter(ones(1))]).step)


class Network(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embedding = nn.Embedding(10, 4)
        self.lstm = nn.LSTM(4, 4, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
        self.head = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(dropout), nn.Linear(4, 3))

    def forward(self, ids):
        states, _ = self.lstm(self.embedding(ids))
        states = checkpoint(self.attention, states, use_reentrant=False, preserve_rng_state=False)
        return self.head(states[:, -1])


OPTIMIZERS = {
    "adam": lambda weights, lr: torch.optim.Adam(weights, lr, eps=1e-3, fused=True, capturable=lr.is_cuda),
    "adamw": lambda weights, lr: torch.optim.AdamW(weights, lr, eps=1e-3, fused=True, capturable=lr.is_cuda),
    "unfused adam": lambda weights, lr: torch.optim.Adam(weights, lr, eps=1e-3, capturable=lr.is_cuda),
    "sgd": lambda weights, lr: torch.optim.SGD(weights, lr, momentum=0.9, fused=True),
}


def train(optimizer_name, device, dropout, capture_at=None):
    """The losses and final state of six steps with a falling learning rate. A fused optimizer skips the fifth."""
    torch.manual_seed(0)
    model, lr = Network(dropout).to(device), torch.tensor(0.01, device=device)
    optimizer = OPTIMIZERS[optimizer_name](model.parameters(), lr)
    ids, skip = torch.zeros(8, 5, dtype=torch.long, device=device), torch.zeros((), device=device)
    if optimizer.defaults["fused"]:
        optimizer.found_inf = skip

    def step():
        optimizer.zero_grad(set_to_none=True)
        loss = functional.cross_entropy(model(ids), ids[:, 0] % 3)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss.detach()

    graph, losses = None, []
    for number in range(6):
        ids.copy_(torch.randint(10, ids.shape))
        lr.mul_(0.8)
        skip.fill_(number == 4)
        if number == capture_at:
            graph, loss = capture(step)
        if graph:
            graph.replay()
        else:
            loss = step()
        losses.append(loss.item())
    return losses, {name: tensor.cpu() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_captured_training_step_equals_the_eager_one(pretend_gpu, optimizer):
    replayed = train(optimizer, "cuda", dropout=0.3, capture_at=2)
    assert [graph.replays for graph in pretend_gpu.graphs] == [4]
    torch.testing.assert_close(replayed, train(optimizer, "cuda", dropout=0.3), rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_it_trains_as_torch_does_without_it(optimizer):
    with installed():
        replayed = train(optimizer, "cuda", dropout=0, capture_at=2)
    torch.testing.assert_close(replayed, train(optimizer, "cpu", dropout=0), rtol=1e-4, atol=1e-4)


def test_a_step_captured_before_the_optimizer_has_state_resets_it_at_each_replay(pretend_gpu):
    too_early, eager = train("adam", "cuda", dropout=0, capture_at=0), train("adam", "cuda", dropout=0)
    assert too_early[0][:2] == eager[0][:2] and too_early[0][2:] != eager[0][2:]


def test_a_test_can_fill_the_memory_and_count_read_backs(pretend_gpu):
    pretend_gpu.free_memory = 100
    assert torch.cuda.mem_get_info()[0] == 100
    total = ones(3).sum()
    assert pretend_gpu.read_backs == 0
    assert total.item() == total.cpu().item() == 3
    assert pretend_gpu.read_backs == 2


def test_torch_is_left_as_it_was():
    before = dict(vars(torch.cuda))
    with installed():
        assert torch.cuda.is_available()
    assert dict(vars(torch.cuda)) == before
    assert torch.backends.mkldnn.enabled
    assert not torch.overrides.has_torch_function([torch.ones(1)])
