"""What is recorded is what happened, in every mode of stepping."""

import cProfile
import functools
import pstats

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from amago_like.envs import AMAGOEnv, EnvCreator, SequenceWrapper
from amago_like.errors import ConfigError, EnvError
from amago_like.loading import read_trajectories
from amago_like.utils import call_async_env
from tests.probes import Counter, Faulty
from tests.support import fingerprint, stored

UNEVEN = [functools.partial(Counter, (length,), tag=length) for length in (3, 5, 8)]


def collect(experiment, makers, *bindings, **options):
    options = {"parallel_actors": 3, "train_timesteps_per_epoch": 40} | options
    run = experiment(*bindings, make_train_env=makers, val_interval=None, **options)
    run.collect_new_training_data()
    return run, stored(run.folder.path)


def assert_whole_counter_episode(trajectory):
    observations, steps = trajectory.obs["observation"], np.arange(len(trajectory) + 1)
    assert len(trajectory) == observations[0, 0]
    assert (observations[:, :2] == observations[0, :2]).all()
    assert (observations[:, 2] == steps).all() and (trajectory.rl2s[:, 0] == steps).all()
    assert not trajectory.rl2s[0].any() and (trajectory.actions.sum(-1) == 1).all()
    assert trajectory.terminated and not trajectory.truncated


class Passthrough(AMAGOEnv):
    def inner_step(self, action):
        return self.env.step(action)


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("wrap", [lambda env: env, AMAGOEnv, Passthrough])
def test_uneven_episodes_are_stored_whole(experiment, mode, wrap):
    run, trajectories = collect(experiment, [lambda m=m: wrap(m()) for m in UNEVEN], env_mode=mode)
    assert sorted(map(len, trajectories)) == [3] * 13 + [5] * 8 + [8] * 5
    for trajectory in trajectories:
        assert_whole_counter_episode(trajectory)
    assert run.x_axis_metrics()["total_frames-Counter"] == 120
    assert call_async_env(run.train_envs, "total_frames") == [40, 40, 40]
    assert call_async_env(run.train_envs, "tag") == [3, 5, 8]


@pytest.mark.parametrize("autoreset", list(AutoresetMode))
def test_every_autoreset_mode_stores_the_same_episodes(experiment, autoreset):
    _, expected = collect(experiment, UNEVEN)
    vector = functools.partial(SyncVectorEnv, UNEVEN, autoreset_mode=autoreset, copy=False)
    run, trajectories = collect(experiment, vector, env_mode="already_vectorized")
    assert list(map(fingerprint, trajectories)) == list(map(fingerprint, expected))
    logged = [
        history.data["SyncVectorEnv"]["Length"] for history in run.train_envs.special_histories
    ]
    assert logged == [[3] * 13, [5] * 8, [8] * 5]


def test_a_vector_envs_own_reset_step_is_not_a_transition(experiment):
    def make():
        return gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv(UNEVEN))

    run, trajectories = collect(experiment, make, env_mode="already_vectorized")
    assert sorted(map(len, trajectories)) == [3] * 10 + [5] * 6 + [8] * 4
    for trajectory in trajectories:
        assert_whole_counter_episode(trajectory)
    assert run.progress.frames.total() == 120 - 20


def test_a_native_vector_env_ends_on_its_true_final_observation(experiment):
    _, trajectories = collect(
        experiment, lambda: gym.make_vec("CartPole-v1", 4), env_mode="already_vectorized"
    )
    angles = [abs(trajectory.obs["observation"][:, 2]) for trajectory in trajectories]
    assert angles and all(angle[0] <= 0.05 and angle[-1] > 0.2 for angle in angles)


class Untidy(Counter):
    """Reuses one float64 array, and wraps or converts everything else."""

    def __init__(self):
        super().__init__()
        self.array = np.zeros(3)

    def observe(self):
        self.array[:] = super().observe()
        return self.array if self.t % 2 else self.array.tolist()

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        reward = np.array([reward]) if self.t % 2 else int(reward)
        return observation, reward, np.array([terminated]), int(truncated), info


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("wrap", [AMAGOEnv, Passthrough])
def test_an_untidy_env_gives_the_trajectories_of_a_tidy_one(experiment, mode, wrap):
    _, tidy = collect(experiment, Counter)
    _, untidy = collect(experiment, lambda: wrap(Untidy()), env_mode=mode)
    assert list(map(fingerprint, untidy)) == list(map(fingerprint, tidy))


def test_truncation_is_stored_apart_from_termination(experiment):
    _, trajectories = collect(experiment, lambda: Counter(truncate=True))
    assert all(t.truncated and not t.terminated and not t.dones.any() for t in trajectories)


@pytest.mark.parametrize(("stagger", "lengths"), [(False, {11}), (True, set(range(3, 20)))])
def test_long_episodes_are_cut_and_joined_by_one_timestep(experiment, stagger, lengths):
    _, pieces = collect(
        experiment,
        lambda: Counter((10_000,)),
        parallel_actors=1,
        train_timesteps_per_epoch=1500,
        traj_save_len=10,
        stagger_traj_file_lengths=stagger,
    )
    assert set(map(len, pieces)) == lengths
    for before, after in zip(pieces, pieces[1:], strict=False):
        assert not (before.terminated or before.truncated)
        assert after.start_time == before.start_time + len(before) == after.obs["observation"][0, 2]
        assert (after.rl2s[0] == before.rl2s[-1]).all()


