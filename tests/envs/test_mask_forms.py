import gin
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from amago_like import load_policy
from amago_like.envs import AMAGOEnv, Oracle
from amago_like.errors import AmagoWarning, ConfigError, EnvError
from amago_like.methods.dreamer.actors import action_distribution
from amago_like.saved_runs import evaluate_run
from amago_like.spaces import action_codec
from amago_like.spaces.masks import MaskReader
from tests.methods.presets import DAGGER, DREAMER, PPO
from tests.support import ACTION_SPACES, stored

BITS, PARTS, MIXED = spaces.MultiBinary(2), ACTION_SPACES["multidiscrete"], ACTION_SPACES["dict"]


class Strict(gym.Env):
    """Forbids other actions at each step, and fails if one is taken."""

    observation_space = spaces.Discrete(3)

    def __init__(self, action_space=ACTION_SPACES["discrete"]):
        self.action_space = action_space

    def rules(self):
        choices, bits = np.arange(3) != self.t % 3, np.int8([2, self.t % 2])
        if self.action_space == MIXED:
            return {"a": choices, "b": (None, bits)}
        return bits if self.action_space == BITS else choices

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = int(self.np_random.integers(3))
        return self.t % 3, {"legal": self.rules()}

    def step(self, action):
        if self.action_space == MIXED:
            assert action["a"] != self.t % 3 and action["b"][1][1] == self.t % 2
        else:
            assert action[1] == self.t % 2 if self.action_space == BITS else action != self.t % 3
        self.t += 1
        return self.t % 3, 1.0, self.t == 6, False, {"legal": self.rules()}


class WithMethod(Strict):
    action_masks = Strict.rules


class Lenient(WithMethod):
    def step(self, action):
        return super().step((self.t + 1) % 3)


@gin.configurable
class Next(Oracle):
    def act(self, observation):
        return int(observation + 1) % 3


@pytest.mark.parametrize(
    ("space", "mask", "flat"),
    [
        (spaces.Discrete(3), [True, False, True], "101"),
        (PARTS, [[0, 1, 1], [1, 0]], "01110"),
        (PARTS, (np.int8([0, 1, 1]), np.int8([1, 0])), "01110"),
        (PARTS, np.array([np.ones(3), np.zeros(2)], object), "11100"),
        (BITS, [1, 0], "1110"),
        (BITS, [[0, 1], [1, 1]], "0111"),
        (BITS, np.int8([1, 2]), "0111"),
        (MIXED, {"a": [0, 1, 0]}, "0101111"),
        (MIXED, {"b": (None, [0, 1]), "a": [0, 1, 0]}, "0101011"),
        (MIXED, [0, 1, 0, 0, 1], "0101011"),
        (spaces.Tuple([spaces.Discrete(2)] * 2), ([0, 1], None), "0111"),
    ],
)
def test_each_form_gives_an_entry_for_each_choice(space, mask, flat):
    assert MaskReader(action_codec(space)).read(mask).tolist() == [one == "1" for one in flat]


@pytest.mark.parametrize("mask", [[1, 1], {"c": [1]}, {"a": [0, -np.inf, 0]}, "all", 1])
def test_a_mask_that_fits_no_form_is_refused(mask):
    with pytest.raises(ConfigError, match="mask does not fit"):
        MaskReader(action_codec(MIXED)).read(mask)


@pytest.mark.parametrize(
    ("bindings", "space"),
    [
        ((), MIXED),
        (["Experiment.agent_type = @AutoAgent"], BITS),
        ([*PPO, "PPOAgent.kl_coeff = 0.1"], MIXED),
        (DREAMER, MIXED),
        ([DAGGER[0], *DAGGER[4:], "DAgger.oracle_type = @Next"], spaces.Discrete(3)),
    ],
    ids=["agent", "auto", "ppo", "dreamer", "planner"],
)
def test_no_method_takes_an_illegal_action(experiment, bindings, space):

    def make():
        return gym.wrappers.TimeLimit(WithMethod(space), 5)

    run = experiment(*bindings, make_train_env=make, epochs=1, train_timesteps_per_epoch=8)
    losses = [row["train-update/Loss"] for row in run.learn() if "train-update/Loss" in row]
    assert losses and np.abs(losses).max() < 1e5
    policy, env = load_policy(run.folder.path, sample=True), WithMethod(space)
    observation, ended = env.reset(seed=0)[0], False
    with pytest.raises(EnvError, match="action_mask="):
        policy.act(observation)
    while not ended:
        observation, _, ended, *_ = env.step(policy.act(observation, 1, env.action_masks()))


def test_dreamer_gives_what_is_illegal_no_probability():
    family, legal = action_distribution(spaces.Discrete(3)), torch.tensor([1, 0, 1])
    log_probs, entropy = family.log_prob_and_entropy(torch.zeros(3), torch.eye(3), legal)
    assert log_probs.exp().tolist() == pytest.approx([0.5, 0, 0.5])
    assert entropy == pytest.approx(np.log(2))


def test_a_nested_mask_in_the_observation_is_joined():
    class Observed(Strict):
        observation_space = spaces.Dict(
            action_mask=spaces.Tuple([spaces.MultiBinary(3), spaces.MultiBinary(2)])
        )

        def reset(self, *, seed=None, options=None):
            return {"action_mask": ([0, 0, 1], [1, 0])}, {}

    assert AMAGOEnv(Observed(PARTS)).reset()[0].obs["action_mask"].tolist() == [[0, 0, 1, 1, 0]]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(("kind", "key"), [(WithMethod, None), (Strict, "legal")])
def test_a_vector_envs_masks_follow_its_resets(experiment, mode, kind, key):
    def make():
        return AMAGOEnv(SyncVectorEnv([lambda: kind(MIXED)] * 2, autoreset_mode=mode), mask_key=key)

    run = experiment(make_train_env=make, env_mode="already_vectorized", val_interval=None)
    run.collect_new_training_data()
    run.flush_trajectories()
    assert (episodes := stored(run.folder.path))
    for one in episodes:
        expected = np.arange(3) != one.obs["observation"][:-1, None]
        assert (one.obs["action_mask"][:-1, :3] == expected).all()


def test_a_run_that_began_without_masks_resumes_and_evaluates(experiment):
    options = {"run_name": "old", "epochs": 1, "train_timesteps_per_epoch": 8}
    run = experiment(make_train_env=lambda: AMAGOEnv(Lenient(), find_masks=False), **options)
    run.learn()
    with pytest.raises(ConfigError, match="AMAGOEnv.find_masks = False"):
        experiment(make_train_env=Lenient, resume=True, **options)
    (run.folder.ckpts / "settings.json").unlink()  # as in the first release
    assert experiment(make_train_env=Lenient, resume=True, **options).resumed
    experiment(make_train_env=Lenient, **options).load_checkpoint(0)
    assert "action_mask" in experiment(make_train_env=Lenient).train_envs.obs
    gin.clear_config()
    assert evaluate_run(run.folder.path, env=Lenient, episodes=2)["score"] > 0
    with pytest.warns(AmagoWarning, match="ignores action_mask"):
        assert load_policy(run.folder.path).act(0, action_mask=[1, 1, 1]) in range(3)
