import pytest

from tests.methods.presets import PPO


@pytest.fixture
def ppo(experiment):
    return lambda *bindings, **options: experiment(*PPO, *bindings, **options)
