"""Acting by replays is eager acting."""

import numpy as np
import pytest
import torch

from amago_like.loading.replay.writer import MemoryWriter
from tests.engine.graphs.cases import (
    AUTO,
    BOX,
    EAGER,
    METHODS,
    RECORDING,
    ReadsOnTheHost,
    encoder,
    shake,
)

pytestmark = pytest.mark.gpu
CASES = {
    **METHODS,
    "mamba, continuous": (*encoder("Mamba"), *BOX),
    "a mixture of Gaussians": (
        *encoder("FF"),
        *BOX,
        "Actor.continuous_dist_type = @GMM",
        "Agent.online_coeff = 0",
    ),
    "auto, with a memory of actions": (*AUTO, *encoder("LSTM"), "AutoAgent.action_memory = 4"),
    "stored states, bf16": (
        *(*encoder("GRU"), "Agent.store_states = True"),
        "Experiment.mixed_precision = 'bf16'",
    ),
}


def played(run):
    """Short collections across resets, with new weights and a validation after each."""
    scores = []
    run.train_envs.writer = writer = MemoryWriter()
    for seed in range(4):
        run.collect_new_training_data()
        scores.append(run.evaluate_val()["Score"])
        shake(run.policy.train(), seed)
    return [(one.rl2s, one.extras) for one in writer.take()], scores


@pytest.mark.parametrize("case", CASES)
def test_one_recording_serves_a_whole_run(experiment, case):
    options = {"train_timesteps_per_epoch": 7, "exploration_wrapper_type": None}
    eager = played(experiment(*CASES[case], *EAGER, **options))
    run = experiment(*CASES[case], *RECORDING, **options)
    replayed = played(run)
    assert len(np.unique(np.concatenate([rl2s[:, 1:] for rl2s, _ in eager[0]]), axis=0)) > 2
    torch.testing.assert_close(replayed, eager, rtol=1e-3, atol=1e-3)
    for envs in (run.train_envs, run.val_envs):
        (graph,) = run.rollouts.graphs[envs].values()
        assert (graph.recordings, graph.why_off) == (1, None)


def test_a_module_that_cannot_be_recorded_still_acts(experiment, capsys):
    runs = [
        experiment(*on, tstep_encoder_type=ReadsOnTheHost, verbose=True)
        for on in (EAGER, RECORDING)
    ]
    torch.testing.assert_close(*map(played, runs))
    assert "Acting is not graphed: " in capsys.readouterr().out
