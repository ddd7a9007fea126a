import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from amago_like import Agent, Experiment, get_traj_encoder_cls
from amago_like.agent import MultiTaskAgent
from amago_like.engine.distributed.ranks import Ranks
from amago_like.engine.learning.learner import MAX_SKIPS_IN_A_ROW, Learner
from amago_like.engine.learning.optimizers import AdamWRel, Muon, orthogonalize
from amago_like.engine.run.schedule import Progress
from amago_like.errors import AmagoWarning, RunError
from tests.support import ACTION_SPACES, make_agent, metric_rows, random_batch, same_weights

# Nothing random, and no running statistics: then splitting a batch changes nothing.
STEADY = (
    "TformerTrajEncoder.dropout_ff = 0",
    "TformerTrajEncoder.dropout_emb = 0",
    "TformerTrajEncoder.sigma_reparam = False",
    "FFTstepEncoder.normalize_inputs = False",
    "Agent.popart = False",
    "Agent.num_critics = 1",
)


class PlainDescent(Experiment):
    """Adam would hide a gradient of the wrong size."""

    def init_optimizer(self, policy):
        return torch.optim.SGD(policy.trainable_params, lr=1e-3)


def weights(run):
    return {name: value.clone() for name, value in run.policy.state_dict().items()}


def flat(run):
    return torch.nn.utils.parameters_to_vector(run.policy.trainable_params).detach()


@pytest.mark.parametrize("grad_clip", [None, 1.0])
def test_accumulating_uneven_batches_equals_one_joined_batch(experiment, grad_clip):
    joined = experiment(*STEADY, cls=PlainDescent, grad_clip=grad_clip)
    split = experiment(*STEADY, cls=PlainDescent, grad_clip=grad_clip, batches_per_update=2)
    before = flat(split)
    for update in range(2):
        joined.train_step(random_batch([1, 2, 7, 8]), False)
        split.train_step(random_batch([1, 2]), False)
        assert split.grad_update_counter == update
        split.train_step(random_batch([7, 8]), False)
    assert split.grad_update_counter == 2 and not torch.equal(flat(split), before)
    torch.testing.assert_close(split.policy.state_dict(), joined.policy.state_dict())


def test_clipping_bounds_the_step_and_norms_are_logged_before_it(experiment):
    run = experiment(cls=PlainDescent, lr_warmup_steps=0, grad_clip=0.5)
    before = flat(run)
    metrics = run.train_step(random_batch([5, 8]), log_step=True)
    assert (flat(run) - before).norm().item() == pytest.approx(0.5e-3, rel=1e-2)
    assert metrics["Critic Grad Norm"] > 0.5
    assert metrics["Unmasked Batch Size (in Timesteps)"] == 13
    assert (metrics["Sequence Length"], metrics["Batch Size (in Timesteps)"]) == (9, 16)


def test_warm_up_counts_updates_and_an_epoch_leaves_no_gradient_pending(experiment):
    run = experiment(batches_per_update=3, lr_warmup_steps=4)
    run.learn()
    rows = metric_rows(run.folder.path, "train-update/Learning Rate")
    rates = [row["train-update/Learning Rate"] for row in rows]
    assert rates == pytest.approx([2.5e-4, 5e-4, 7.5e-4, 1e-3, 1e-3, 1e-3])


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_non_finite_step_is_named_and_leaves_no_trace(experiment, optimizer, device):
    bindings = (*STEADY, f"Experiment.device = {device!r}", "Speedups.cuda_graphs = False")
    clean, hit = (experiment(*bindings, optimizer_type=optimizer) for _ in range(2))
    good, bad = random_batch([5, 8]), random_batch([5, 8])
    bad.rews[0, 1] = math.nan
    for batch in (good, good):
        clean.train_step(batch, False)
    with pytest.warns(AmagoWarning, match="NaN or infinite at update 1"):
        for batch in (good, bad, good):
            hit.train_step(batch, False)
            hit.learner.settle()
    assert hit.grad_update_counter == 2 and same_weights(weights(hit), weights(clean))
    assert hit.lr_schedule.get_last_lr() == clean.lr_schedule.get_last_lr()


def test_statistics_stay_clean_and_endless_bad_steps_end_the_run(experiment):
    run, bad = experiment(), random_batch([5])
    bad.obs["observation"][0, 1] = math.nan
    with pytest.warns(AmagoWarning), pytest.raises(RunError, match="times in a row"):
        for _ in range(MAX_SKIPS_IN_A_ROW):
            run.train_step(bad, False)
    assert all(tensor.isfinite().all() for tensor in weights(run).values())


def test_an_fp16_overflow_lowers_the_scale_and_moves_no_target_or_schedule(experiment):
    run = experiment(*STEADY, mixed_precision="fp16")
    before, rate = weights(run), run.lr_schedule.get_last_lr()
    run.train_step(random_batch([5, 8]), False)
    assert run.grad_update_counter == 0 and run.learner.state_dict()["scaler"]["scale"] == 2**15
    assert same_weights(weights(run), before) and run.lr_schedule.get_last_lr() == rate
    for _ in range(15):
        run.train_step(random_batch([5, 8]), False)
    assert run.grad_update_counter > 0


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
@pytest.mark.parametrize("encoder", ["rnn", "transformer", "mamba"])
def test_acting_and_training_both_use_the_chosen_precision(experiment, precision, dtype, encoder):
    run = experiment(
        mixed_precision=precision, traj_encoder_type=get_traj_encoder_cls(encoder), epochs=1
    )
    seen = set()
    layer = run.policy.actor.mlp.output
    layer.register_forward_hook(lambda module, _, output: seen.add((module.training, output.dtype)))
    run.learn()
    assert seen == {(True, dtype), (False, dtype)}
    assert all(t.isfinite().all() and t.dtype != dtype for t in weights(run).values())


