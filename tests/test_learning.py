"""Small tasks that must be learned, each beside a control that must fail."""

import pytest
import torch
from gymnasium import spaces

from amago_like import get_agent_cls, get_traj_encoder_cls
from amago_like.envs import AMAGOEnv
from amago_like.loading import DiskTrajDataset, TrajectoryWriter
from tests.probes import Endless, MaskedRecall, Recall
from tests.support import collate, stored

QUICK = (
    "Experiment.parallel_actors = 16",
    "Experiment.train_timesteps_per_epoch = 12",
    "Experiment.train_batches_per_epoch = 15",
    "Experiment.batch_size = 32",
    "Experiment.learning_rate = 3e-3",
    "Experiment.epochs = 25",
    "Experiment.val_interval = 1",
    "Experiment.ckpt_interval = None",
    "Experiment.log_interval = 1000",
    "Experiment.sample_actions_val = False",
    "Evaluator.final_episodes = 200",
    "EpsilonGreedy.eps_end = 0.5",
    "Agent.tau = 0.1",
    "Agent.gamma = 0.9",
    "NCriticsTwoHot.min_return = 0",
    "NCriticsTwoHot.max_return = 10",
    "NCriticsTwoHot.output_bins = 16",
)
BOX = spaces.Box(-1, 1, (1,))


def score(experiment, *bindings, env=Recall, encoder="transformer", agent="agent", **options):
    types = {"traj_encoder_type": get_traj_encoder_cls(encoder), "agent_type": get_agent_cls(agent)}
    run = experiment(*QUICK, *bindings, make_train_env=env, target_score=0.95, **types, **options)
    run.learn()
    return run.outcome["score"]


@pytest.mark.probe
@pytest.mark.parametrize(
    ("encoder", "bindings"),
    [
        ("rnn", []),
        ("mamba", []),
        ("transformer", []),
        ("transformer", ["TformerTrajEncoder.pos_emb = 'rope'"]),
        (
            "transformer",
            ["TformerTrajEncoder.pos_emb = 'learnable'", "LearnablePosEmb.max_time_idx = 3"],
        ),
        ("transformer", ["FlashAttention.window_size = (2, 0)"]),
    ],
)
def test_a_sequence_model_learns_to_recall(experiment, encoder, bindings):
    assert score(experiment, *bindings, encoder=encoder) >= 0.95


@pytest.mark.probe
@pytest.mark.parametrize(
    ("encoder", "bindings"),
    [("ff", []), ("identity", []), ("transformer", ["FlashAttention.window_size = (0, 0)"])],
)
def test_without_memory_recall_stays_at_chance(experiment, encoder, bindings):
    # The previous action is hidden, or the agent would use it as a notepad.
    hidden = "FFTstepEncoder.hide_rl2s = True"
    assert score(experiment, hidden, *bindings, encoder=encoder, epochs=12) < 0.65


@pytest.mark.probe
def test_the_feed_forward_encoder_learns_what_needs_no_memory(experiment):
    assert score(experiment, env=lambda: Recall(delay=0), encoder="ff") >= 0.95


@pytest.mark.probe
@pytest.mark.parametrize(
    ("agent", "actions", "bindings"),
    [
        ("agent", BOX, []),
        ("agent", BOX, ["Actor.continuous_dist_type = @Beta"]),
        (
            "agent",
            BOX,
            [
                "Actor.continuous_dist_type = @GMM",
                "Agent.online_coeff = 0",
                "Agent.offline_coeff = 1",
            ],
        ),
        ("agent", spaces.MultiBinary(2), []),
        ("agent", spaces.MultiDiscrete([3, 2]), []),
        ("agent", spaces.Dict(answer=BOX, other=spaces.Discrete(3)), []),
        (
            "agent",
            None,
            [
                "Agent.actor_type = @ResidualActor",
                "ResidualActor.feature_dim = 32",
                "ResidualActor.residual_ff_dim = 32",
            ],
        ),
        (
            "agent",
            None,
            [
                "Agent.online_coeff = 0",
                "Agent.fbc_filter_func = @exp_filter",
                "exp_filter.beta = 3",
                "Agent.offline_coeff = 1",
            ],
        ),
        (
            "agent",
            None,
            [
                "Agent.online_coeff = 0",
                "Agent.fbc_filter_func = @leaky_relu_filter",
                "Agent.offline_coeff = 1",
                "Agent.n_step = 3",
            ],
        ),
        ("multitask", None, []),
        ("multitask", None, ["NCriticsTwoHot.head_per_action = True"]),
        ("multitask", BOX, ["NCriticsTwoHot.label_type = 'hlgauss'"]),
    ],
    ids=str,
)
def test_every_agent_and_policy_learns_to_recall(experiment, agent, actions, bindings):
    hidden = "FFTstepEncoder.hide_rl2s = True"
    # The reward is an exclusive or of cue and answer. A two-hot critic that reads the action as
    # an input is nearly additive in the two, and leaves that plateau after 5 to 50 epochs.
    epochs = 150 if agent == "multitask" else 25
    options = {"env": lambda: Recall(2, actions), "encoder": "rnn", "agent": agent}
    assert score(experiment, hidden, *bindings, epochs=epochs, **options) >= 0.95


