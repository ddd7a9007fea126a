"""The habits of scripts written for AMAGO, which must work with only the import renamed."""

import functools
import importlib
import math
import random
from argparse import ArgumentParser

import gin
import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import amago_like as amago
from amago_like import cli_utils
from amago_like.envs import AMAGOEnv
from amago_like.envs.amago_env import AMAGO_ENV_LOG_PREFIX
from amago_like.envs.exploration import EpsilonGreedy
from amago_like.hindsight import Relabeler
from amago_like.loading import DiskTrajDataset, RLData, RLDataset
from amago_like.nets.actor_critic import BaseActorHead, BaseCriticHead
from tests.probes import Counter, Noise
from tests.support import TINY, metric_rows, same_weights, stored

PUBLIC_NAMES = {
    "": "Experiment Agent TstepEncoder TrajEncoder ExplorationWrapper __version__ register_agent",
    "agent": (
        "Agent BaseAgent MultiTaskAgent Multigammas binary_filter exp_filter leaky_relu_filter"
    ),
    "envs": "AMAGOEnv SequenceWrapper EnvCreator ReturnHistory SpecialMetricHistory",
    "envs.amago_env": (
        "AMAGOEnv SequenceWrapper EnvCreator ReturnHistory SpecialMetricHistory "
        "AMAGO_ENV_LOG_PREFIX"
    ),
    "envs.exploration": "ExplorationWrapper EpsilonGreedy BilevelEpsilonGreedy",
    "envs.env_utils": (
        "DummyAsyncVectorEnv AlreadyVectorizedEnv space_convert extend_box_obs_space_by"
    ),
    "envs.builtin": (
        "toy_gym tmaze mazerunner popgym_envs half_cheetah_v4_vel gymnax_envs metaworld_ml "
        "ale_retro babyai"
    ),
    "loading": (
        "RLDataset DiskTrajDataset MixtureOfDatasets DoNothingDataset RLData Batch "
        "RLData_pad_collate MAGIC_PAD_VAL load_traj_from_disk get_path_to_trajs"
    ),
    "hindsight": "Timestep Trajectory FrozenTraj Relabeler NoOpRelabeler",
    "nets.tstep_encoders": "TstepEncoder FFTstepEncoder CNNTstepEncoder",
    "nets.traj_encoders": (
        "TrajEncoder FFTrajEncoder GRUTrajEncoder MambaTrajEncoder TformerTrajEncoder "
        "IdentityTrajEncoder"
    ),
    "nets.transformer": (
        "SelfAttention VanillaAttention FlashAttention SlidingWindowFlexAttention "
        "ClippedSlidingSinkAttention SigmaReparam LearnablePosEmb"
    ),
    "nets.cnn": "CNN NatureishCNN DrQCNN GridworldCNN IMPALAishCNN DrQv2Aug",
    "nets.actor_critic": (
        "Actor ResidualActor NCritics NCriticsTwoHot PopArtLayer BaseActorHead BaseCriticHead"
    ),
    "nets.policy_dists": (
        "PolicyOutput Discrete TanhGaussian Beta GMM Multibinary DiscreteLikeContinuous"
    ),
    "nets.ff": "MLP FFBlock Normalization SimNorm",
    "nets.utils": "InputNorm symlog symexp activation_switch add_activation_log",
    "nets.goal_embedders": "FFGoalEmb TokenGoalEmb",
    "utils": "AdamWRel AmagoWarning call_async_env",
}


@pytest.mark.parametrize("path", PUBLIC_NAMES)
def test_names_are_reached_by_import_and_from_the_bare_package(path):
    module = importlib.import_module(f"amago_like.{path}".rstrip("."))
    assert functools.reduce(getattr, path.split(".") if path else [], amago) is module
    assert [name for name in PUBLIC_NAMES[path].split() if not hasattr(module, name)] == []


@gin.configurable
class QuietMiddle(EpsilonGreedy):
    def __init__(self, env, horizon=gin.REQUIRED, eps_end=0.01):
        self.horizon, self.seen = horizon, []
        super().__init__(env, eps_start=1.0, eps_end=eps_end, steps_anneal=1e5)

    def current_eps(self, local_step):
        current = super().current_eps(local_step)
        assert local_step.shape == (1,) and local_step.dtype == np.int64
        if local_step > 0 and local_step < self.horizon:
            current[:] = 0
        self.seen.append(float(current[0]))
        return current