class Edits(PlainDescent):
    def compute_loss(self, batch, log_step):
        losses = super().compute_loss(batch, log_step)
        self.edit(losses)
        return losses


@pytest.mark.parametrize(
    "edit",
    [
        lambda losses: losses.update({"Critic Loss": 0.0}),
        lambda losses: losses["Critic Loss"].mul_(0),
        lambda losses: losses.update(Loss=losses["Actor Loss"]),
    ],
)
def test_the_update_is_made_from_what_compute_loss_returns(experiment, edit):
    run, expected = (
        experiment(*STEADY, cls=Edits),
        experiment(*STEADY, cls=PlainDescent, critic_loss_weight=0),
    )
    run.edit = edit
    for each in (run, expected):
        each.train_step(random_batch([5]), False)
    torch.testing.assert_close(weights(run), weights(expected), rtol=0, atol=1e-8)


def test_an_experiments_mask_hook_reaches_the_loss(experiment):
    class FirstStepOnly(Experiment):
        def edit_actor_mask(self, batch, actor_loss, pad_mask):
            return super().edit_actor_mask(batch, actor_loss, pad_mask) & (
                batch.time_idxs[:, :-1, None] == 0
            )

    metrics = experiment(cls=FirstStepOnly).train_step(random_batch([5, 8]), False)
    assert metrics["Unmasked Batch Size (in Timesteps)"] == 2


class NoStrayTensors(TorchDispatchMode):
    """The meta device lets some operations mix in CPU tensors that a GPU would refuse."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [t for t in torch.utils._pytree.tree_leaves((args, kwargs)) if torch.is_tensor(t)]
        assert len({tensor.device for tensor in tensors if tensor.ndim}) <= 1, function
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("agent_type", "actions", "encoder"),
    [
        *(
            (agent, actions, "transformer")
            for agent in (Agent, MultiTaskAgent)
            for actions in ACTION_SPACES
        ),
        *((Agent, "discrete", encoder) for encoder in ("ff", "rnn", "mamba")),
    ],
)
def test_acting_and_updating_never_wait_for_the_device(agent_type, actions, encoder):
    """On the meta device, reading any value back raises."""
    agent = make_agent(actions, get_traj_encoder_cls(encoder), agent_type).to("meta")
    batch = random_batch([2, 5], actions).to("meta")
    muon = Muon(
        [parameter for parameter in agent.trainable_params if parameter.ndim > 1], 1e-3, 0.1
    )
    learner = Learner(
        agent, agent, {"muon": muon}, Progress(), Ranks(), grad_clip=1, skip_on_device=True
    )
    with NoStrayTensors():
        learner.learn_from(7, lambda: agent(batch, log_step=False))
        state = agent.eval().init_hidden_state(2, torch.device("meta"))
        for t in range(2):
            obs = {"observation": batch.obs["observation"][:, t, None]}
            with torch.no_grad():
                chosen, state = agent.get_actions(
                    obs, batch.rl2s[:, t, None], batch.time_idxs[:, t, None], state
                )
            state = agent.reset_hidden_state(state, batch.lengths == 2)
    assert chosen.is_meta and chosen.shape[:2] == (2, 1) and muon.state


def test_muon_steps_along_the_gradients_singular_vectors_at_adams_size():
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(gradient := torch.randn(32, 64), full_matrices=False)
    assert torch.linalg.svdvals(orthogonalize(gradient[None], 5)).sub(1).abs().max() < 0.35
    wide, tall = torch.zeros(32, 64), torch.zeros(64, 32)
    wide.grad, tall.grad = gradient, 1000 * gradient.T
    Muon([wide, tall], lr=0.1, iterations=5).step()
    torch.testing.assert_close(wide, tall.T)
    assert torch.cosine_similarity(wide.flatten(), -(left @ right).flatten(), 0) > 0.97
    assert wide.square().mean().sqrt().item() == pytest.approx(0.2 * 0.1, rel=0.2)


def test_muon_in_blocks_treats_each_block_of_the_shorter_side_as_a_matrix():
    torch.manual_seed(0)
    gradient = torch.randn(32, 64) * torch.logspace(0, 3, 32)[:, None]
    wide, tall, halves = torch.zeros(32, 64), torch.zeros(64, 32), torch.zeros(2, 16, 64)
    wide.grad, tall.grad, halves.grad = gradient, gradient.T, gradient.view(2, 16, 64)
    Muon([wide, tall], lr=0.1, block_rows=16).step()
    Muon([halves], lr=0.1).step()
    torch.testing.assert_close(wide, halves.view(32, 64))
    torch.testing.assert_close(wide, tall.T)


def test_adamw_rel_restarts_its_count():
    parameter, counts = torch.zeros(1), []
    optimizer = AdamWRel([parameter], reset_interval=2)
    for _ in range(5):
        parameter.grad = torch.ones(1)
        optimizer.step()
        counts.append(int(optimizer.state[parameter]["step"]))
    assert counts == [1, 2, 1, 2, 1]


def test_the_momentum_of_a_dead_unit_never_becomes_subnormal():
    weight = torch.nn.Parameter(torch.ones(2, 2))
    optimizer, weight.grad = Muon([weight], lr=0.0, momentum=0.5), torch.ones(2, 2)
    for _ in range(140):
        optimizer.step()
        weight.grad[0] = 0
    assert optimizer.state[weight]["momentum"].tolist() == [[0, 0], [1, 1]]
