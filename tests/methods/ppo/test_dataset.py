import numpy as np
import pytest

from amago_like.errors import AmagoWarning
from amago_like.loading import TrajectoryWriter, read_trajectories
from tests.methods.presets import PPO, as_flags
from tests.probes import Counter
from tests.support import free_port, metric_rows, random_trajectory, rank_environment, summary


def collected(run):
    run.collect_new_training_data()
    return run.train_envs.writer.take()


def test_fragments_are_cut_at_each_episodes_end_and_each_epochs(ppo):
    run = ppo(make_train_env=Counter, parallel_actors=1)  # episodes of 3, 5 and 8 steps
    first = collected(run)
    state, run.progress.updates = run.hidden_state.clone(), 9
    fragments = first + collected(run)
    assert [(f.start_time, len(f), f.terminated) for f in fragments] == [
        *[(0, 3, True), (0, 4, False)],
        *[(4, 1, True), (0, 6, False)],
    ]
    assert [f.weights_version for f in fragments] == [0, 0, 9, 9]
    assert [f.notes["place"][0, 1] for f in fragments] == [0, 1, 2, 3]
    assert ["state" in f.notes for f in fragments] == [False, False, True, False]
    np.testing.assert_array_equal(fragments[2].notes["state"][0], state[:, 0])


def test_each_pass_uses_every_step_once_in_a_new_order(ppo):
    run = ppo()
    run.collect_new_training_data()
    run.dataset.on_end_of_collection(run)
    run.dataset.on_start_of_training(run)
    drawn = [batch.targets["returns"].tolist() for batch in run.init_dloaders()]
    first, second = drawn[0] + drawn[1], drawn[2] + drawn[3]
    assert len(set(first)) == 28 and sorted(first) == sorted(second) and first != second


@pytest.mark.parametrize(
    ("staleness", "reuse", "collections"),
    [(0, 9, [1, 1, 1, 1]), (2, 9, [1, 2, 3, 3]), (9, 2, [1, 2, 2, 2]), (9, 1, [1, 1, 1, 1])],
)
def test_limits_on_staleness_and_reuse(ppo, staleness, reuse, collections):
    limits = [
        f"FragmentDataset.max_staleness = {staleness}",
        f"FragmentDataset.max_reuse = {reuse}",
    ]
    run, found = ppo(*limits), []
    for run.epochs in range(1, 5):
        run.learn()
        found.append(run.dataset.slices.lengths.sum() / 28)
    assert found == collections and run.outcome["total_frames"] == 4 * 28


def test_a_learner_drops_stale_files_and_leaves_foreign_ones(ppo):
    actor = ppo(run_name="shared", train_batches_per_epoch=0, always_load_latest=True)
    learner = ppo(run_name="shared", start_collecting_at_epoch=float("inf"))
    folder = learner.dataset.save_new_trajs_to
    with TrajectoryWriter(folder) as writer:
        writer.write([random_trajectory(3)])
    actor.collect_new_training_data()
    learner.progress.updates = 5
    with pytest.warns(AmagoWarning, match="not recorded by a PPO actor"):
        metrics = learner.dataset.on_end_of_collection(learner)
    assert metrics["Fragments Dropped Unused"] >= 4 and not learner.dataset.ready_for_training
    assert learner.dataset.arrivals.frames.total() == 28 and len(read_trajectories(folder)) == 1


def test_a_run_that_collects_also_takes_an_actors_fragments_and_warns_of_its_own_stale_ones(ppo):
    actor = ppo(run_name="shared", train_batches_per_epoch=0, always_load_latest=True)
    actor.collect_new_training_data()
    run = ppo(run_name="shared", epochs=1)
    run.learn()
    assert run.dataset.slices.lengths.sum() == 2 * 28

    run = ppo("FragmentDataset.max_staleness = 0")
    run.collect_new_training_data()
    run.progress.updates = 1
    with pytest.warns(AmagoWarning, match="too old to use"):
        run.dataset.on_end_of_collection(run)


def test_two_ranks_train_and_resume(train, tmp_path):
    for epochs in (2, 4):
        port = free_port()
        ranks = [
            train(
                "run",
                *as_flags(PPO),
                "--resume",
                variables=rank_environment(r, 2, port),
                epochs=epochs,
            )
            for r in (0, 1)
        ]
        for rank in ranks:
            rank.finish()
    outcome = summary(tmp_path / "run")
    assert (outcome["world_size"], outcome["total_frames"]) == (2, 4 * 2 * 28)
    assert outcome["gradient_steps"] == 16


def test_two_learners_share_the_fragments_of_an_actor(train, tmp_path):
    port, flags = free_port(), [*as_flags(PPO), "--bind=Pacing.min_replay_ratio = 0.01"]
    actor = train("run", *flags, "--mode=collect")
    for rank in [
        train("run", *flags, "--mode=learn", variables=rank_environment(r, 2, port)) for r in (0, 1)
    ]:
        rank.finish()
    actor.finish()
    assert summary(tmp_path / "run")["gradient_steps"] == 12
    assert len(metric_rows(tmp_path / "run", "dataset/Mean Staleness")) == 3
