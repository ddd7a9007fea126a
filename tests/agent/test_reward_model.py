"""What the learner measures of its rewards, and the windows and discounts that follow."""

import numpy as np
import pytest
import torch

from amago_like.agent.discount import AdaptiveDiscount
from amago_like.agent.reward_model import RewardModel
from amago_like.agent.steps import Steps
from tests.probes import Counter
from tests.support import random_batch


@pytest.mark.parametrize(("kind", "need"), [("seen", 0), ("constant", 0), ("hidden", 1)])
def test_memory_is_needed_only_for_rewards_that_the_latest_step_does_not_explain(kind, need):
    torch.manual_seed(0)
    steps = Steps(random_batch([15] * 8))
    model = RewardModel(2, steps.actions.shape[-1])
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(250):
        tokens = torch.randn(1, 128, 2).sign()
        rewards = {"seen": tokens[..., 0], "constant": torch.ones(1, 128)}
        rewards["hidden"] = torch.randn(1, 128).sign()
        optimizer.zero_grad()
        model.loss(steps, tokens, rewards[kind][..., None, None]).backward()
        optimizer.step()
    assert model.memory_need == need
    assert model.noise == pytest.approx(need, abs=0.05)


@pytest.mark.parametrize("error", [0.0, 1.0])
def test_only_the_last_step_of_the_longest_episodes_is_an_end_and_only_if_memory_is_needed(error):
    batch = random_batch([4, 2])
    batch.dones[:] = False
    steps = Steps(batch)
    model = RewardModel(2, steps.actions.shape[-1])
    model.latest_time.fill_(4)
    model.moments.nu[:] = torch.tensor([1.0, error])
    ends = model.ends_with_time_limit(steps)[steps.acted]
    assert ends.tolist() == [0, 0, 0, error, 0, 0]


@pytest.mark.parametrize(
    ("reward_rate", "end_rate", "noise", "longest", "horizon"),
    [
        (1, 0, 0, 1000, 200),  # 1,600 updates have added 100 steps
        (1, 0, 0, 150, 150),
        (1, 0, 0, 20, 100),
        (1, 0.003, 0, 1000, 500),  # ends supply 0.003 of the 0.005
        (1, 0.1, 0, 1000, 1000),
        (-1, 0.1, 0, 1000, 200),  # every step costs, so an end is no failure
        (0, 0.1, 0, 1000, 100),
        (1, 0.1, 1, 1000, 100),
    ],
)
def test_the_horizon_grows_only_where_rewards_are_dense_and_predictable(
    reward_rate, end_rate, noise, longest, horizon
):
    discount = AdaptiveDiscount()
    discount.updates.fill_(1600)
    discount.rates.mu[:] = torch.tensor([abs(reward_rate), max(0, reward_rate), end_rate])
    gamma = discount(torch.tensor(noise), torch.tensor(longest))
    assert 1 / (1 - gamma.item()) == pytest.approx(horizon, rel=1e-3)


@pytest.mark.parametrize(
    ("need", "shares"), [(0, [0.93, 0, 0.07]), (0.5, [0.5, 0.25, 0.25]), (1, [0, 0, 1])]
)
def test_windows_grow_with_the_need_for_memory(experiment, monkeypatch, need, shares):
    run = experiment(
        "DiskTrajDataset.short_window = 2",
        make_train_env=lambda: Counter((20,)),
        train_timesteps_per_epoch=20,
        max_seq_len=32,
        padded_sampling="clamped",
    )
    run.collect_new_training_data()
    monkeypatch.setattr(type(run.policy), "memory_need", need)
    run.data.on_end_of_collection(run)
    run.data.on_start_of_training(run)
    batches = [run.data.sample_batch(run.size_of_batches, seed) for seed in range(300)]
    lengths = np.array([batch.lengths.max() for batch in batches])
    assert [(lengths == one).mean() for one in (2, 8, 20)] == pytest.approx(shares, abs=0.06)
    for batch in batches:  # a window that starts in mid-episode shows the step before its first
        if batch.burn_in is not None:
            assert (batch.time_idxs[batch.burn_in == 0, 0] == 0).all()