def test_an_exploration_subclass_gets_one_env_and_a_writable_epsilon(experiment):
    run = experiment(
        "QuietMiddle.horizon = 2", exploration_wrapper_type=QuietMiddle, make_train_env=Counter
    )
    run.collect_new_training_data()
    by_env = run.train_envs.call("seen")
    assert [[eps > 0 for eps in seen[:5]] for seen in by_env] == [
        [True, False, True, True, False]
    ] * 4
    assert len({seen[0] for seen in by_env}) == 4


class Sloppy(gym.Env):
    """No parent constructor, no seeding, and attributes that clash with a wrapper's."""

    def __init__(self):
        self.env, self.env_name, self.suggested_max_seq_len = None, "its own name", 77
        self.observation_space = gym.spaces.Box(0, 1, (1,))
        self.action_space = gym.spaces.Discrete(2)
        self.reset()

    def reset(self, *args, **kwargs):
        self.current_task = random.choice(["go left", "go [right], fast"])
        return [random.random()], {}

    def step(self, action):
        logged = {"Won": True, "Parts": [1, 3]}
        return [0.5], 1, True, False, {f"{AMAGO_ENV_LOG_PREFIX} {k}": v for k, v in logged.items()}


class NamedByTask(AMAGOEnv):
    def __init__(self, env, **kwargs):
        super().__init__(env=env, **kwargs)

    @property
    def env_name(self):
        return self.env.current_task


@pytest.mark.parametrize("kwargs", [{}, {"env_name": "unused"}])
def test_a_read_only_env_name_over_a_sloppy_env_in_workers(experiment, kwargs):
    makers = [lambda: NamedByTask(gym.wrappers.TimeLimit(Sloppy(), 9), **kwargs)] * 4
    run = experiment(make_train_env=makers, make_val_env=makers, env_mode="async", epochs=1)
    run.learn()
    metrics = run.evaluate_test(makers, timesteps=10)
    assert (
        metrics["Average Won in go [right], fast"] == 1 and metrics["Average Parts in go left"] == 2
    )
    firsts = [trajectory.obs["observation"][0, 0] for trajectory in stored(run.folder.path)]
    assert len(set(firsts)) == 100


def test_attributes_are_forwarded_through_gymnasiums_wrappers():
    env = AMAGOEnv(gym.wrappers.TimeLimit(Sloppy(), 9), env_name="x")
    assert (
        env.suggested_max_seq_len == 77 and env.env.current_task == env.env.unwrapped.current_task
    )
    with pytest.raises(AttributeError, match="no_such_thing"):
        _ = env.no_such_thing


def test_a_relabeler_may_delete_a_key_and_shorten_every_field(experiment, tmp_path):
    class Shortens(Relabeler):
        def __init__(self):
            pass

        def relabel(self, traj):
            del traj.obs["achieved"]
            traj.rews[0], traj.rl2s[1, 0], traj.dones[0] = 9, 9, True
            traj.obs = {key: value[:2] for key, value in traj.obs.items()}
            traj.rl2s, traj.time_idxs = traj.rl2s[:2], traj.time_idxs[:2]
            traj.rews, traj.dones, traj.actions = traj.rews[:1], traj.dones[:1], traj.actions[:1]
            return traj

    space = gym.spaces.Dict(obs=gym.spaces.Box(0, 1, (2,)), achieved=gym.spaces.Box(0, 1, (2,)))
    dataset = DiskTrajDataset(tmp_path, "data", 100, relabeler=Shortens())
    run = experiment(
        "FFTstepEncoder.specify_obs_keys = ['obs']",
        make_train_env=lambda: Noise(space),
        dataset=dataset,
    )
    run.learn()
    batch = next(iter(run.init_dloaders()))
    assert run.grad_update_counter == 12 and batch.rews.tolist() == [[[9]]] * 6


def test_an_offline_dataset_may_share_memory_and_come_up_one_short(experiment):
    source = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)

    class Offline(RLDataset):
        save_new_trajs_to = None

        def __init__(self):
            super().__init__()

        def get_description(self):
            return "offline"

        def sample_random_trajectory(self):
            start = random.choice([0, 10])  # the second episode ends the data
            rows = torch.from_numpy(source)[start:]
            return RLData(
                obs={"observation": rows[:11]},
                actions=torch.eye(3)[torch.arange(10) % 3],
                rews=rows[:10, :1],
                dones=torch.zeros(10, 1, dtype=torch.bool),
                time_idxs=torch.arange(10)[:, None],
            )

    before = source.copy()
    run = experiment(dataset=Offline(), start_collecting_at_epoch=float("inf"))
    run.learn()
    assert (run.grad_update_counter, run.outcome["total_frames"]) == (12, 0) and (
        source == before
    ).all()


