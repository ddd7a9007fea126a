"""Recorded clips under real ranks. As a script, this is one of those ranks."""

import sys
from pathlib import Path

import numpy as np

from amago_like import Experiment
from amago_like.engine.logging.reporting import Console
from amago_like.methods.video import RecordedClips
from tests.methods.presets import VIDEO, as_flags
from tests.probes import Slider
from tests.support import free_port, rank_environment, summary, two_ranks


class Unseeded(Slider):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=int(np.random.default_rng().integers(2**31)))


def contents(run):
    return {file.name: file.read_bytes() for file in (run / "buffer" / "clips").iterdir()}


def test_two_ranks_on_each_of_two_disks_get_the_same_clips(launch, tmp_path):
    (tmp_path / "disk1/buffer/clips").mkdir(parents=True)
    (tmp_path / "disk1/buffer/clips/stale.npz").touch()
    port = free_port()
    children = [
        launch(__file__, tmp_path / f"disk{n // 2}", fork=True, **rank_environment(n, 4, port))
        for n in range(4)
    ]
    seen = {child.finish().split("clips:")[1].split("\n")[0] for child in children}
    assert len(seen) == 1 and len(seen.pop().split()) == 3
    assert contents(tmp_path / "disk0") == contents(tmp_path / "disk1")
    assert [path.name for path in tmp_path.glob("disk*/buffer/*")] == ["clips", "clips"]


def test_ranks_with_separate_folders_train(train, tmp_path):
    for child in [
        train(tmp_path / f"disk{rank}", *as_flags(VIDEO), variables=names, epochs=1)
        for rank, names in enumerate(two_ranks())
    ]:
        child.finish()
    assert summary(tmp_path / "disk0")["world_size"] == 2
    assert contents(tmp_path / "disk0") == contents(tmp_path / "disk1")


if __name__ == "__main__":
    disk = Path(sys.argv[1])
    run = Experiment(ckpt_base_dir=disk.parent, run_name=disk.name)
    run.console = Console(False)
    source = RecordedClips(lambda: Unseeded(goals=False), episodes=3)
    source.prepare(run, held_out=False)
    print("clips:", *(clip.fingerprint for clip in source.clips()))
