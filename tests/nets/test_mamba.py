import numpy as np
import pytest
import torch

from amago_like.nets import check_traj_encoder
from amago_like.nets.layers.packing import Packing
from amago_like.nets.traj_encoders import MambaTrajEncoder


@pytest.fixture
def encoder():
    torch.manual_seed(0)
    return MambaTrajEncoder(5, 16, d_model=8, d_state=4, n_layers=2)


@pytest.mark.parametrize("d_conv", [1, 2, 20])
def test_any_convolution_width_keeps_the_contract(d_conv):
    check_traj_encoder(MambaTrajEncoder, d_model=8, n_layers=1, d_conv=d_conv)


def test_stepping_gives_the_outputs_and_gradients_of_the_whole_pass(encoder):
    encoder, results = encoder.double(), []
    seq, weights = torch.randn(2, 17, 5).double(), torch.randn(2, 17, 8).double()
    for state in (None, encoder.init_hidden_state(2, seq.device).double()):
        output, _ = encoder(seq, None, state)
        results.append([output, *torch.autograd.grad(output, list(encoder.parameters()), weights)])
    torch.testing.assert_close(*results, atol=1e-10, rtol=1e-10)


def test_the_first_token_is_remembered_beyond_the_convolutions(encoder):
    seq = torch.randn(1, 17, 5, requires_grad=True)
    encoder(seq)[0][0, -1, 0].backward()
    assert seq.grad[0, 0].any()


@pytest.mark.parametrize(("device", "bf16"), [("cpu", False), ("cpu", True), ("meta", False)])
def test_layers_see_only_real_tokens_and_all_train(encoder, device, bf16):
    seen = set()
    for module in encoder.to(device).modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: seen.add(inputs[0].shape[:-1]))
    packing = Packing(np.array([2, 9, 3]), 9, torch.device(device))
    with torch.autocast("cpu", enabled=bf16):
        output = encoder.forward_packed(torch.randn(14, 5, device=device), None, packing, {})
        state = encoder.init_hidden_state(14, output.device)
        assert seen == {(14,)}
        _, state = encoder(torch.randn(14, 1, 5, device=device), None, state)
    output.square().sum().backward()
    assert state.dtype == torch.float32
    assert all(parameter.grad is not None for parameter in encoder.parameters())
