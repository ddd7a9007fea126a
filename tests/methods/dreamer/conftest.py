import pytest

DREAMER = (
    "Experiment.agent_type = @DreamerAgent",
    "Experiment.exploration_wrapper_type = None",
    "Experiment.optimizer_type = 'laprop'",
    "Experiment.grad_clip = None",
    "Experiment.l2_coeff = 0",
    "Experiment.max_seq_len = 4",
    "Experiment.train_batches_per_epoch = 2",
    "DreamerSize.preset = 'cpu'",
    "DreamerSize.memory = 32",
    "DreamerSize.units = 32",
    "DreamerSize.variables = 4",
    "DreamerSize.classes = 4",
    "DreamerSize.layers = 1",
    "DreamerAgent.horizon = 3",
    "DreamerAgent.bins = 41",
)


@pytest.fixture
def dreamer(experiment):
    return lambda *bindings, **options: experiment(*DREAMER, *bindings, **options)


@pytest.fixture
def dreamer_flags():
    return [f"--bind={binding}" for binding in DREAMER]
