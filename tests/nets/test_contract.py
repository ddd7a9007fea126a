import functools

import pytest
import torch

from amago_like.nets import TrajEncoder, transformer
from amago_like.nets.contract import check_traj_encoder
from amago_like.nets.traj_encoders import TformerTrajEncoder
from amago_like.registry import get_traj_encoder_cls

SMALL_TRANSFORMER = {"d_model": 16, "n_heads": 2, "d_ff": 16, "n_layers": 2}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("identity", {}),
        ("ff", {"d_model": 8, "dropout": 0.2}),
        ("rnn", {"d_hidden": 8, "d_output": 8}),
        ("mamba", {"d_model": 8, "n_layers": 2}),
        ("transformer", SMALL_TRANSFORMER),
    ],
)
@pytest.mark.parametrize("max_seq_len", [1, 7])
def test_built_in_encoders_pass(name, settings, max_seq_len):
    check_traj_encoder(get_traj_encoder_cls(name), max_seq_len=max_seq_len, **settings)


@pytest.mark.parametrize(
    ("attention", "settings", "pos_emb"),
    [
        (transformer.VanillaAttention, {}, "rope"),
        (transformer.FlashAttention, {"window_size": (3, -1)}, "fixed"),
        (transformer.SlidingWindowFlexAttention, {"window_size": 2}, "fixed+rope"),
        (
            transformer.ClippedSlidingSinkAttention,
            {"window_size": 2, "sink_size": 2, "sink_bias": 1.0, "logit_clip": 0.5},
            "none",
        ),
    ],
)
def test_attention_types_pass(attention, settings, pos_emb):
    attention_type = functools.partial(attention, **settings)
    check_traj_encoder(
        TformerTrajEncoder, attention_type=attention_type, pos_emb=pos_emb, **SMALL_TRANSFORMER
    )


def test_an_instance_and_the_random_state_are_left_alone():
    encoder = TformerTrajEncoder(3, 4, **SMALL_TRANSFORMER)
    before = {name: tensor.clone() for name, tensor in encoder.state_dict().items()}
    random_state = torch.get_rng_state()
    check_traj_encoder(encoder)
    torch.testing.assert_close(encoder.state_dict(), before, atol=0, rtol=0)
    assert encoder.training and torch.equal(torch.get_rng_state(), random_state)


class RunningSum(TrajEncoder):
    @property
    def emb_dim(self):
        return self.tstep_dim

    def init_hidden_state(self, batch_size, device):
        return torch.zeros(batch_size, 1, self.tstep_dim, device=device)

    def reset_hidden_state(self, hidden_state, dones):
        hidden_state[dones] = 0
        return hidden_state

    def forward(self, seq, time_idxs, hidden_state=None, log_dict=None):
        output = self.spoil(seq, time_idxs).cumsum(1)
        if hidden_state is not None:
            output = output + hidden_state
        return output, output[:, -1:]

    def spoil(self, seq, times):
        return seq


def test_a_sound_encoder_of_ones_own_passes():
    check_traj_encoder(RunningSum)


def ramp(seq):
    return torch.arange(seq.shape[1])[:, None]


def overflowing(self, seq, times):
    self.calls = getattr(self, "calls", 0) + 1
    return seq if self.calls <= 2 * self.max_seq_len else seq * torch.inf


FAULTS = [
    ("spoil", lambda _, x, t: x + torch.zeros(12, 1)[t[..., 0]], "1 tokens.*IndexError"),
    ("spoil", lambda _, x, t: x[..., 1:], "1 tokens.*emb_dim"),
    ("spoil", lambda _, x, t: x.detach(), "no gradient"),
    ("spoil", lambda _, x, t: x.flip(1), "causality.*eval mode"),
    ("spoil", lambda m, x, t: x - m.training * x.mean(1, True), "causality.*training mode"),
    ("spoil", lambda _, x, t: x - x.mean(0), "independent rows"),
    ("spoil", lambda _, x, t: x / x.shape[1], "padding"),
    ("spoil", lambda _, x, t: x + ramp(x), "stepping.*first at timestep 1"),
    ("spoil", overflowing, "past the context.*infinite"),
    ("init_hidden_state", lambda *_: torch.ones(3, 1, 16), "stepping.*timestep 0"),
    ("reset_hidden_state", lambda _, state, dones: state, "resets.*empty memory"),
    ("reset_hidden_state", lambda _, state, dones: state * 0, "resets.*of another"),
    ("reset_hidden_state", lambda _, state, dones: None, "must return the state"),
    ("forward", lambda _, seq, **rest: seq, "the pair"),
]


@pytest.mark.parametrize(("method", "fault", "message"), FAULTS)
def test_each_fault_is_named(method, fault, message):
    with pytest.raises(AssertionError, match=f"Broken fails .*{message}"):
        check_traj_encoder(type("Broken", (RunningSum,), {method: fault}))
