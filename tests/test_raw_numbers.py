"""Badly scaled features and one-off glitches do no harm, and ordinary numbers pass unchanged."""

import itertools
import warnings

import gin
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.fx.experimental.proxy_tensor import make_fx

from amago_like import load_policy
from amago_like.agent.reward_guard import RewardGuard
from amago_like.envs import Oracle
from amago_like.errors import AmagoWarning
from amago_like.loading import Batch
from amago_like.nets.layers.calibration import InputRescale
from amago_like.nets.layers.statistics import InputNorm
from amago_like.trajectory import Trajectory
from tests import test_learning
from tests.methods.dreamer import test_learning as test_dreamer_learning
from tests.methods.ppo import test_learning as test_ppo_learning
from tests.methods.presets import DAGGER, DREAMER, PPO
from tests.support import collate, metric_rows, same_weights, two_ranks

pytestmark = pytest.mark.filterwarnings("ignore:A reward of")


class NameTheBit(gym.Env):
    """Shows `offset + scale * bit`. Naming it pays 1 and missing a 1 costs 1: guessing earns 0.5.

    `glitch` replaces the observation or the reward at the 20th tick of `clock`.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, offset=0, scale=1, glitch=None, clock=None):
        self.values, self.glitch, self.clock = (offset, offset + scale), glitch, clock
        self.observation_space = spaces.Box(*self.values, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = int(self.np_random.integers(2))
        self.odd = self.glitch if self.glitch and next(self.clock) == 20 else {}
        return [self.odd.get("observation", self.values[self.bit])], {}

    def step(self, action):
        reward = 1 if action == self.bit else -self.bit
        return [self.values[0]], self.odd.get("reward", reward), True, False, {}


class BitOracle(Oracle):
    def act(self, observation):
        return self.env.bit


METHODS = {
    "actor-critic": (*test_learning.QUICK, "Agent.reward_multiplier = None"),
    "ppo": (*PPO, *test_ppo_learning.QUICK),
    "dreamer": (*DREAMER, *test_dreamer_learning.QUICK),
    "dagger": (*DAGGER, *test_learning.QUICK, "Experiment.train_timesteps_per_epoch = 4"),
}
EPOCHS = {"actor-critic": 6, "ppo": 10, "dreamer": 30, "dagger": 8}
SCALES = {"tidy": (0, 1), "offset": (1000, 1), "float64": (1e12, 1e-2), "tiny": (0, 1e-8)}
GLITCHES = {"observation": {"observation": -9999}, "reward": {"reward": -1e6}}


def trained(experiment, method, *bindings, numbers=(0, 1), glitch=None, **options):
    gin.bind_parameter("DAgger.oracle_type", BitOracle)
    clock = itertools.count()
    run = experiment(
        *(line for line in (*METHODS[method], *bindings) if "oracle_type" not in line),
        make_train_env=lambda: NameTheBit(*numbers, glitch, clock),
        make_val_env=lambda: NameTheBit(*numbers),
        **{"target_score": 0.95, "epochs": EPOCHS[method]} | options,
    )
    run.learn()
    return run


@pytest.mark.probe
@pytest.mark.parametrize(
    ("method", "scale"),
    [*itertools.product(["actor-critic", "ppo", "dagger"], SCALES), ("dreamer", "float64")],
)
def test_a_feature_is_learned_at_any_offset_and_scale(experiment, method, scale):
    assert trained(experiment, method, numbers=SCALES[scale]).outcome["score"] >= 0.95


@pytest.mark.filterwarnings("ignore:Settings have changed")
def test_a_run_that_has_rescaled_a_feature_loads_resumes_and_is_started_from(experiment):
    def started(**options):
        return experiment(make_train_env=lambda: NameTheBit(1000), **options)

    (run := started(run_name="a")).learn()
    assert any("calibration" in name for name in run.policy.state_dict())
    others = started(run_name="a", resume=True), started(init_from=run.folder.path)
    for agent in (load_policy(run.folder.path).agent, *(one.policy for one in others)):
        assert same_weights(agent.state_dict(), run.policy.state_dict())


@pytest.mark.probe
@pytest.mark.filterwarnings("ignore:Env .* observed")
@pytest.mark.parametrize("glitch", GLITCHES)
@pytest.mark.parametrize("method", ["actor-critic", "ppo", "dreamer"])
def test_one_glitch_does_not_spoil_a_run(experiment, method, glitch):
    assert trained(experiment, method, glitch=GLITCHES[glitch]).outcome["score"] >= 0.95


@pytest.mark.probe
@pytest.mark.parametrize(
    ("off", "fault"),
    [
        ("InputRescale.batches = 0", {"numbers": SCALES["float64"]}),
        ("RewardGuard.trusted = None", {"glitch": GLITCHES["reward"]}),
    ],
    ids=["feature", "reward"],
)
def test_without_the_protection_nothing_is_learned(experiment, off, fault):
    # A policy that drifts is right now and then, so no run may stop at a lucky validation.
    def held(*bindings):
        run = trained(experiment, "actor-critic", *bindings, target_score=None, epochs=16, **fault)
        rows = metric_rows(run.folder.path, "val/Score")
        return np.mean([row["val/Score"] for row in rows[-10:]])

    assert held() >= 0.95
    assert held(off) < 0.75


def test_one_warning_names_a_value_outside_its_space(experiment):
    def env():  # each of the envs has a glitch
        return NameTheBit(glitch={"observation": 1e30}, clock=itertools.count())

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        experiment(make_train_env=env, epochs=1).learn()
    (message,) = (str(one.message) for one in caught if one.category is AmagoWarning)
    assert "observed 1e+30 in 'observation'[0], outside its space's [0.0, 1.0]" in message


# Observations


def bits(offset, scale, rows=100):
    return offset + scale * (torch.arange(rows, dtype=torch.float64) % 2)[:, None]


@pytest.mark.parametrize(
    ("offset", "scale"), [(1000, 1), (-1e6, 0.125), (2**50, 1), (0, 1e-8), (0, 1e-200), (0, 1e200)]
)
def test_a_raw_feature_is_scaled_and_its_ordinary_neighbours_are_not(offset, scale):
    values = torch.cat([bits(offset, scale), bits(-0.3, 0.1), bits(0, 255), bits(5, 0)], 1)
    (layer := InputRescale(4)).observe(values)
    assert layer(values)[:2, 0].tolist() == [-1, 1]
    assert torch.equal(layer(values)[:, 1:], values[:, 1:].float())


@pytest.mark.parametrize("glitch", [1e300, 1e30, -9999, 0])
def test_glitches_and_padding_do_not_count_towards_a_range(glitch):
    values, real = bits(1000, 1), (torch.arange(100) < 80)[:, None]
    values[7:10], values[80:] = glitch, 4
    (layer := InputRescale(1)).observe(values, real)
    assert layer(values)[:2, 0].tolist() == [-1, 1] and layer(values).isfinite().all()


def test_a_range_grows_over_the_first_batches_and_is_then_fixed():
    layer = InputRescale(1, batches=2)
    for value in (1000, 1004, 1010):
        layer.observe(bits(value, 0))
    assert layer(torch.tensor([[1000], [1004], [1010]])).flatten().tolist() == [-1, 1, 4]


def test_a_scaling_travels_with_the_weights_and_loaded_weights_keep_theirs():
    raw, tidy, loaded = (InputRescale(1) for _ in range(3))
    raw.observe(bits(1000, 1))
    tidy.observe(bits(0, 1))
    assert not tidy.state_dict()
    for source, expected in (raw, [-1, 1]), (tidy, [1000, 1001]):
        loaded.load_state_dict(source.state_dict())
        loaded.observe(bits(5000, 1))
        assert loaded(bits(1000, 1, 2).float()).flatten().tolist() == expected


def test_a_graph_recorded_before_the_scaling_follows_it():
    layer, values = InputRescale(1), bits(1000, 1).float()
    recorded = make_fx(layer)(values)
    layer.observe(values)
    assert recorded(values)[:2, 0].tolist() == [-1, 1]


@pytest.mark.parametrize("glitch", [1e30, 1e6, -9999])
def test_running_statistics_leave_out_a_glitch_but_not_a_rare_cue(glitch):
    values = torch.cat([bits(0, 1), bits(0, 0), bits(0, 5000)], 1).float()
    values[:2, 0], values[0, 1] = glitch, 100
    (norm := InputNorm(3, beta=1)).update_stats(values)
    assert norm.mu.tolist() == [0.5, 1, 2500]


# Rewards


def episode(usual, step=0, reward=None):
    rl2s = np.zeros((201, 2), np.float32)
    rl2s[1:, 0] = usual
    rl2s[1 + step, 0] = usual if reward is None else reward
    return Trajectory({"observation": np.zeros((201, 3), np.float32)}, rl2s)


def guarded(guard, usual, step, reward):
    batch = collate([episode(usual, step, reward), episode(usual)])
    found = guard(batch)
    assert torch.equal(found.rews, found.rl2s[:, 1:, :1]) and batch.rews[0, step] == reward
    assert (found.rews != batch.rews).sum() <= 1
    return found.rews[0, step].item()


@pytest.mark.parametrize(
    ("usual", "reward"), [(0, 100), (-0.1, 100), (1e-4, -1000), (900, 5000), (1e8, 1e9)]
)
def test_a_rare_reward_of_plausible_size_is_kept(usual, reward):
    assert guarded(RewardGuard(), usual, 5, reward) == reward


@pytest.mark.parametrize(("usual", "clipped"), [(0, -1), (0.25, -0.5), (500, -1000)])
def test_a_glitch_stays_clipped_however_often_it_is_replayed(usual, clipped):
    guard = RewardGuard()
    with pytest.warns(AmagoWarning, match=r"A reward of -1e\+06") as caught:
        assert {guarded(guard, usual, 5, -1e6) for _ in range(10)} == {clipped}
    assert len(caught) == 1


def test_a_huge_reward_is_accepted_once_three_transitions_have_paid_it():
    guard, resumed = RewardGuard(), RewardGuard()
    assert [guarded(guard, -1, step, 1e6) for step in (5, 9, 5, 70, 5)] == [2, 2, 2, 1e6, 1e6]
    resumed.load_state_dict(guard.state_dict())
    assert guarded(resumed, -1, 8, 1e6) == 1e6 and guarded(resumed, -1, 8, 2.0**90) == 2e6


def test_so_it_is_in_on_policy_data():
    guard, fragments = RewardGuard(), [episode(-1), episode(-1, 5, 1e6)]
    found = [guard.of_fresh(fragments, iteration)[1].rews[5, 0] for iteration in range(4)]
    assert found == [2, 2, 1e6, 1e6]


def test_updates_read_no_value_on_the_host():
    """The meta device has shapes and no values."""
    batch = collate([episode(0)]).to("meta")
    assert isinstance(RewardGuard().to("meta")(batch), Batch)
    InputRescale(3).to("meta").observe(batch.obs["observation"][0])
    InputNorm(3).to("meta").update_stats(batch.obs["observation"])


def test_ranks_agree_whichever_of_them_saw_what(launch):
    for child in [launch(__file__, fork=True, **names) for names in two_ranks()]:
        assert "[-1.0, 1.0] 1000000.0" in child.finish()


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    rank, layer, guard = torch.distributed.get_rank(), InputRescale(1), RewardGuard()
    layer.observe(bits(1000 + rank, 0))
    guarded(guard, 0, 5, 1e6 * rank)
    print(layer(bits(1000, 1, 2)).flatten().tolist(), guard.calibration.max().item())
    torch.distributed.destroy_process_group()
