"""What the real client, offline, records for the service."""

import struct
from contextlib import suppress

import pytest

from amago_like.engine import Callback
from amago_like.engine.logging.tracking import Tracker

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
