"""Run by test_ranks.py on each of two ranks. It saves what it saw for the test to compare."""

import sys
from collections import Counter
from pathlib import Path

import gin
import torch
import torch.distributed as dist

from amago_like import Experiment, load_config
from amago_like.engine import Callback
from tests.engine.graphs.cases import AUTO, BOX, EAGER, METHODS, QUIET, RECORDING, encoder, shake
from tests.support import TINY

CASES = {"auto": (*AUTO, *BOX, *encoder("Identity")), "dreamer": METHODS["dreamer"]}
calls = Counter()


def counting(name, collective):
    def call(*args, **kwargs):
        calls[name] += 1
        return collective(*args, **kwargs)

    return call


class Counts(Callback):
    def prepare(self, run):
        self.by_update = []

    def after_update(self, run):
        self.by_update.append(dict(calls))
        calls.clear()


def trained(folder, name, *bindings):
    gin.clear_config()
    load_config(TINY, bindings=(*QUIET, *bindings))
    options = {"epochs": 1, "train_batches_per_epoch": 28, "batches_per_update": 2, "seed": 0}
    options |= {"callbacks": [counts := Counts()], "verbose": False, "ckpt_interval": None}
    with Experiment(ckpt_base_dir=folder, run_name=name, **options) as run:
        run.start()
        shake(run.policy)
        run.learn()
        replays = run.update_graph and run.update_graph.replays
        weights = {name: one.cpu() for name, one in run.policy.state_dict().items()}
        return weights, counts.by_update, replays, run.progress.trained_timesteps


if __name__ == "__main__":
    for name in ("all_reduce", "all_gather", "all_gather_object", "broadcast_object_list"):
        setattr(dist, name, counting(name, getattr(dist, name)))
    rank = Experiment().ranks.rank
    folder = Path(sys.argv[1], str(rank))
    results = {name: trained(folder, name, *case, *RECORDING) for name, case in CASES.items()}
    # Without statistics, which ranks otherwise share before a loss is taken, and not after.
    plain = (*AUTO, *encoder("Identity"), "Agent.popart = False")
    plain += ("FFTstepEncoder.normalize_inputs = False",)
    results |= {"flat": trained(folder, "flat", *plain, *RECORDING)}
    torch.save(results | {"ddp": trained(folder, "ddp", *plain, *EAGER)}, folder / "results.pt")