def test_episodes_carry_over_epochs_and_a_forced_reset_invents_no_end(experiment):
    options = {"parallel_actors": 1, "train_timesteps_per_epoch": 4, "epochs": 4}
    for every, expected in [(None, [(10, True)]), (2, [(8, False)])]:
        run = experiment(
            make_train_env=lambda: Counter((10,)), force_reset_train_envs_every=every, **options
        )
        run.learn()
        assert [(len(t), t.terminated) for t in stored(run.folder.path)] == expected


class Echo(gym.Env):
    observation_space = spaces.Box(-9, 9, (1,), np.float32)

    def __init__(self, high):
        self.action_space = spaces.Box(0, high, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        return [0], {}

    def step(self, action):
        return action, 0, True, False, {}


def test_the_stored_action_is_the_executed_one_within_each_tasks_bounds(experiment):
    makers = [lambda high=high: AMAGOEnv(Echo(high), str(high)) for high in (1, 4, 9)]
    for trajectory in collect(experiment, makers)[1]:
        executed = (trajectory.actions[0, 0] + 1) / 2 * int(trajectory.env_name)
        assert trajectory.obs["observation"][1, 0] == pytest.approx(executed, abs=1e-6)


class NamedByEpisode(AMAGOEnv):
    @property
    def env_name(self):
        return f"task [{self.env.episode % 2}], a/b"


def test_a_return_is_filed_under_the_name_before_the_reset(experiment):
    run, trajectories = collect(experiment, lambda: NamedByEpisode(gym.Wrapper(Counter((2, 3)))))
    pool = run.train_envs
    metrics = run.policy_metrics(pool.return_histories, pool.special_histories)
    assert metrics["Average Total Return in task [0], a/b"] == 1 + 2
    assert metrics["Average Length in task [1], a/b"] == 3
    assert metrics["Average Total Return (Across All Env Names)"] == (3 + 6) / 2
    assert run.progress.frames == {"task [0], a/b": 48, "task [1], a/b": 72}
    assert {(t.env_name, len(t)) for t in trajectories} == {
        ("task [0], a/b", 2),
        ("task [1], a/b", 3),
    }


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("fault", ["observation", "reward"])
def test_a_non_finite_step_is_named_and_never_stored(experiment, mode, fault):
    run = experiment(
        make_train_env=[Counter, lambda: Faulty(fault)], parallel_actors=2, env_mode=mode
    )
    with pytest.raises(EnvError, match=rf"Env 1 \(Faulty\) returned a NaN or infinite {fault}"):
        run.learn()
    assert list(map(len, stored(run.folder.path))) == [3, 3]
    assert run.folder.states_by_epoch()


def test_makers_that_do_not_fit_the_run_are_refused(experiment):
    with pytest.raises(ConfigError, match="lists 3 makers for 4 envs"):
        experiment(make_train_env=UNEVEN)
    with pytest.raises(ConfigError, match="same spaces"):
        experiment(make_train_env=Counter, make_val_env="CartPole-v1")
    with pytest.raises(ConfigError, match="already_vectorized"):
        experiment(make_train_env=lambda: SyncVectorEnv(UNEVEN))


def test_an_env_can_be_recorded_by_hand(tmp_path):
    for index, env in enumerate(
        [SequenceWrapper(AMAGOEnv(UNEVEN[0]()), tmp_path), EnvCreator(UNEVEN[0], None, tmp_path)()]
    ):
        env.reset(seed=0)
        for _ in range(7):
            env.step(np.array([1]))
        env.save_finished_trajs()
        assert env.return_history.data == {"Counter": [6, 6]} and env.total_frames == 7
        assert env.current_timestep[1].tolist() == [[1, 0, 1, 0]]
        assert len(list(tmp_path.glob("Counter_*.npz"))) == 2 * (index + 1)
    assert_whole_counter_episode(read_trajectories(tmp_path)[0])


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_one_env_object_cannot_serve_several_rows(experiment, mode):
    shared = Counter()
    with pytest.raises(ConfigError, match="same object twice"):
        experiment("WorkerProcesses.workers = 1", make_train_env=lambda: shared, env_mode=mode)


def test_a_subclass_may_rewrap_its_env_or_change_its_observations(experiment):
    class Shortened(AMAGOEnv):
        def __init__(self):
            super().__init__(Counter((9,)))
            self.env = gym.wrappers.TimeLimit(self.env, 2)

    class WithGoal(AMAGOEnv):
        def __init__(self):
            super().__init__(Counter())
            self.observation_space = gym.spaces.Dict(goal=gym.spaces.Discrete(9))

        def inner_reset(self, seed=None, options=None):
            return {"goal": 7}, self.env.reset()[1]

        def inner_step(self, action):
            return {"goal": 7}, *self.env.step(action)[1:]

    assert {len(trajectory) for trajectory in collect(experiment, Shortened)[1]} == {2}
    assert collect(experiment, WithGoal)[1][0].obs["goal"].tolist() == [7] * 4


def test_a_native_vector_env_takes_no_python_for_each_of_its_envs(experiment):
    def calls(count):
        def native():
            return gym.make_vec("CartPole-v1", count, vectorization_mode="vector_entry_point")

        run = experiment(make_train_env=native, env_mode="already_vectorized", val_interval=None)
        run.interact(run.train_envs, 1)
        totals = []
        for steps in (1, 5):  # in all, fewer than it takes a pole to fall
            with cProfile.Profile() as profile:
                run.interact(run.train_envs, steps)
            totals.append(pstats.Stats(profile).total_calls)
        assert run.train_envs.num_envs == count and run.train_envs.steps == 7
        return totals[1] - totals[0]  # without what a rollout costs to start

    assert calls(512) < calls(4) + 100
