"""Your own timestep and trajectory encoders, and the check of a sequence model's contract.

python examples/custom_encoder.py
"""

import sys

import gin
import torch
from torch import nn

import amago_like
from amago_like.nets import check_traj_encoder


@gin.configurable
class CardEncoder(amago_like.TstepEncoder):
    """Embeds a Discrete observation, and ignores the previous reward and action."""

    packs = pure = fixed_shapes = True  # optional: see amago_like.nets.capabilities

    def __init__(self, obs_space, rl2_space, width=64):
        super().__init__(obs_space=obs_space, rl2_space=rl2_space)
        self.table = nn.Embedding(obs_space["observation"].n, width)

    @property
    def emb_dim(self):
        return self.table.embedding_dim

    def inner_forward(self, obs, rl2s, log_dict=None):
        # Where padding is shown, it is filled with 4, which need not be a row of the table.
        return self.table(obs["observation"].clamp(max=self.table.num_embeddings - 1))


@gin.configurable
class LSTMEncoder(amago_like.TrajEncoder):
    pure = fixed_shapes = True

    def __init__(self, tstep_dim, max_seq_len, width=64):
        super().__init__(tstep_dim, max_seq_len)
        self.lstm = nn.LSTM(tstep_dim, width, batch_first=True)

    @property
    def emb_dim(self):
        return self.lstm.hidden_size

    def init_hidden_state(self, batch_size, device):
        return tuple(torch.zeros(1, batch_size, self.emb_dim, device=device) for _ in "hc")

    def reset_state(self, state, is_first):
        return tuple(part.masked_fill(is_first[:, None], 0) for part in state)

    def forward(self, seq, time_idxs, hidden_state=None, log_dict=None):
        return self.lstm(seq, hidden_state)


if __name__ == "__main__":
    amago_like.load_config("popgym", "popgym_repeat_previous", bindings=sys.argv[1:])
    check_traj_encoder(LSTMEncoder)
    encoders = {"tstep_encoder_type": CardEncoder, "traj_encoder_type": LSTMEncoder}
    with amago_like.Experiment(**encoders, target_score=0.95) as experiment:
        experiment.learn()
