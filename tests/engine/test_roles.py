"""Who writes to a run folder, what a resume reads first, and the rollout worker on its own."""

import copy
import shutil
import warnings

import pytest
import torch

from amago_like import Experiment, load_config
from amago_like.engine import CheckpointEvaluation, Speedups
from amago_like.engine.acting.rollout import PolicyRunner
from amago_like.engine.acting.worker import RolloutRequest, RolloutWorker
from amago_like.engine.distributed.exchange import DiskWeights, LearnerStatus
from amago_like.engine.run.role import Role
from amago_like.envs import EnvPool
from amago_like.envs.makers import one_maker_each
from amago_like.envs.vector.group import EnvGroup
from amago_like.errors import AmagoWarning, ConfigError
from amago_like.loading.replay.writer import MemoryWriter
from tests.methods.presets import METHODS
from tests.probes import Noise
from tests.support import TINY, fingerprint, make_agent, same_weights, stored

FOLLOWS = {"always_load_latest": True, "train_batches_per_epoch": 0}
OFFLINE = {"train_timesteps_per_epoch": 0}


@pytest.mark.parametrize(
    ("options", "role"),
    [
        ({}, Role.TRAINER),
        ({"always_load_latest": True}, Role.TRAINER),
        ({"train_batches_per_epoch": 0}, Role.TRAINER),
        (OFFLINE, Role.LEARNER),
        (FOLLOWS, Role.ACTOR),
        (FOLLOWS | OFFLINE, Role.EVALUATOR),
    ],
)
def test_the_role_follows_from_the_options_also_after_start_up(experiment, options, role):
    run = experiment(**options)
    assert run.process_role is role and (run.train_envs.writer is not None) == role.collects
    run.always_load_latest, run.train_batches_per_epoch = not role.follows, 0
    run.save_checkpoint()
    assert run.process_role.follows != role.follows
    assert bool(run.folder.states_by_epoch()) == role.follows


def test_a_failed_start_fixes_neither_the_role_nor_the_seed(tmp_path):
    load_config(TINY)
    with Experiment(ckpt_base_dir=tmp_path, make_train_env="Nope-v0", verbose=False) as run:
        with pytest.raises(ConfigError):
            run.start()
        run.make_train_env = Noise
        run.take_role(Role.ACTOR)
        run.start()
    assert run.process_role is Role.ACTOR and not run.seed_was_given


@pytest.mark.parametrize("role", Role)
def test_taking_a_role_gives_it(role):
    run = Experiment(make_train_env="CartPole-v1", budget="9 updates", lr_cosine_until="budget")
    run.take_role(role)
    run.check_options()
    assert run.process_role is role


def owners_files(folder):
    """All but trajectories, start numbers and the actors' own logs."""
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    shared = ("buffer/fifo", "ckpts/starts", "actors")
    return {
        name: (path.stat().st_mtime_ns, path.read_bytes())
        for name, path in files.items()
        if path.is_file() and not name.startswith(shared)
    }


@pytest.mark.parametrize("options", [FOLLOWS, FOLLOWS | OFFLINE], ids=["actor", "evaluator"])
@pytest.mark.parametrize("method", ["actor-critic", "dreamer"])
def test_a_follower_with_saving_left_on_writes_none_of_the_owners_files(
    experiment, method, options
):
    owner = experiment(*METHODS[method], run_name="r", epochs=99, steps_per_run=9, val_interval=99)
    owner.learn()
    before = owners_files(owner.folder.path)
    callbacks = [CheckpointEvaluation()]
    follower = experiment(run_name="r", resume=True, epochs=2, callbacks=callbacks, **options)
    assert follower.ckpt_interval and follower.always_save_latest and follower.validates
    follower.progress.best_score = -1e9
    assert [row["Epoch"] for row in follower.learn() if "val/Score" in row] == [0]
    follower.save_checkpoint()
    follower.write_latest_policy()
    follower.delete_buffer_from_disk()
    assert stored(owner.folder.path)
    assert same_weights(follower.policy.state_dict(), owner.policy.state_dict())
    assert owners_files(owner.folder.path) == before


@pytest.mark.filterwarnings("ignore:Settings have changed")
def test_a_resume_without_a_seed_seeds_everything_from_the_runs_own(experiment, tmp_path):
    experiment(run_name="first", seed=7, epochs=1).learn()
    ends = []
    for name, seed in [("given", 7), ("left out", None)]:
        shutil.copytree(tmp_path / "first", tmp_path / name)
        (run := experiment(run_name=name, resume=True, seed=seed)).learn()
        ends.append((list(map(fingerprint, stored(run.folder.path))), run.policy.state_dict()))
        assert run.seed == 7
    assert ends[0][0] == ends[1][0] and same_weights(ends[0][1], ends[1][1])


@pytest.mark.parametrize("method", ["actor-critic", "dreamer", "ppo"])
def test_a_resume_without_its_replay_buffer_says_so(experiment, method):
    (first := experiment(*METHODS[method], run_name="r", epochs=1)).learn()
    for lost in (False, True):
        if lost:
            shutil.rmtree(first.folder.path / "buffer", ignore_errors=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            experiment(*METHODS[method], run_name="r", epochs=1, resume=True)
        said = [str(one.message) for one in caught if one.category is AmagoWarning]
        assert len(said) == (lost and method != "ppo") and all("buffer" in text for text in said)


def test_reading_a_property_changes_no_option_and_writes_nothing(tmp_path):
    load_config(TINY)
    run = Experiment(ckpt_base_dir=tmp_path)
    before = dict(vars(run))
    first = (
        run.folder.path,
        run.run_seed,
        run.data,
        run.process_role,
        run.datasets,
        run.train_makers,
    )
    assert before.items() <= vars(run).items() and not list(tmp_path.iterdir())
    with run:
        run.start()
    assert (run.folder.path, run.seed, run.dataset, run.process_role) == first[:4]
    assert not run.seed_was_given


def test_a_rollout_worker_needs_no_experiment_and_keeps_to_its_own_weights_and_seed(tmp_path):
    def collected(outside_seed):
        agent, weights = make_agent(), DiskWeights(tmp_path / "w")
        envs = EnvPool(EnvGroup(one_maker_each(Noise, 3, "")), seed=0, writer=MemoryWriter())
        runner = PolicyRunner(copy.deepcopy(agent), torch.device("cpu"), Speedups())
        worker, state = RolloutWorker(runner, seed_at=lambda steps: steps), None
        agent.actor.mlp.output.bias.data[-1] = 100  # from now on, nearly always the last action
        weights.publish(agent, LearnerStatus(updates=5))
        agent.actor.mlp.output.bias.data[-1] = -100
        torch.manual_seed(outside_seed)
        found = []
        for version in (0, 5):
            if version:
                assert weights.has_new_weights() and weights.fetch(runner.agent).updates == version
            request = RolloutRequest(40, sample=True, weights_version=version)
            rollout = worker.collect(envs, request, state)
            state = rollout.state
            assert rollout.step_counts == ({"Noise": 120}, 40)
            found.append([t for t in envs.writer.take() if t.weights_version == version])
        assert not weights.has_new_weights() and rollout.seconds["acting"] > 0
        return found

    (old, new), again = collected(1), collected(2)
    last_action = [sum(t.actions[:, -1].sum() for t in ts) / sum(map(len, ts)) for ts in (old, new)]
    assert 0.1 < last_action[0] < 0.6 and last_action[1] > 0.9
    assert list(map(fingerprint, old + new)) == list(map(fingerprint, again[0] + again[1]))
