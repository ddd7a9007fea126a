"""What the plain command asks of a GPU, by the simulated card's counts."""

import pytest

import amago_like
from amago_like import Experiment
from amago_like.engine.acting.rollout import PolicyRunner
from tests.simulated_cuda.card import card

pytestmark = pytest.mark.simulated
# These shorten the simulation, and change nothing about the shapes of the batches.
SMALL = {"Evaluator.final_episodes": 1, "val_interval": None, "verbose": False}
NARROW_DREAMER = {"DreamerAgent.horizon": 1, "DreamerSize.memory": 32, "DreamerSize.units": 32}
RECIPES = {
    "auto": {"TformerTrajEncoder.n_layers": 1},
    "ppo": {"FragmentDataset.context_length": 4},
    "dreamer": NARROW_DREAMER | {"max_seq_len": 3, "train_ratio": 8, "DreamerSize.layers": 1},
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_update_is_one_replay_and_an_acting_step_one_replay_and_one_wait(
    recipe, tmp_path, monkeypatch
):
    updates, steps = [], []
    train_step, run_policy = Experiment.train_step, PolicyRunner.run
    load_batch = amago_like.loading.RLDataset.numbered_batch

    def counted_update(run, batch, log_step):
        with card.counting() as counts:
            metrics = train_step(run, batch, log_step)
        updates.append((counts["replay"], counts["wait"]))
        return metrics

    def counted_rollout(runner, envs, timesteps, state=None, sample=True, after_step=None):
        totals = [card.counts.copy()]

        def note_step():
            totals.append(card.counts.copy())
            counts = totals[-1] - totals[-2]
            steps.append((counts["replay"], counts["wait"]))
            return (after_step or runner.after_step)()

        return run_policy(runner, envs, timesteps, state, sample, note_step)

    def counted_loading(*arguments):
        with card.counting() as counts:
            batch = load_batch(*arguments)
        assert not counts["wait"]
        return batch

    monkeypatch.setattr(Experiment, "train_step", counted_update)
    monkeypatch.setattr(PolicyRunner, "run", counted_rollout)
    monkeypatch.setattr(amago_like.loading.RLDataset, "numbered_batch", counted_loading)
    settings = SMALL | RECIPES[recipe] | {"budget": "400 updates"}
    config = () if recipe == "auto" else recipe
    run = amago_like.train(
        "CartPole-v1", config=config, settings=settings, seed=0, run_dir=tmp_path
    )

    assert run.summary["device"] == "cuda"
    assert run.summary["graphed_share"] >= (0.9 if recipe == "ppo" else 0.85)
    # Those with several replays made a recording, and checked it.
    assert sum(replays > 1 for replays, _ in updates) <= (16 if recipe == "auto" else 3)
    # Dreamer's first epoch is long enough for the host to catch up on its steps and states once.
    waits = sum(waits for replays, waits in updates if replays == 1)
    assert waits <= (2 if recipe == "dreamer" else 0)
    # Training, and greedy and sampled evaluation, each take three eager steps and a recording.
    assert steps.count((1, 1)) >= len(steps) - 3 * 4
