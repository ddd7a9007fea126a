import pytest

from tests.methods.presets import DREAMER


@pytest.fixture
def dreamer(experiment):
    return lambda *bindings, **options: experiment(*DREAMER, *bindings, **options)