@gin.configurable
class TokensAndPixels(amago.TstepEncoder):
    def __init__(self, obs_space, rl2_space, emb_dim=16):
        super().__init__(obs_space=obs_space, rl2_space=rl2_space)
        words = obs_space["mission"]
        self.cnn = amago.nets.cnn.GridworldCNN(
            img_shape=obs_space["image"].shape, channels_first=False, activation="leaky_relu"
        )
        self.words = amago.nets.goal_embedders.TokenGoalEmb(
            words.shape[0], 1, words.low.min(), words.high.max()
        )
        width = (
            self.cnn(self.cnn.blank_img).shape[-1]
            + self.words.goal_emb_dim
            + self.rl2_space.shape[-1]
        )
        self.merge, self.idle, self._emb_dim = nn.Linear(width, emb_dim), nn.Linear(2, 2), emb_dim

    @property
    def emb_dim(self):
        return self._emb_dim

    def inner_forward(self, obs, rl2s, log_dict=None):
        assert obs["image"].dtype == torch.uint8 and obs["mission"].dtype == torch.int32
        parts = [self.cnn(obs["image"]), self.words(obs["mission"].unsqueeze(-1)), rl2s]
        amago.nets.utils.add_activation_log("image", parts[0], log_dict)
        return self.merge(torch.cat(parts, -1))


def test_a_users_encoder_gets_unchanged_dtypes_and_may_leave_a_layer_idle(experiment):
    space = gym.spaces.Dict(
        image=gym.spaces.Box(0, 255, (7, 7, 3), np.uint8),
        mission=gym.spaces.Box(0, 31, (9,), np.int32),
    )
    run = experiment(
        "TokensAndPixels.emb_dim = 8",
        make_train_env=lambda: Noise(space),
        tstep_encoder_type=TokensAndPixels,
        epochs=1,
    )
    run.learn()
    assert len(metric_rows(run.folder.path, "train-update/activation-image-std")) == 4


class MyActor(BaseActorHead):
    def __init__(self, state_dim, action_dim, discrete, gammas):
        super().__init__(state_dim, action_dim, discrete, gammas)
        self.linear = nn.Linear(state_dim + 4, self.num_gammas * self.policy_dist.input_dimension)

    def actor_network_forward(self, state, log_dict=None, straight_from_obs=None):
        joined = torch.cat([state, *straight_from_obs.values()], -1)
        return self.linear(joined).unflatten(-1, (self.num_gammas, -1))


class MyCritics(BaseCriticHead):
    def __init__(self, state_dim, action_dim, discrete, gammas, num_critics):
        super().__init__(state_dim, action_dim, discrete, gammas, num_critics)
        self.linear = nn.Linear(state_dim + action_dim, num_critics)

    def critic_network_forward(self, state, action, log_dict=None):
        states = state[None, :, :, None].expand(*action.shape[:-1], -1)
        return self.linear(torch.cat([states, action], -1)).transpose(-1, -2).unsqueeze(-1)


class WithAuxiliaryLoss(amago.Agent):
    def init_extra_networks(self):
        self.auxiliary = nn.Parameter(torch.ones(()))

    def forward(self, batch, log_step):
        return super().forward(batch, log_step) + self.auxiliary


@pytest.mark.parametrize("actions", [gym.spaces.Discrete(3), gym.spaces.Box(-1, 1, (2,))])
def test_users_heads_and_an_extra_loss_are_trained(experiment, actions):
    for name, value in [
        ("actor_type", MyActor),
        ("critic_type", MyCritics),
        ("pass_obs_keys_to_actor", ["observation"]),
    ]:
        gin.bind_parameter(f"amago.agent.Agent.{name}", value)
    run = experiment(
        agent_type=WithAuxiliaryLoss, make_train_env=lambda: Noise(action_space=actions)
    )
    before = [parameter.clone() for parameter in run.policy.trainable_params]
    run.learn()
    assert run.policy.auxiliary < 1
    assert not any(map(torch.equal, before, run.policy.trainable_params))
    assert same_weights(
        amago.load_policy(run.folder.path).agent.state_dict(), run.policy.state_dict()
    )


def parse(tmp_path, *more):
    flags = (
        "--run_name r --epochs 2 --batches_per_epoch 2 --timesteps_per_epoch 20 --parallel_actors 2"
    )
    return cli_utils.add_common_cli(ArgumentParser()).parse_args(
        [*flags.split(), "--buffer_dir", str(tmp_path), *more]
    )


