import gc
import weakref
from contextlib import closing

import gin
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from amago_like import load_policy
from amago_like.envs import AMAGOEnv, EnvPool, Oracle
from amago_like.envs.exploration import EpsilonGreedy
from amago_like.envs.makers import build_env, one_maker_each
from amago_like.envs.vector.group import EnvGroup
from amago_like.errors import ConfigError, EnvError
from amago_like.methods.dreamer.actors import action_distribution
from amago_like.spaces import action_codec
from amago_like.spaces.masks import MaskReader
from tests.methods.presets import DAGGER, DREAMER, PPO
from tests.probes import Counter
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


def test_an_override_must_say_whether_the_methods_masks_hold():
    class Own(AMAGOEnv):
        def inner_step(self, action):
            return super().inner_step(action)

    with pytest.raises(ConfigError, match="mask_key = 'action_masks'"):
        Own(WithMethod())
    assert Own(WithMethod(), mask_key="action_masks").is_masked


class InInfo(Strict):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"action_mask": self.rules()}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": self.rules()}


class OldWithMask(InInfo):
    """Its first action is free, since its reset has no `info`."""

    def reset(self):
        self.is_first = True
        return super().reset()[0]

    def step(self, action):
        action, self.is_first = (self.t + 1) % 3 if self.is_first else action, False
        observation, reward, done, _, info = super().step(action)
        return observation, reward, done, info


class MaskedAtReset(InInfo):
    def rules(self):
        return np.arange(3) != self.forbidden

    def reset(self, *, seed=None, options=None):
        self.forbidden = 2 - getattr(self, "forbidden", 0)
        return super().reset(seed=seed)

    def step(self, action):
        assert action != self.forbidden
        self.t += 1
        return self.t % 3, 1.0, self.t == 6, False, {}


@pytest.mark.parametrize(
    "bindings",
    [(), PPO, DREAMER, [DAGGER[0], *DAGGER[4:], "DAgger.oracle_type = @Next"]],
    ids=["agent", "ppo", "dreamer", "planner"],
)
def test_every_method_honours_a_mask_in_info(experiment, bindings):
    run = experiment(*bindings, make_train_env=InInfo, epochs=1, train_timesteps_per_epoch=8)
    run.learn()
    policy = load_policy(run.folder.path, sample=True)
    assert [policy.act(0, action_mask=mask) for mask in np.eye(3)] == [0, 1, 2]


@pytest.mark.parametrize(
    "make",
    [
        OldWithMask,
        MaskedAtReset,
        lambda: AsyncVectorEnv([InInfo] * 2),
        *(
            lambda mode=mode, kind=kind: SyncVectorEnv([kind] * 2, autoreset_mode=mode)
            for mode in AutoresetMode
            for kind in (InInfo, MaskedAtReset)
        ),
    ],
)
def test_a_mask_in_info_is_found_in_every_kind_of_env(make):
    """The envs fail on an illegal action."""
    with closing(EnvPool(EnvGroup([lambda: build_env(make)]), 0, EpsilonGreedy)) as pool:
        pool.reset()
        allowed = [pool.step(np.zeros(pool.num_envs))[0]["action_mask"].mean() for _ in range(40)]
    assert min(allowed) == pytest.approx(2 / 3) and pool.episodes_ended >= 4


def test_a_mask_that_the_search_misses_is_refused(experiment):
    class Remote(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"_".join(["action", "mask"]): [1, 1, 0]}

    with pytest.raises(ConfigError, match="mask_key = 'action_mask'"):
        experiment(make_train_env=Remote).learn()
    run = experiment("AMAGOEnv.mask_key = 'action_mask'", make_train_env=Remote)
    assert run.train_envs.step(np.zeros(4))[0]["action_mask"].tolist() == [[1, 1, 0]] * 4


class Mentions(Counter):
    plays, gives_masks = 0, False

    def step(self, action):
        type(self).plays += 1
        return *super().step(action)[:4], {"action_mask": [1, 1, 0]} if self.gives_masks else {}


def test_an_env_that_mentions_masks_is_played_and_none_is_kept_alive(monkeypatch):
    def make():
        class Local(gym.Wrapper):
            def render(self):
                return env

        env = Local(Mentions())
        env.callback = lambda: env
        return env

    monkeypatch.setattr(Mentions, "plays", 0)
    envs = [weakref.ref(build().unwrapped) for build in one_maker_each(make, 4, "")]
    gc.collect()
    assert Mentions.plays == 4 * 32 and not any(env() for env in envs)
    monkeypatch.setattr(Mentions, "gives_masks", True)
    assert all(build().is_masked for build in one_maker_each(make, 2, ""))


def test_the_search_survives_a_dict_that_has_its_keys_as_attributes():
    class AttrDict(dict):
        __getattr__ = dict.__getitem__

    class Configured(Counter):
        config = AttrDict(size=1)

    assert not build_env(Configured).is_masked


class Reversed(gym.ActionWrapper):
    def action(self, action):
        return 2 - action


class Fewer(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = spaces.Discrete(2)


@pytest.mark.parametrize("wrapper", [Reversed, Fewer])
@pytest.mark.parametrize(("kind", "key"), [(InInfo, "action_mask"), (WithMethod, "action_masks")])
def test_a_mask_from_below_an_action_wrapper_needs_a_setting(wrapper, kind, key):
    for env in (wrapper(kind()), SyncVectorEnv([lambda: wrapper(kind())] * 2)):
        with pytest.raises(ConfigError, match=f"mask_key = '{key}'.*find_masks = False"):
            AMAGOEnv(env)
    assert not AMAGOEnv(wrapper(kind()), find_masks=False).is_masked
    assert AMAGOEnv(wrapper(kind()), mask_key=key).is_masked


def test_an_action_wrapper_may_give_masks_of_its_own():
    class Translated(Reversed):
        def reset(self, **arguments):
            observation, info = super().reset(**arguments)
            return observation, {"action_mask": info["action_mask"][::-1]}

    assert AMAGOEnv(Translated(InInfo())).is_masked


def test_a_mask_that_does_not_fit_names_the_way_out():
    with pytest.raises(ConfigError, match="does not fit.*find_masks = False"):
        AMAGOEnv(Fewer(InInfo()), mask_key="action_mask").reset()
