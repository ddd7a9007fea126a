import shutil

import pytest
import torch

from amago_like import get_traj_encoder_cls, load_config, load_policy
from amago_like.engine.learning.speedups import threads_for
from amago_like.system.hardware import available_cores
from tests.probes import Recall
from tests.support import fingerprint, metric_rows, random_batch, stored
from tests.test_learning import QUICK


def test_threads_follow_the_work_and_never_exceed_the_ranks_share(monkeypatch):
    torch.set_num_threads(2)
    for work, threads in [(10, 1), (10**6, 2)]:
        with threads_for(work, work):
            assert torch.get_num_threads() == threads
    assert torch.get_num_threads() == 2
    cores = available_cores()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert available_cores() == max(1, cores // 2)


@pytest.mark.extras
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_layers_give_the_same_losses_and_compile_once(experiment):
    steady = ("TformerTrajEncoder.dropout_ff = 0", "TformerTrajEncoder.pos_emb = 'fixed+rope'")
    eager, compiled = experiment(*steady), experiment(*steady, "Speedups.compile = True")
    for index, lengths in enumerate([[5, 8], [1], [8, 8, 8], [2, 3, 4, 7]]):
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            losses = []
            for run in (eager, compiled):
                torch.manual_seed(index)
                losses.append(run.train_step(random_batch(lengths), False)["Loss"])
        torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-4)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2
    compiled.learn()
    assert load_policy(compiled.folder.path).act([0, 0, 0, 0]) in range(3)


@pytest.mark.gpu
@pytest.mark.real_card
@pytest.mark.parametrize("encoder", ["rnn", "transformer", "mamba"])
@pytest.mark.parametrize("setting", ["plain", "gpu", "fp16", "compile"])
def test_recall_is_learned_and_resumed_on_a_gpu(experiment, encoder, setting):
    if setting == "gpu":
        load_config("gpu")
    extra = {
        "fp16": ["Experiment.mixed_precision = 'fp16'"],
        "compile": ["Speedups.compile = True"],
    }
    bindings = (*QUICK, *extra.get(setting, []), "Experiment.ckpt_interval = 5")
    options = {
        "make_train_env": Recall,
        "traj_encoder_type": get_traj_encoder_cls(encoder),
        "run_name": "r",
    }
    run = experiment(*bindings, target_score=0.95, **options)
    run.learn()
    assert run.DEVICE.type == "cuda" and run.outcome["score"] >= 0.95
    assert metric_rows(run.folder.path, "time/Peak GPU Memory (MB)")
    assert (
        experiment(*bindings, resume=True, **options).grad_update_counter == run.grad_update_counter
    )


@pytest.mark.gpu
@pytest.mark.parametrize("encoder", ["ff", "rnn", "transformer"])
def test_cuda_graphs_take_the_same_actions(experiment, encoder):
    def episodes(graphs):
        options = {
            "traj_encoder_type": get_traj_encoder_cls(encoder),
            "sample_actions": False,
            "train_timesteps_per_epoch": 200,
        }
        run = experiment(f"Speedups.cuda_graphs = {graphs}", **options)
        run.collect_new_training_data()
        return list(map(fingerprint, stored(run.folder.path)))

    assert episodes(True) == episodes(False)


@pytest.mark.gpu
def test_an_asynchronous_update_never_synchronises(experiment):
    run = experiment("Speedups.cuda_graphs = False", optimizer_type="muon")
    batches = [random_batch([2, 5]).pin_memory() for _ in range(2)]
    run.train_step(batches[0], False)
    torch.cuda.set_sync_debug_mode("error")
    try:
        run.train_step(batches[1], False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.grad_update_counter == 2