@pytest.mark.parametrize(("agent", "logging"), [("agent", ["--no_log"]), ("multitask", [])])
def test_a_whole_script_with_loose_numbers_and_locked_gin(tmp_path, agent, logging):
    import wandb

    args = parse(tmp_path, "--trials", "2", "--agent_type", agent, "--configs", str(TINY), *logging)
    config = {
        "amago.agent.Multigammas.discrete": [0.1, 0.9],
        "amago.nets.actor_critic.NCriticsTwoHot.min_return": None,
        "amago.nets.actor_critic.NCriticsTwoHot.max_return": 500,
        "amago.nets.policy_dists.Discrete.clip_prob_high": 1,
        "amago.nets.transformer.LearnablePosEmb.max_time_idx": 1e2,
        "amago.nets.traj_encoders.TformerTrajEncoder.pos_emb": "learnable",
        f"{amago.get_tstep_encoder_cls('ff').__module__}.FFTstepEncoder.hide_rl2s": True,
        "binary_filter.threshold": 0.1,
    }
    attention = amago.nets.transformer.VanillaAttention
    types = {
        "traj_encoder_type": cli_utils.switch_traj_encoder(
            config, args.traj_encoder, 64, 2, attention_type=attention
        ),
        "tstep_encoder_type": cli_utils.switch_tstep_encoder(config, "ff", d_hidden=16),
        "agent_type": cli_utils.switch_agent(config, args.agent_type, reward_multiplier=100),
        "exploration_wrapper_type": cli_utils.switch_exploration(
            config, "bilevel", rollout_horizon=math.inf
        ),
    }
    cli_utils.use_config(config, args.configs)
    args.env_mode = "sync"
    for trial in range(args.trials):
        make = functools.partial(Noise, longest=20)
        run = cli_utils.create_experiment_from_cli(
            args,
            make,
            make,
            8,
            "group",
            f"r{trial}",
            traj_save_len=8,
            val_timesteps_per_epoch=10,
            **types,
        )
        assert gin.config_is_locked() and run.DEVICE.index in (None, 0)
        with cli_utils.switch_async_mode(run, args.mode):
            run.start()
            run.learn()
            assert (wandb.run is None) == bool(logging)
            assert run.evaluate_test(make, timesteps=10, render=False)["Episodes"] >= 2
            run.delete_buffer_from_disk()
            wandb.finish()
        assert run.policy.traj_encoder.emb_dim == 32  # the file wins over the script
        assert run.policy.reward_multiplier == 100 and run.grad_update_counter == 4
        assert not (run.folder.path / "buffer" / "fifo").exists()


@pytest.mark.filterwarnings("ignore:There are no weights")
def test_the_async_modes_meet_through_the_run_folder(tmp_path):
    cli_utils.use_config({}, [str(TINY)])
    types = amago.Agent, amago.get_tstep_encoder_cls("ff"), amago.get_traj_encoder_cls("rnn")
    actor, learner = (
        cli_utils.switch_async_mode(
            cli_utils.create_experiment_from_cli(
                parse(tmp_path, "--no_log"), [Noise] * 2, [Noise] * 2, 8, "g", "r", *types
            ),
            mode,
        )
        for mode in ("collect", "learn")
    )
    assert actor.epochs >= 10**6 and not actor.has_dset_edit_rights and learner.parallel_actors == 1
    with actor, learner:
        actor.epochs = 2
        actor.learn()
        learner.learn()
        actor.read_latest_policy()
    assert (actor.grad_update_counter, learner.grad_update_counter) == (0, 4)
    assert same_weights(actor.policy.state_dict(), learner.policy.state_dict())


def test_registries_refuse_duplicates_and_feed_the_command_line(tmp_path):
    @amago.register_traj_encoder("mine")
    @gin.configurable
    class Mine(amago.nets.traj_encoders.IdentityTrajEncoder):
        def __init__(self, tstep_dim, max_seq_len, memory_size=0, n_layers=0):
            super().__init__(tstep_dim, max_seq_len)
            self.sizes = memory_size, n_layers

    config = {}
    chosen = cli_utils.switch_traj_encoder(
        config, parse(tmp_path, "--traj_encoder", "mine").traj_encoder, 5, 6
    )
    cli_utils.use_config(config)
    assert chosen(1, 1).sizes == (5, 6) and "mine" in amago.list_registered_traj_encoders()
    with pytest.raises(ValueError, match="already registered"):
        amago.register_traj_encoder("mine")(Mine)
    with pytest.raises(KeyError, match="transformer"):
        amago.get_traj_encoder_cls("tranformer")
