"""The simulated card behaves as CUDA does, in the ways that the other tests count on."""

import multiprocessing

import pytest
import torch

from tests.simulated_cuda.card import card

pytestmark = pytest.mark.simulated


def on_card(*values):
    return torch.tensor(values, dtype=torch.float32, device="cuda")


def captured(work, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = work()
    return graph, result


def test_results_and_gradients_are_right_and_stay_on_the_card():
    x = on_card(1, 2).requires_grad_()
    (x * x).sum().backward()
    assert x.grad.is_cuda and x.grad.tolist() == [2, 4]
    with pytest.raises(TypeError, match="convert cuda:0"):
        x.grad.numpy()


def test_devices_do_not_mix_but_for_a_scalar():
    assert (on_card(1, 2) * torch.tensor(3.0)).tolist() == [3, 6]
    for mix in (torch.add, torch.dot, lambda *pair: torch.cat(pair)):
        with pytest.raises(RuntimeError, match="same device"):
            mix(on_card(1, 2), torch.ones(2))


@pytest.mark.parametrize("network", [torch.nn.GRU, torch.nn.LSTM])
def test_recurrent_networks_agree_with_the_cpu(network):
    rnn, inputs = network(3, 4), torch.randn(5, 2, 3)
    wanted = rnn(inputs)[0]
    torch.testing.assert_close(rnn.cuda()(inputs.cuda())[0].cpu(), wanted)


@pytest.mark.parametrize(
    ("work", "counts"),
    [
        (lambda x: (x[1:].exp() + 1).view(1), {"launch": 2}),
        (lambda x: x[0].item(), {"wait": 1}),
        (lambda x: x[x > 1], {"launch": 1, "wait": 1}),
        (lambda x: torch.normal(x, x), {"wait": 1}),
        (lambda x: x.cpu(), {"download": 1, "wait": 1}),
        (lambda x: x.copy_(torch.ones(2), non_blocking=True), {"upload": 1}),
        (lambda x: x[torch.tensor([0])], {"upload": 1, "wait": 1, "launch": 1}),
    ],
)
def test_launches_transfers_and_waits_are_counted(work, counts):
    x = on_card(1, 2)
    with card.counting() as counted:
        work(x)
    assert counted == counts


def test_a_capture_changes_nothing_and_a_replay_keeps_its_python_numbers():
    x, scales = on_card(1, 2), [10]
    graph, result = captured(lambda: x.add_(1) * scales[0])
    assert x.tolist() == [1, 2]
    scales[0] = 0
    with card.counting() as counted:
        graph.replay()
        graph.replay()
    assert counted == {"replay": 2} and (x.tolist(), result.tolist()) == ([3, 4], [30, 40])


@pytest.mark.parametrize("work", [torch.nonzero, torch.Tensor.cpu, lambda _: on_card(1)])
def test_a_capture_refuses_waits_and_transfers_and_then_leaves_its_stream_current(work):
    x, before, stream = on_card(1), torch.accelerator.current_stream(), torch.Stream("cuda")
    with pytest.raises(RuntimeError, match="when a stream is capturing"):
        captured(lambda: work(x), stream=stream)
    assert torch.accelerator.current_stream() == stream != before
    torch.accelerator.set_stream(before)


def test_the_release_of_a_graph_spoils_a_capture_and_the_graphs_of_its_stream():
    x, stream = on_card(1), torch.Stream("cuda")
    graphs = [captured(x.exp, stream=stream)[0] for _ in range(2)]
    apart, _ = captured(lambda: graphs.pop() and x.exp(), stream=torch.Stream("cuda"))
    apart.replay()
    assert card.faults == ["a graph was destroyed during a capture"]
    graphs[0].replay()
    assert "workspace was freed" in card.faults[1]
    card.faults.clear()


def test_a_fork_cannot_use_the_card():
    on_card(1)
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(RuntimeError) as caught:
        pool.apply(on_card, (1,))
    assert "Cannot re-initialize CUDA" in str(caught.value)
