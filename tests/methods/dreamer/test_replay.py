import gin
import numpy as np
import pytest
import torch

from amago_like.engine.checkpoints.weights import read_weights
from amago_like.errors import AmagoWarning
from amago_like.loading.datasets.base import BatchSize
from amago_like.loading.replay.states import state_updates
from tests.methods.presets import DREAMER, as_flags
from tests.probes import Counter
from tests.support import metric_rows, same_weights, stored, summary, two_ranks


def filled(dreamer, *bindings, **options):
    run = dreamer(*bindings, **options)
    run.collect_new_training_data()
    run.dataset.on_end_of_collection(run)
    return run


@pytest.mark.parametrize("cache_bytes", [0, 10**6])
def test_a_window_starts_from_the_memory_that_acting_had_there(dreamer, cache_bytes):
    run = filled(dreamer, f"DiskTrajDataset.cache_bytes = {cache_bytes}", traj_save_len=6)
    recorded = {
        observation.tobytes(): memory
        for piece in stored(run.folder.path)
        for observation, memory in zip(
            piece.obs["observation"], piece.extras["memory"], strict=False
        )
    }
    batch = run.dataset.sample_batch(BatchSize(60), 0)
    assert batch.time_idxs[:, 0].max() > 2
    for observation, memory in zip(batch.obs["observation"], batch.states, strict=True):
        assert np.array_equal(recorded[observation[0].numpy().tobytes()], memory)
    seen = run.policy.world.filter(batch)
    firsts = seen.packing.unpack(seen.memories)[:, 0]
    torch.testing.assert_close(firsts, batch.states.float(), atol=1e-3, rtol=0)
    assert firsts.std(0).min() > 0


def test_new_memories_are_written_to_their_own_rows_unless_they_are_not_finite(dreamer):
    data = filled(dreamer, make_train_env=lambda: Counter((9, 3, 6))).dataset
    for seed, shift in [*((seed, 100) for seed in range(10)), (0, torch.nan)]:
        batch = data.sample_batch(BatchSize(30), seed)
        fresh = shift + batch.obs["observation"][:, 1:, 2:].expand(-1, -1, 32)
        data.apply_updates(batch, state_updates(fresh, range(1, batch.rl2s.shape[1])))
    batch = data.sample_batch(BatchSize(30), 99)
    times = batch.time_idxs[:, 0, 0]
    assert times.max() > 2
    assert torch.equal(batch.states[times > 0, 0].long(), 100 + times[times > 0])


def test_an_update_renews_the_table_and_never_the_trajectories(dreamer):
    run = dreamer(epochs=4)
    run.learn()
    store = run.dataset.store
    tables = [(store.memory.states.of(shard), shard.columns) for shard in store.fifo.shards]
    assert any((table != columns["extras/memory"]).any() for table, columns in tables)
    on_disk = np.concatenate([piece.extras["memory"] for piece in stored(run.folder.path)])
    cached = [t.extras["memory"] for s in run.dataset.store.fifo.shards for t in s.trajectories()]
    assert np.array_equal(on_disk, np.concatenate(cached))


def test_a_resumed_run_equals_an_unbroken_one_and_needs_the_table_for_that(dreamer, tmp_path):
    def weights(name, epochs_of_each_start, damage=False):
        for epochs in epochs_of_each_start:  # one may find nothing left to do
            gin.clear_config()
            for path in (tmp_path / name).glob("buffer/latents/*") if damage else ():
                path.write_bytes(b"rubbish")
            run = dreamer(run_name=name, resume=True, epochs=epochs, ckpt_interval=50)
            # Two shards share one file, which a resumed run reads as one.
            for _ in range(2 * (not stored(run.folder.path))):
                with run.progress.clock.running():  # as within `learn`
                    run.collect_new_training_data()
            run.train_timesteps_per_epoch = 0
            run.learn()
        return run.policy.state_dict()

    unbroken = weights("unbroken", [6])
    assert same_weights(unbroken, weights("resumed", [3, 3, 6]))
    with pytest.warns(AmagoWarning, match="will be worked out again"):
        assert not same_weights(unbroken, weights("damaged", [3, 6], damage=True))


def test_tables_leave_with_their_trajectories(dreamer):
    run = dreamer("DiskTrajDataset.dset_max_size = 16")
    run.learn()
    buffer = run.folder.path / "buffer"
    files = {path.name for path in buffer.glob("fifo/*")}
    assert {path.stem for path in buffer.glob("latents/*")} == files and len(files) < 20
    run.delete_buffer_from_disk()
    assert not list(buffer.glob("latents/*"))


@pytest.mark.extras
def test_it_trains_on_two_ranks_then_resumes_with_an_actor(train, tmp_path):
    run, settings = tmp_path / "run", {"train_ratio": 2, "action_repeat": 2}
    flags = (*as_flags(DREAMER), "--resume", "--seed=0")
    for rank in [train(run, *flags, variables=own, epochs=2, **settings) for own in two_ranks()]:
        rank.finish()
    first = summary(run)
    assert (first["world_size"], first["total_frames"]) == (2, 2 * 2 * 100 * 2)
    assert 2 * 400 // 48 <= first["gradient_steps"] <= 2 * 400 // 24

    train(run, *flags, "--actors=1", epochs=22, **settings).finish()
    assert summary(run)["gradient_steps"] == first["gradient_steps"] + 40
    assert max(piece.weights_version for piece in stored(run)) > first["gradient_steps"]
    ratios = [row["dataset/Replay Ratio"] for row in metric_rows(run, "dataset/Replay Ratio")]
    assert min(ratios) > 1 and max(ratios) <= 2
    assert read_weights(run / "ckpts/latest/policy.pt")[0]["return_scale.percentiles"].any()
