import pytest

from tests.methods.presets import DAGGER


@pytest.fixture
def dagger(experiment):
    return lambda *bindings, **options: experiment(*DAGGER, *bindings, **options)
