"""What the learner measures of its rewards, and the windows and discounts that follow."""

import numpy as np
import pytest
import torch

from amago_like.agent.discount import AdaptiveDiscount
from amago_like.agent.end_penalty import EndPenaltyCap
from amago_like.agent.reward_model import RewardModel
from amago_like.agent.steps import Steps
from amago_like.loading.replay.window_mix import WindowMix
from tests.probes import Counter
from tests.support import make_agent, random_batch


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
    memory_need, noise = model.need_and_noise()
    assert memory_need == need
    assert noise == pytest.approx(need, abs=0.05)


@pytest.mark.parametrize(("noisy_updates", "need"), [(300, 0.98), (20, 0)])
def test_a_need_for_memory_outlasts_the_noise_that_showed_it(noisy_updates, need):
    """The rewards turn constant, as they do once a policy remembers well."""
    torch.manual_seed(0)
    steps = Steps(random_batch([15] * 8))
    model = RewardModel(2, steps.actions.shape[-1])
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for update in range(noisy_updates + 250):
        rewards = torch.randn(1, 128, 1, 1).sign()
        rewards = rewards if update < noisy_updates else rewards.abs()
        optimizer.zero_grad()
        model.loss(steps, torch.randn(1, 128, 2).sign(), rewards).backward()
        optimizer.step()
    memory_need, noise = model.need_and_noise()
    assert noise < 0.1 and memory_need == pytest.approx(need, abs=0.01)


@pytest.mark.parametrize("error", [0.0, 1.0])
def test_only_the_last_step_of_the_longest_episodes_is_an_end_and_only_if_memory_is_needed(error):
    batch = random_batch([4, 2])
    batch.dones[:] = False
    steps = Steps(batch)
    model = RewardModel(2, steps.actions.shape[-1])
    model.latest_time.fill_(4)
    model.moments.nu[:] = torch.tensor([1.0, error, error])
    ends = model.ends_with_time_limit(steps, model.need_and_noise()[0])[steps.acted]
    assert ends.tolist() == [0, 0, 0, error, 0, 0]


@pytest.mark.parametrize(("end_rate", "need"), [(0.5, 1), (1 / 128, 0)])
def test_an_end_that_cannot_be_foreseen_calls_for_memory_only_if_it_is_common(end_rate, need):
    torch.manual_seed(0)
    steps = Steps(random_batch([15] * 8))
    model = RewardModel(2, steps.actions.shape[-1])
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(250):
        steps.dones = (torch.rand(1, 128, 1, 1) < end_rate).float()
        optimizer.zero_grad()
        model.loss(steps, torch.randn(1, 128, 2).sign(), -3 * steps.dones).backward()
        optimizer.step()
    assert model.need_and_noise()[0] == need


@pytest.mark.parametrize(
    ("varying", "paying", "gain", "end_rate", "noise", "longest", "horizon"),
    [
        (1, 1, 0, 0, 0, 1000, 300),  # each of 100 updates adds a step
        (1, 1, 0.15, 0, 0, 1000, 250),  # half of a clear gain
        (1, 1, 3, 0, 0, 1000, 190),
        (1, 1, -3, 0, 0, 1000, 300),
        (1, 1, 0, 0, 0, 150, 150),
        (1, 1, 0, 0, 0, 20, 100),
        (1, 1, 0, 0.001, 0, 1000, 1 / (1 / 300 - 0.002)),
        (1, 1, 3, 0.1, 0, 1000, 1000),
        (1, 0, 0, 0.1, 0, 1000, 300),  # every step costs, so an end is no failure
        (0, 1, 0, 0.1, 0, 1000, 200),
        (1, 1, 0, 0.1, 1, 1000, 200),
    ],
)
def test_the_horizon_grows_only_while_varied_and_predictable_rewards_fail_to_rise(
    varying, paying, gain, end_rate, noise, longest, horizon
):
    discount, noise = AdaptiveDiscount(), torch.tensor(noise)
    discount.horizon.fill_(200)
    discount.first_reward.fill_(-gain)
    discount.moments.mu[:] = torch.tensor([0, 0, varying, paying, end_rate])
    discount.moments.nu[0] = 1
    discount.move_horizon(noise, torch.tensor(1000))
    assert discount.horizon == 200  # the first updates leave it alone
    discount.updates.fill_(1000)
    for _ in range(100):
        discount.move_horizon(noise, torch.tensor(longest))
    assert 1 / (1 - discount(noise).item()) == pytest.approx(horizon, rel=1e-3)


