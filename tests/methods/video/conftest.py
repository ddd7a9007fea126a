import pytest

from tests.methods.presets import VIDEO


@pytest.fixture
def video(experiment):
    return lambda *bindings, **options: experiment(*VIDEO, *bindings, **options)
