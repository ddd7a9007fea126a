from collections import Counter

import gin
import pytest

from amago_like.nets.traj_encoders import GRUTrajEncoder
from amago_like.settings import configurable, gin_state


def test_short_names_are_unique():
    ours = [name for name in gin_state.registered() if name.startswith("amago_like.")]
    counts = Counter(name.rpartition(".")[2] for name in ours)
    assert len(ours) > 40 and counts.most_common(1)[0][1] == 1


@pytest.mark.parametrize(
    "prefix", ["", "amago.nets.traj_encoders.", "amago_like.nets.traj_encoders."]
)
def test_keys_take_either_prefix_and_counts_may_be_written_as_floats(prefix):
    gin.parse_config(f"{prefix}GRUTrajEncoder.d_output = 1e1")
    assert GRUTrajEncoder(4, 8).emb_dim == 10


def test_a_module_can_be_imported_after_gin_is_locked():
    gin.finalize()

    @configurable("late")
    class Latecomer:
        def __init__(self, size: int = 1):
            self.size = size

    assert Latecomer(2.0).size == 2 and gin.config_is_locked()
