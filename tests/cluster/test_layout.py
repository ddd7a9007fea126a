import pytest

from amago_like.cluster import RayCluster
from amago_like.errors import ConfigError


@pytest.mark.parametrize(
    ("settings", "nodes", "fits"),
    [
        ({}, [{"CPU": 2}], True),
        ({"workers": 10, "worker_cpus": 0.1}, [{"CPU": 2}], True),
        ({"workers": 2}, [{"CPU": 2}], False),
        ({"worker_cpus": 2}, [{"CPU": 2}, {"CPU": 1}], False),
        ({"learners": 2}, [{"CPU": 1}, {"CPU": 3}], True),
        ({"learner_gpus": 1}, [{"CPU": 2}, {"CPU": 2, "GPU": 1}], False),
        ({"worker_gpus": 0.5}, [{"CPU": 2}, {"CPU": 2, "GPU": 1}], True),
        ({"workers": 3, "worker_gpus": 0.6}, [{"CPU": 4, "GPU": 2}], False),
    ],
)
def test_each_process_must_fit_on_one_node_and_the_first_learner_on_ours(settings, nodes, fits):
    assert RayCluster(**settings).fits(nodes) == fits


def test_workers_are_shared_evenly():
    with pytest.raises(ConfigError, match="multiple of learners"):
        RayCluster(workers=3, learners=2)