@pytest.mark.probe
@pytest.mark.parametrize(
    ("terminated", "truncated", "value"),
    [
        (False, True, 1 / (1 - 0.9)),
        (True, False, 1 / (1 - 0.9 * 7 / 8)),
        (True, True, 1 / (1 - 0.9 * 7 / 8)),
    ],
)
def test_a_time_limit_is_bootstrapped_and_a_termination_is_not(
    experiment, terminated, truncated, value
):
    run = experiment(
        *QUICK,
        "FFTstepEncoder.hide_rl2s = True",
        "Agent.reward_multiplier = 1",
        "Agent.tau = 0.5",
        make_train_env=lambda: Endless(terminated, truncated),
        traj_encoder_type=get_traj_encoder_cls("ff"),
        val_interval=None,
        epochs=20,
        learning_rate=1e-3,
    )
    run.learn()
    q = 10 * run.policy.get_values(collate(stored(run.folder.path)[:8]))["q_sa"][..., -1, 0]
    assert q.mean().item() == pytest.approx(value, abs=0.3)


@pytest.mark.probe
@pytest.mark.parametrize(
    ("bindings", "learns"),
    [([], True), (["Agent.fake_filter = True", "Agent.online_coeff = 0"], False)],
)
def test_offline_training_beats_cloning_on_random_play(experiment, tmp_path, bindings, learns):
    source = experiment(
        *QUICK,
        "EpsilonGreedy.randomize_eps = False",
        make_train_env=Recall,
        train_timesteps_per_epoch=150,
    )
    source.collect_new_training_data()
    with TrajectoryWriter(tmp_path / "data" / "buffer" / "protected") as writer:
        writer.write(stored(source.folder.path))
    data = {"dataset": DiskTrajDataset(tmp_path, "data"), "train_timesteps_per_epoch": 0}
    found = score(
        experiment, *bindings, encoder="rnn", epochs=15, sample_actions_val=not learns, **data
    )
    assert found >= 0.95 if learns else found < 0.65


@pytest.mark.probe
@pytest.mark.parametrize("agent", ["agent", "multitask"])
@pytest.mark.parametrize(
    "make", [lambda: MaskedRecall(True), lambda: AMAGOEnv(MaskedRecall(False), mask_key="legal")]
)
@pytest.mark.filterwarnings("ignore:These settings have had no effect")  # those of the other agent
@pytest.mark.filterwarnings("error::amago_like.errors.AmagoWarning")
def test_recall_is_learned_without_ever_taking_a_masked_action(experiment, make, agent):
    options = {"env": make, "encoder": "rnn", "agent": agent, "epochs": 60}
    # With the action as an input, the two-hot critic values right and wrong answers alike for
    # so long that rounding decides the outcome. A head for each action has no such plateau.
    heads = "NCriticsTwoHot.head_per_action = True"
    assert score(experiment, "Agent.gamma = 0.5", heads, **options) >= 0.95


def test_a_masked_action_never_enters_a_target(experiment):
    run = experiment("Agent.num_critics = 1", make_train_env=lambda: MaskedRecall(True))
    run.collect_new_training_data()
    batch, agent = collate(stored(run.folder.path)), run.policy.eval()
    batch.obs["action_mask"][:] = torch.tensor([1, 1, 0, 1])
    agent(batch, log_step=True)
    before = agent.update_info["TD Target"]
    agent.target_critics.net.biases[-1].view(-1, 4)[:, 2] = 1e6
    agent(batch, log_step=True)
    assert agent.update_info["TD Target"] == before


@pytest.mark.parametrize("legal", [False, True])
def test_a_critic_that_reads_the_action_is_asked_only_about_legal_ones(experiment, legal):
    run = experiment(
        make_train_env=lambda: MaskedRecall(True), agent_type=get_agent_cls("multitask")
    )
    run.collect_new_training_data()
    batch, agent = collate(stored(run.folder.path)), run.policy.eval()
    batch.obs["action_mask"][:] = torch.tensor([1, 1, legal, 1])

    def target():
        torch.manual_seed(0)
        agent(batch, log_step=True)
        return agent.update_info["TD Target"]

    before = target()
    agent.target_critics.net.extra_weight[:, 1 + 2] = 100  # the discount comes before the actions
    assert (target() != before) == legal
