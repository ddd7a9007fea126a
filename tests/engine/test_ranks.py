"""Data-parallel training, with two real processes in a gloo group on loopback."""

import pytest
import torch

from tests.engine import rank_script
from tests.support import (
    ROOT,
    free_port,
    is_gone,
    metric_rows,
    same_weights,
    stored,
    summary,
    train_arguments,
    two_ranks,
    wait_until,
)

RATE = "train-update/Learning Rate"


def test_two_ranks_make_the_update_of_one_process_on_the_joined_batch(launch, tmp_path):
    for child in [
        launch(rank_script.__file__, tmp_path, fork=True, **names) for names in two_ranks()
    ]:
        child.finish()
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    joined = [mine + theirs for mine, theirs in zip(*rank_script.ROWS, strict=True)]
    for case in rank_script.CASES:
        (weights, batch, world_size), (other_weights, other_batch, _) = first[case], second[case]
        assert world_size == 2 and same_weights(weights, other_weights)
        assert not torch.equal(batch, other_batch)
        alone, *_ = rank_script.weights_after_updates(case, tmp_path / "alone", joined)
        torch.testing.assert_close(weights, alone, rtol=1e-4, atol=2e-6)


@pytest.mark.extras
def test_a_run_moves_between_two_ranks_and_one(launch, train, tmp_path):
    run = tmp_path / "run"
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    launcher += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    arguments = train_arguments(run, "--seed", 0, epochs=1)
    launch(*launcher, ROOT / "examples/train.py", *arguments, ACCELERATE_USE_CPU=1).finish()
    result = summary(run)
    assert (result["world_size"], result["total_frames"]) == (2, 4 * 25 * 2)
    assert result["final_evaluation"]["Episodes"] == 8

    train(run, "--resume", epochs=2).finish()
    assert (summary(run)["world_size"], summary(run)["total_frames"]) == (1, 300)
    for child in [train(run, "--resume", variables=names, epochs=3) for names in two_ranks()]:
        child.finish()
    assert (summary(run)["world_size"], summary(run)["total_frames"]) == (2, 500)
    rates = [row[RATE] for row in metric_rows(run, RATE)]
    assert rates == pytest.approx([1e-3 * min(1, update / 10) for update in range(1, 13)])
    firsts = [trajectory.obs["observation"][0].tobytes() for trajectory in stored(run)]
    assert len(set(firsts)) == len(firsts)


def test_ranks_need_no_shared_disk_and_agree_when_only_one_has_data(train, tmp_path):
    # Rank 1's episodes outlast an epoch, so it is not ready when rank 0 is.
    flags = [[], ["--bind", "Counter.lengths = (30,)"]]
    settings = {"make_train_env": "@Counter", "val_interval": 1}
    for epochs in (2, 3):
        children = [
            train(
                tmp_path / f"disk{rank}",
                "--resume",
                "--config=popgym",
                *flags[rank],
                variables=names,
                epochs=epochs,
                **settings,
            )
            for rank, names in enumerate(two_ranks())
        ]
        for child in children:
            child.finish()
    assert summary(tmp_path / "disk0")["gradient_steps"] == 8
    assert {len(trajectory) for trajectory in stored(tmp_path / "disk1")} == {30}
    # Pooled by episode: rank 1 ends none in the first epoch, and one for each env in the second.
    key = "train-rollout/Average Total Return in Counter"
    by_epoch = {row["Epoch"]: row[key] for row in metric_rows(tmp_path / "disk0", key)}
    assert by_epoch[0] == pytest.approx((6 + 15 + 36 + 6 + 15) / 5)
    assert by_epoch[1] == pytest.approx((36 + 6 + 15 + 36 + 465) / 5)


def test_a_dead_rank_ends_the_run_with_a_message(train, tmp_path):
    main, other = (train(tmp_path / "run", variables=names, epochs=10**6) for names in two_ranks())
    main.wait_for(lambda: metric_rows(tmp_path / "run", RATE))
    other.process.kill()
    output = main.finish(status=1, seconds=60)
    assert "lost contact with another rank" in output and "Traceback" not in output


@pytest.mark.extras
def test_ranks_save_and_stop_when_their_launcher_is_killed(launch, tmp_path):
    run = tmp_path / "run"
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    arguments = train_arguments(run, epochs=10**6, max_minutes=2)
    child = launch(
        *launcher, f"--master_port={free_port()}", ROOT / "examples/train.py", *arguments
    )
    child.wait_for(lambda: metric_rows(run, RATE))
    ranks = child.descendants()
    child.process.kill()
    wait_until(lambda: all(map(is_gone, ranks)), 60)
    assert summary(run)["stopped_by"] == "SIGTERM"
