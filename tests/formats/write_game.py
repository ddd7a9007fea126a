"""Writes a small run of self-play, with its past versions: python -m tests.formats.write_game NAME

Never rewrite a folder that a release has shipped.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import amago_like
from tests.formats.write_auto import SMALL, SMALL_MEMORY
from tests.games.counter_games import Duel


def weights_of(run):
    return sum(one.abs().sum().item() for one in amago_like.load_policy(run).agent.parameters())


if __name__ == "__main__":
    target = Path(__file__).with_name(sys.argv[1]) / "self-play"
    longer = {"Experiment.train_batches_per_epoch": 128, "Experiment.learning_rate": 0.01}
    with tempfile.TemporaryDirectory() as scratch:  # runs record the paths that they were given
        os.chdir(scratch)
        settings = SMALL | SMALL_MEMORY | longer | {"Agent.transition_width": 8}
        amago_like.train(Duel, settings=settings, run_dir="run", seed=0)
        Path("expected.json").write_text(json.dumps({"weights": weights_of("run")}) + "\n")
        shutil.rmtree("run/ckpts/best")  # it has the format of any other checkpoint
        shutil.copytree(scratch, target)
