import numpy as np
import pytest
import torch

from amago_like.envs import Oracle
from amago_like.errors import ConfigError, EnvError, RunError
from amago_like.loading import DemonstrationWriter, read_trajectories
from amago_like.loading.datasets.base import BatchSize
from amago_like.methods.dagger import CloningAgent, Curriculum, DAgger
from amago_like.methods.dagger.labelling import OracleLabelWrapper
from amago_like.methods.dagger.replay import UNKNOWN, plans_from
from tests.probes import Corridor, Counter, GoRight
from tests.support import metric_rows, same_weights, stored


class GiveUp(Oracle):
    def act(self, observation):
        return 1 if observation[0] > 1 else None


def one_level(learner, oracle=GoRight, beta=0.0, env=Corridor, **settings):
    """The result, and the level's length. `learner` gives the action at each step."""
    room = OracleLabelWrapper([env], DAgger(oracle, **settings))
    room.set_task_weights([1.0], beta)
    length, steps, over = int(room.reset(seed=4)[0].obs["observation"][0, 0]), 0, False
    while not over:
        _, _, terminated, truncated, _ = room.step(np.array([[learner(steps)]]))
        steps, over = steps + 1, terminated[0] or truncated[0]
    (result,) = room.take_results()
    return result, length


def test_the_oracle_replays_the_level_and_the_filter_keeps_what_the_learner_lacks():
    lost, length = one_level(lambda _: 0)
    assert (lost.won, lost.oracle_won, lost.oracle_steps, lost.wanted) == (
        False,
        True,
        length,
        True,
    )
    assert lost.trajectory.obs["observation"][:, 0].tolist() == list(range(length, -1, -1))
    assert lost.trajectory.terminated and lost.trajectory.rews.sum() == 1
    for dawdles, wanted in [(0, False), (length // 2, False), (length // 2 + 1, True)]:
        result, _ = one_level(lambda step, dawdles=dawdles: int(step >= dawdles))
        assert result.won and result.wanted == wanted


def test_a_lost_oracle_episode_is_not_stored_but_its_steps_count():
    result, length = one_level(lambda _: 0, GiveUp)
    assert (result.trajectory, result.oracle_won, result.oracle_steps) == (None, False, length - 1)


def test_classic_dagger_labels_the_states_of_the_learner():
    result, length = one_level(lambda _: 0, labels="states", max_steps=5)
    trajectory = result.trajectory
    assert (
        (trajectory.obs["observation"] == length).all()
        and len(trajectory) == 5
        and trajectory.truncated
    )
    assert (trajectory.actions == [1, 0]).all() and (trajectory.extras["label"] == [0, 1]).all()
    obeying, _ = one_level(lambda _: 0, labels="states", beta=1.0)
    assert (
        obeying.won
        and len(obeying.trajectory) == length
        and (obeying.trajectory.actions == [0, 1]).all()
    )
    abandoned, _ = one_level(lambda _: 1, GiveUp, labels="states")
    assert len(abandoned.trajectory) == length - 1 and not abandoned.won


def test_faults_of_the_env_or_the_oracle_are_named(dagger):
    with pytest.raises(ConfigError, match="began differently after the same reset"):
        one_level(lambda _: 0, env=Counter)
    wild = type("Wild", (Oracle,), {"act": lambda *_: 7})
    with pytest.raises(EnvError, match=r"Wild.act gave 7, which is not in Discrete\(2\)"):
        one_level(lambda _: 0, wild)
    with pytest.raises(RunError, match="lost 100 levels of Corridor in a row"):
        dagger("Corridor.limit = 1").learn()


@pytest.mark.parametrize(
    ("taken", "ends", "plan"),
    [
        ([0, 1, 0], True, [0, 1, 0, 2, 2]),
        ([0, 1, 0], False, [0, 1, 0, UNKNOWN, UNKNOWN]),
        ([0, 0, 0], True, [0, 1, UNKNOWN, UNKNOWN, UNKNOWN]),
        ([0, 1, 1], True, [0, 1, 0, UNKNOWN, UNKNOWN]),
    ],
)
def test_a_plan_is_known_as_far_as_the_oracle_was_followed(taken, ends, plan):
    labels, taken = np.eye(2)[[[0, 1, 0]]], np.eye(2)[[taken]]
    assert plans_from(labels, taken, np.array([3]), np.array([ends]), 5).tolist() == [plan]


def test_the_curriculum_favours_the_middle():
    curriculum = Curriculum(3)
    for _ in range(70):
        curriculum.record(0, False)
        curriculum.record(2, True)
    assert curriculum.win_rates == [0.15, 0.5, 0.85]
    assert curriculum.shares == pytest.approx(np.array([1, 1, 0.1]) / 2.1)
    curriculum.record(0, False)
    assert curriculum.shares == pytest.approx(np.array([0.2, 1, 0.1]) / 1.3)


class Tallied(Corridor):
    steps = 0

    def step(self, action):
        Tallied.steps += 1
        return super().step(action)


@pytest.mark.parametrize("labels", ["episodes", "states"])
def test_one_budget_counts_every_step_of_both_players(dagger, labels):
    Tallied.steps, options = 0, {"val_interval": None, "epochs": 99, "budget": "400 frames"}
    run = dagger(f"DAgger.labels = '{labels}'", make_train_env=Tallied, **options)
    run.learn()
    assert run.outcome["total_frames"] == Tallied.steps >= 400
    assert run.outcome["stopped_by"] == "budget"


def test_tasks_are_drawn_by_the_curriculum_in_worker_processes(dagger):
    def task(name, limit):
        return lambda: type(name, (Corridor,), {})(limit)

    settings = ("DAgger.demonstrations = 0", "Curriculum.window = 2", "WorkerProcesses.workers = 1")
    settings += ("Curriculum.weights = [1, 1e-9, 1e-9]", "DAgger.labels = 'states'")
    envs = [task("Hopeless", 1), task("Easy", 99)]
    run = dagger(*settings, make_train_env=envs, env_mode="async", val_interval=None, epochs=6)
    run.learn()
    assert {trajectory.env_name for trajectory in stored(run.folder.path)[-50:]} == {"Hopeless"}
    assert metric_rows(run.folder.path, "dagger/Beta")[-1]["dagger/Share of Hopeless"] > 0.99


def test_pinned_demonstrations_outlast_the_fifo_and_every_step_is_sampled_alike(dagger):
    settings = ("DiskTrajDataset.dset_max_size = 2", "DAgger.demonstrations = 5")
    run = dagger(*settings, "DAgger.efficiency = 0.1")
    run.learn()
    pinned = read_trajectories(run.data.protected_path)
    assert len(pinned) == 5 and len(run.data.store.fifo) == 2 < run.collector.totals["Lessons"]
    batch = run.data.sample_batch(BatchSize(3000), 0)
    left = batch.obs["observation"][:, :1, 0]
    assert torch.equal(batch.plans, torch.where(torch.arange(4) < left, 1, 2))
    trajectories = [shard.entries[k] for shard, k in map(run.data.store.locate, range(7))]
    last_steps = 7 / sum(trajectory.length for trajectory in trajectories)
    assert (left == 1).float().mean().item() == pytest.approx(last_steps, abs=0.03)


def test_cloning_sees_labels_as_actions_and_ones_own_demonstrations(dagger):
    settings = ("DAgger.labels = 'states'", "DAgger.beta = 0", "DAgger.demonstrations = 0")
    run, env = dagger(*settings, agent_type=CloningAgent, epochs=1), Corridor()
    with DemonstrationWriter(run.data.protected_path, env.observation_space, env.action_space) as w:
        w.add([[20], [19]], [1], [0], terminated=False)
    run.learn()
    batch = run.data.sample_batch(BatchSize(200), 0)
    real = torch.arange(batch.actions.shape[1]) < torch.tensor(batch.lengths)[:, None]
    assert (batch.actions[real] == torch.tensor([0, 1])).all()
    assert (batch.rl2s[:, 1:, 1][real] == 1).any() and (batch.obs["observation"] == 20).any()


def test_a_run_resumes_with_its_buffer_curriculum_and_average(dagger):
    settings = ("Experiment.callbacks = [@EMA()]", "DAgger.efficiency = 0.1")
    first = dagger(*settings, run_name="run")
    first.learn()
    first.close()
    again = dagger(*settings, run_name="run", resume=True, epochs=4)
    assert again.collector.state_dict() == first.collector.state_dict()
    assert again.collector.curriculum.win_rates != [0.5]
    assert len(again.data.store) == len(first.data.store) > 3
    assert same_weights(again.policy.state_dict(), first.policy.state_dict())
    torch.testing.assert_close(*(run.callbacks[0].state_dict() for run in (first, again)))
    again.learn()
    assert len(again.data.store.protected) == 3


def test_ones_own_demonstrations_are_cloned_without_an_oracle(dagger):
    run, env = dagger("DAgger.oracle_type = None", train_timesteps_per_epoch=0), Corridor()
    with DemonstrationWriter(run.data.protected_path, env.observation_space, env.action_space) as w:
        for _ in range(2):
            w.add([[2], [1], [0]], [1, 1], [0, 1], terminated=True)
    run.learn()
    assert (run.outcome["gradient_steps"], run.outcome["total_frames"]) == (12, 0)
