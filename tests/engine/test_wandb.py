"""What the real client, offline, records for the service."""

import struct
import sys
from contextlib import suppress

import pytest

from amago_like.engine import Callback
from amago_like.engine.logging.tracking import Tracker
from tests.test_secrets import Keyed

BLOCK, HEADER = 32768, 7


def records(folder, kind):
    """wandb's log is in LevelDB's format: a record is cut into chunks at the ends of blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    (log,) = folder.rglob("*.wandb")
    data, place, whole, found = log.read_bytes(), HEADER, b"", []
    while place + HEADER <= len(data):
        _, size, part = struct.unpack_from("<IHB", data, place)
        whole += data[place + HEADER : (place := place + HEADER + size)]
        if part in (1, 4):  # the only chunk, or the last
            found, whole = [*found, Record.FromString(whole)], b""
        if (left := -place % BLOCK) < HEADER:
            place += left
    return [getattr(record, kind) for record in found if record.HasField(kind)]


class Crash(Callback):
    def __call__(self, experiment):
        raise ZeroDivisionError


def test_a_crash_that_the_script_catches_is_still_a_failure(experiment):
    with experiment(log_to_wandb=True, callbacks=[Crash()]) as run, suppress(ZeroDivisionError):
        run.learn()
    assert [end.exit_code for end in records(run.folder.path, "exit")] == [1]
    (axis,) = records(run.folder.path, "metric")
    assert (axis.glob_name, axis.step_metric) == ("*", "total_frames")


@pytest.mark.parametrize(
    ("error", "code"),
    [(KeyError(), 1), (SystemExit(3), 1), (KeyboardInterrupt(), 0), (SystemExit(143), 0)],
    ids=repr,
)
def test_an_error_in_the_block_fails_the_run_and_a_stop_signal_does_not(experiment, error, code):
    with pytest.raises(type(error)), experiment(log_to_wandb=True) as run:
        raise error
    assert [end.exit_code for end in records(run.folder.path, "exit")] == [code]


def test_a_run_that_collects_nothing_is_charted_by_updates(tmp_path):
    tracker = Tracker(tmp_path / "metrics.jsonl")
    tracker.start_wandb(tmp_path, resume=False)
    for updates in range(3):
        tracker.write("val", {"Score": 1}, {"total_frames": 0, "gradient_steps": updates})
    tracker.close()
    assert [axis.step_metric for axis in records(tmp_path, "metric")] == ["gradient_steps"]
    assert [end.exit_code for end in records(tmp_path, "exit")] == [0]


def test_the_users_open_run_is_logged_into_and_left_open(experiment, tmp_path):
    import wandb

    with wandb.init(dir=tmp_path, config={"Experiment.batch_size": "mine"}) as mine:
        for epochs in (2, 1):
            with experiment(log_to_wandb=True, epochs=epochs) as run:
                run.learn()
        assert wandb.run is mine and mine.config["Experiment.epochs"] == "1"
        assert mine.config["Experiment.batch_size"] == "mine"
        mine.log({"afterwards": 1})
    keys = {key for row in records(tmp_path, "history") for i in row.item for key in i.nested_key}
    assert {"val/Score", "afterwards"} <= keys
    assert "*" not in [axis.glob_name for axis in records(tmp_path, "metric")]


def test_an_experiment_that_was_never_closed_does_not_share_its_run(experiment):
    first, second = (experiment(log_to_wandb=True) for _ in range(2))
    assert first.tracker.wandb_run is None and second.tracker.wandb_run.name == second.run_name


def test_no_secret_is_in_the_config_or_the_command_line(experiment, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train", "--env-kwargs", "api_key=CANARY-1"])
    options = {"make_train_env": Keyed, "env_kwargs": {"api_key": "CANARY-1"}}
    with experiment(log_to_wandb=True, **options) as run:
        assert "<hidden>" in run.tracker.wandb_run.config["Experiment.env_kwargs"]
    files = [path for path in (run.folder.path / "wandb_logs").rglob("*") if path.is_file()]
    assert files and not [path for path in files if b"CANARY" in path.read_bytes()]
