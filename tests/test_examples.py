import json

import pytest

from tests.support import ROOT

BINDINGS = [
    "Experiment.epochs = 2",
    "Experiment.train_batches_per_epoch = 2",
    "Experiment.parallel_actors = 4",
]
BINDINGS += ["Experiment.train_timesteps_per_epoch = 60", "Evaluator.final_episodes = 4"]
FLAGS = "--run_name r --buffer_dir runs --epochs 2 --batches_per_epoch 2 --timesteps_per_epoch 60"
FLAGS += " --parallel_actors 4 --memory_size 32 --memory_layers 1 --no_log"


def trained_runs(folder):
    summaries = (json.loads(path.read_text()) for path in folder.glob("runs/*/summary.json"))
    return [
        summary
        for summary in summaries
        if summary["gradient_steps"] and summary["score"] is not None
    ]


@pytest.mark.parametrize(
    "script", sorted(ROOT.glob("examples/custom_*.py")), ids=lambda path: path.stem
)
@pytest.mark.extras
def test_an_example_trains(launch, tmp_path, script):
    launch(
        script, *(FLAGS.split() if "add_common_cli" in script.read_text() else BINDINGS), fork=True
    ).finish()
    assert len(trained_runs(tmp_path)) == 1


@pytest.mark.extras
def test_a_clone_is_fine_tuned_on_ray(launch, tmp_path):
    flags = ["--folder=runs", "--updates=2", "--frames=2000"]
    output = launch(ROOT / "examples/finetune_cloned.py", *flags).finish()
    assert "fine-tuned" in output and len(trained_runs(tmp_path)) == 2
