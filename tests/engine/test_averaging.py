import pytest
import torch

from amago_like import load_policy
from amago_like.engine import EMA, Callback, ParameterDrift


def flat(agent):
    return torch.cat([parameter.detach().flatten() for parameter in agent.trainable_params])


class Watch(Callback):
    def prepare(self, experiment):
        self.seen = [flat(experiment.policy)]

    def after_update(self, experiment):
        self.seen.append(flat(experiment.policy))


def test_the_average_by_hand_is_what_acts_and_is_saved(experiment):
    run = experiment(callbacks=[EMA(0.5), watch := Watch()], batches_per_update=2, epochs=6)
    run.learn()
    average, *later = watch.seen
    assert len(later) == run.grad_update_counter == 12
    for update, weights in enumerate(later, 1):
        decay = min(0.5, (1 + update) / (10 + update))
        average = decay * average + (1 - decay) * weights
    assert not torch.allclose(average, later[-1], atol=1e-5)
    for agent in (run.policy, load_policy(run.folder.path).agent):
        torch.testing.assert_close(flat(agent), average)


def test_training_goes_on_from_the_live_weights_even_across_a_resume(experiment):
    options = {"epochs": 1, "train_batches_per_epoch": 8}
    plain = experiment(callbacks=[unaveraged := Watch()], **options)
    plain.learn()
    for _ in range(2):
        callbacks = [EMA(), averaged := Watch()]
        experiment(
            callbacks=callbacks, run_name="a", resume=True, steps_per_run=4, **options
        ).learn()
    assert torch.equal(averaged.seen[-1], unaveraged.seen[-1])


@pytest.mark.parametrize("how", ["init_from", "resume"])
def test_weights_from_elsewhere_start_the_average_and_the_drift_anew(experiment, how):
    source = experiment(run_name="source")
    source.learn()
    start = {"init_from": source.folder.path, "seed": 1}
    start = start if how == "init_from" else {"run_name": "source", "resume": True}
    run = experiment(callbacks=[EMA(), ParameterDrift(1)], learning_rate=0, epochs=4, **start)
    history = run.learn()
    assert torch.equal(flat(run.policy), flat(source.policy))
    assert [row["parameters/Drift"] for row in history if "parameters/Drift" in row][-1] == 0


def test_norm_and_drift(experiment):
    run = experiment(callbacks=[ParameterDrift(1)])
    start = flat(run.policy)
    row = [row for row in run.learn() if "parameters/Norm" in row][-1]
    assert row["parameters/Norm"] == pytest.approx(flat(run.policy).norm().item(), rel=1e-4)
    assert row["parameters/Drift"] == pytest.approx((flat(run.policy) - start).norm().item(), 1e-4)
