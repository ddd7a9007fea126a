"""A batch with fixed shapes gives the loss, gradients and statistics of the packed one."""

import copy

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from amago_like.loading.fixed import BatchShape, FixedBatch
from tests.engine.graphs.cases import AUTO, BOX, METHODS, encoder

NO_DROPOUT = [f"TformerTrajEncoder.dropout_{name} = 0" for name in ("ff", "emb")]
NO_DROPOUT += ["FFTrajEncoder.dropout = 0"]
PPO, DREAMER = METHODS["ppo"], METHODS["dreamer"]
CASES = {
    **METHODS,
    **{name: (*AUTO, *encoder(name)) for name in ("FF", "LSTM", "MinGRU", "Mamba", "Identity")},
    "continuous": BOX,
    "auto, continuous": (*AUTO, *BOX),
    "auto, with a memory of actions": (*AUTO, "AutoAgent.action_memory = 4"),
    "two-hot": ("Experiment.agent_type = @MultiTaskAgent", "Agent.n_step = 3"),
    "burn-in": ("Agent.burn_in = 2", "Experiment.max_seq_len = 3"),
    "stored states": ("Agent.store_states = True", "Experiment.max_seq_len = 3", *encoder("GRU")),
    "ppo, transformer": (*PPO, *encoder("Tformer"), *BOX, "PPOAgent.kl_coeff = 0.1"),
    "dreamer, no decoder": (*DREAMER, *BOX, "WorldModel.decoder = False"),
}


class SteadyDraws(TorchFunctionMode):
    """Every draw is one value, since which draw a timestep gets depends on the shapes."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        if name == "gumbel_softmax":
            return args[0].softmax(-1)
        if name.startswith(("rand", "normal", "uniform", "exponential")):
            return result.fill_(0.3 if result.is_floating_point() else 1)
        return result


def learned(agent, batch):
    agent = copy.deepcopy(agent).train()
    with SteadyDraws():
        loss = agent.loss(batch).loss
    return loss, torch.autograd.grad(loss, agent.trainable_params), list(agent.buffers())


@pytest.mark.parametrize("case", CASES)
def test_filler_changes_nothing(experiment, case):
    run = experiment(*NO_DROPOUT, *CASES[case], epochs=1, val_interval=None, ckpt_interval=None)
    run.learn()
    run.collect_new_training_data()
    run.data.on_end_of_collection(run)
    run.data.on_start_of_training(run)
    run.progress.begin_epoch()
    batches = [batch.to(run.DEVICE) for batch in run.init_dloaders()][:2]
    most = map(max, *map(BatchShape.of, batches))
    shape = BatchShape(*(size + room for size, room in zip(most, (2, 1, 7, 3), strict=True)))
    fixed, run.policy.update_info = FixedBatch(batches[0], shape, run.DEVICE), {}
    for batch in batches:
        fixed.load(batch)
        wanted = learned(run.policy, batch)
        assert any(gradient.any() for gradient in wanted[1])
        for found, one in zip(*map(tree_leaves, (learned(run.policy, fixed), wanted)), strict=True):
            # Sums are taken in another order, so rounding goes by a tensor's largest entry.
            size = max([0.1, *one.detach().nan_to_num(0, 0, 0).abs().flatten().tolist()])
            torch.testing.assert_close(found, one, rtol=1e-3, atol=1e-4 * size)
