import pytest
from gymnasium import spaces

from amago_like.engine import LaProp
from amago_like.methods.dreamer import DreamerAgent
from tests.probes import Endless, Recall
from tests.support import metric_rows

pytestmark = pytest.mark.probe

QUICK = (
    "Experiment.parallel_actors = 16",
    "Experiment.train_timesteps_per_epoch = 4",
    "Experiment.train_batches_per_epoch = 10",
    "Experiment.batch_size = 24",
    "Experiment.learning_rate = 5e-3",
    "Experiment.val_interval = 2",
    "Experiment.ckpt_interval = None",
    "Experiment.log_interval = 10",
    "Experiment.sample_actions_val = False",
    "Evaluator.final_episodes = 200",
    "DreamerAgent.entropy_coeff = 0.05",
    "DreamerAgent.horizon = 2",
)


class UnevenRecall(Recall):
    """Forgetting a 1 costs 1, so the best guess still earns 0.5.

    Even rewards are an exclusive or of cue and answer, which takes a model twice as long to find.
    """

    def step(self, action):
        observation, reward, ended, *rest = super().step(action)
        return observation, reward - (ended and not reward) * self.cue, ended, *rest


class SlowActor(DreamerAgent):
    """Its actor learns at a fifth of the model's rate.

    At the full rate, the actor's mean runs into the flat of its tanh before the model knows the
    reward. The entropy bonus only widens the deviation, so the mean is slow to come back.
    """

    def make_optimizers(self):
        return {"actor": LaProp(self.actor.parameters(), 1e-3)}


def score(dreamer, *bindings, actions=None, epochs=150, **options):
    """It stops at its target, usually after 20 epochs; the cap leaves room for a long plateau."""
    options |= {"make_train_env": lambda: UnevenRecall(1, actions), "target_score": 0.95}
    run = dreamer(*QUICK, *bindings, epochs=epochs, **options)
    run.learn()
    return run.outcome["score"]


def test_recall_is_learned_in_imagination(dreamer):
    assert score(dreamer) >= 0.95


def test_recall_is_learned_with_continuous_actions_and_no_decoder(dreamer):
    options = {"actions": spaces.Box(-1, 1, (1,)), "agent_type": SlowActor}
    assert score(dreamer, "WorldModel.decoder = False", **options) >= 0.95


def test_recall_stays_at_chance_if_the_latent_can_hold_nothing(dreamer):
    assert score(dreamer, "DreamerSize.classes = 1", epochs=30) < 0.65


@pytest.mark.parametrize("terminated", [True, False])
def test_only_a_true_end_teaches_the_model_to_expect_one(dreamer, terminated):
    env = lambda: Endless(terminated, not terminated)  # noqa: E731
    run = dreamer(*QUICK, make_train_env=env, epochs=6, val_interval=None, batch_size=8)
    run.learn()
    key = "train-update/Imagined Continue"
    assert (metric_rows(run.folder.path, key)[-1][key] > 0.99) != terminated
