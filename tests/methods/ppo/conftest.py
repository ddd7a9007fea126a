import pytest

PPO = (
    "Experiment.agent_type = @PPOAgent",
    "Experiment.traj_encoder_type = @GRUTrajEncoder",
    "Experiment.exploration_wrapper_type = None",
    "Experiment.train_timesteps_per_epoch = 7",
    "Experiment.l2_coeff = 0",
    "FragmentDataset.minibatches = 2",
    "FragmentDataset.context_length = 3",
)


@pytest.fixture
def ppo(experiment):
    return lambda *bindings, **options: experiment(*PPO, *bindings, **options)


@pytest.fixture
def ppo_flags():
    return [f"--bind={binding}" for binding in PPO]