@pytest.mark.parametrize(
    ("rewards", "updates", "last"),
    [
        ([0.5, -0.5, 0.5, -100], 0, -10),
        ([0.5, -0.5, 0.5, -100], 1535, -20),
        ([0.5, -0.5, 0.5, -100], 10**9, -100),
        ([0.5, -0.5, 0.5, -3], 0, -3),
        ([0.5, -0.5, 0.5, 100], 0, 100),
        ([0, 0, 0, -100], 0, -100),
        ([-0.01, -0.01, -0.01, -100], 0, -100),
    ],
)
def test_the_penalty_of_an_end_is_capped_at_first_and_only_beside_varied_rewards(
    rewards, updates, last
):
    batch = random_batch([4])
    batch.rews[0, :, 0] = torch.tensor(rewards)
    batch.rl2s[0, :, 0] = torch.tensor([0, *rewards])
    batch.dones[0, :, 0] = torch.tensor([False, False, False, True])
    cap = EndPenaltyCap()
    cap.updates.fill_(updates)
    assert cap(Steps(batch)).flatten()[:4].tolist() == pytest.approx([*rewards[:3], last])
    batch.dones[:] = False
    assert cap(Steps(batch)).flatten()[:4].tolist() == pytest.approx(rewards)


def test_adopted_weights_keep_their_horizon_but_not_their_time_limit():
    agent = make_agent(bindings=["Agent.reward_model = True"])
    agent.reward_model.latest_time.fill_(500)
    agent.reward_model.discount.horizon.fill_(300)
    agent.load_state_dict(agent.adopt_weights(agent.state_dict()))
    assert (agent.reward_model.latest_time, agent.reward_model.discount.horizon) == (0, 300)


def test_the_mean_return_counts_the_steps_until_the_discount_or_an_end_cuts_it_off():
    discount = AdaptiveDiscount()
    discount.moments.mu[:] = torch.tensor([0, 2, 0, 0, 0.5])
    returns = discount.mean_returns(torch.tensor([0, 0.5, 1]))
    assert returns.flatten().tolist() == pytest.approx([2, 2 / 0.75, 4])


def test_the_offset_is_what_the_longer_horizon_adds_to_an_average_value():
    model = RewardModel(2, 2)
    model.discount.horizon.fill_(200)
    model.discount.moments.mu[:] = torch.tensor([0, 2, 1, 0, 0])
    adapted = model.adaptation(torch.tensor([0.5, 0.99]))
    assert adapted.stretch == 2 and adapted.discounts.tolist() == pytest.approx([0.5, 0.995])
    assert adapted.offsets.flatten().tolist() == pytest.approx([0, 200], rel=1e-3)


def test_centring_lowers_every_target_by_the_offset_whatever_the_ends_and_traces():
    agent = make_agent(
        bindings=["Agent.reward_model = True", "Agent.n_step = None", "Agent.cut_traces = True"]
    )
    batch = random_batch([6, 3, 1])
    batch.dones[1, 2] = True
    steps, adapted = Steps(batch), agent.reward_model.adaptation(agent.gammas)
    left_out = torch.linspace(3, 9, len(agent.gammas))[:, None]
    adapted = adapted._replace(offsets=left_out, noise=torch.tensor(0.0))
    values, advantages = torch.randn(2, 1, len(steps.times), len(agent.gammas), 1)
    plain = agent._targets(steps, steps.rewards, values, advantages, None)
    centred = agent._targets(steps, steps.rewards, values - left_out, advantages, adapted)
    acted = steps.acted.flatten()
    torch.testing.assert_close((centred + left_out)[0, acted], plain[0, acted], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("mix", "shares"),
    [
        (WindowMix(0, 1), [0.5, 0.43, 0.07]),
        (WindowMix(0.7, 1), [0.3, 0.21, 0.49]),
        (WindowMix(1, 1), [0, 0, 1]),
        (WindowMix(0, 4.5), [0, 0.93, 0.07]),
    ],
)
def test_windows_grow_with_the_need_for_memory_and_with_traces(
    experiment, monkeypatch, mix, shares
):
    run = experiment(
        "DiskTrajDataset.short_window = 2",
        make_train_env=lambda: Counter((20,)),
        train_timesteps_per_epoch=20,
        max_seq_len=32,
        padded_sampling="clamped",
    )
    run.collect_new_training_data()
    monkeypatch.setattr(type(run.policy), "window_mix", mix)
    run.data.on_end_of_collection(run)
    run.data.on_start_of_training(run)
    batches = [run.data.sample_batch(run.size_of_batches, seed) for seed in range(300)]
    lengths = np.array([batch.lengths.max() for batch in batches])
    assert [(lengths == one).mean() for one in (2, 8, 20)] == pytest.approx(shares, abs=0.06)
    for batch in batches:  # a window that starts in mid-episode shows the step before its first
        if batch.burn_in is not None:
            assert (batch.time_idxs[batch.burn_in == 0, 0] == 0).all()
