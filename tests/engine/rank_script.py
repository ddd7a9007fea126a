"""Run by test_ranks.py on each of two ranks. It saves what it saw for the test to compare."""

import sys
from pathlib import Path

import gin
import torch
from torch import nn

from amago_like import Experiment, load_config
from amago_like.nets.tstep_encoders import FFTstepEncoder
from tests.support import TINY, random_batch

# Rank -> micro-batch -> lengths of its rows
ROWS = [[[1, 2], [8, 7, 3]], [[6, 8, 5], [4]]]
NOT_RANDOM = [
    "TformerTrajEncoder.dropout_ff = 0",
    "TformerTrajEncoder.dropout_emb = 0",
    "Agent.num_critics = 1",
]


class WithIdleLayer(FFTstepEncoder):
    def __init__(self, obs_space, rl2_space):
        super().__init__(obs_space, rl2_space)
        self.idle = nn.Linear(2, 2)


class Descent(Experiment):
    def init_optimizer(self, policy):
        return torch.optim.SGD(policy.trainable_params, lr=0.1)


class Masked(Descent):
    def edit_critic_mask(self, batch, critic_loss, pad_mask):
        return pad_mask & (batch.time_idxs[:, :-1, None, None] < 2)


CASES = {
    "plain": (Descent, {}),
    "accumulated": (Descent, {"batches_per_update": 2}),
    "masked": (Masked, {}),
    "idle layer": (Descent, {"tstep_encoder_type": WithIdleLayer}),
}


def weights_after_updates(case, folder, rows):
    gin.clear_config()
    load_config(TINY, bindings=NOT_RANDOM)
    cls, options = CASES[case]
    with cls(ckpt_base_dir=folder, run_name=case, seed=0, verbose=False, **options) as run:
        run.start()
        for lengths in 2 * rows:
            run.train_step(random_batch(lengths), log_step=False)
        first_batch = None
        if run.ranks.count > 1:
            run.collect_new_training_data()
            run.dataset.on_end_of_collection(run)
            first_batch = next(iter(run.init_dloaders())).rl2s
        return run.policy.state_dict(), first_batch, run.accelerator.num_processes


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), Experiment().ranks.rank
    results = {case: weights_after_updates(case, folder, ROWS[rank]) for case in CASES}
    torch.save(results, folder / f"rank{rank}.pt")
