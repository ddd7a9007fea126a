"""Scoring with less memory, and attention by lag."""

import numpy as np
import pytest
import torch

from amago_like import train
from amago_like.contract import StepInput
from amago_like.errors import ConfigError
from amago_like.runs.memory_use import ShortMemory, attention_by_lag
from tests.probes import Counter, Noise, Recall
from tests.support import ACTION_SPACES


@pytest.mark.parametrize("encoder", ["gru", "transformer"])
@pytest.mark.parametrize("steps", [0, 2])
@torch.no_grad()
def test_a_cut_memory_is_a_fresh_one_that_has_seen_the_last_steps(experiment, encoder, steps):
    run = experiment(
        f"Experiment.traj_encoder_type = '{encoder}'",
        make_train_env=lambda: Noise(action_space=ACTION_SPACES["box"]),
    )
    agent, times = run.policy.eval(), torch.tensor([[0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 3, 0, 1, 2]])
    obs = torch.randn(2, 7, *agent.obs_space["observation"].shape)
    rl2s, short = torch.randn(2, 7, 1 + agent.action_dim), ShortMemory(agent, steps)

    def step(policy, state, rows, t):
        inputs = StepInput(
            {"observation": obs[rows, t, None]}, rl2s[rows, t, None], times[rows, t, None, None]
        )
        return policy.act(inputs, state, times[rows, t] == 0, False)

    state = short.init_hidden_state(2, run.DEVICE)
    for t in range(7):
        actions, state, _ = step(short, state, [0, 1], t)
        for row in range(2):
            fresh = agent.init_hidden_state(1, run.DEVICE)
            for earlier in range(t - min(steps, int(times[row, t])), t + 1):
                wanted, fresh, _ = step(agent, fresh, [row], earlier)
            torch.testing.assert_close(actions[row], wanted[0], atol=1e-5, rtol=0)


def test_even_attention_is_spread_over_the_lags_in_the_context(experiment):
    run = experiment(make_train_env=lambda: Counter((6,)), max_seq_len=4)
    run.policy.traj_encoder.layers[0].qkv.gamma.data.zero_()
    weights = attention_by_lag(run, run.make_train_env, 0, 100)
    wanted = [[(lag <= t) / min(t + 1, 4) for lag in range(4)] for t in range(6)]
    np.testing.assert_allclose(weights[0], wanted, atol=1e-6)
    with pytest.raises(ConfigError, match="needs a Transformer"):
        attention_by_lag(experiment("Experiment.traj_encoder_type = 'gru'"), Noise, 0, 9)


@pytest.mark.probe
def test_recall_needs_memory_back_to_its_cue_and_attends_to_it(tmp_path, probe_seed):
    settings = {"TstepEncoder.hide_rl2s": True, "FFTstepEncoder.hide_rl2s": True, "epochs": 40}
    settings |= {"TformerTrajEncoder.n_layers": 1, "batch_timesteps": 128, "val_interval": 1}
    options = {"seed": probe_seed, "target_score": 0.99, "run_dir": tmp_path / "run"}
    run = train(Recall, env_kwargs={"delay": 4}, config="popgym", settings=settings, **options)
    enough, less = (run.evaluate(100, memory=k)["score"] for k in (4, 3))
    assert enough > 0.95 and less < 0.7
    drawn = run.evaluate(1, attention=tmp_path / "a.png")
    assert (tmp_path / "a.png").stat().st_size and sum(drawn["attention_by_lag"]) == pytest.approx(
        1
    )
