from collections import Counter

import numpy as np
import pytest

from amago_like.hindsight import Relabeler, Trajectory
from amago_like.loading import BatchSize
from amago_like.trajectory import build_rl2s
from tests.loading.test_disk import dataset


def episode(number, total=0.0, length=8):
    rewards = np.append(np.zeros(length - 1), total)
    obs = {"x": np.full((length + 1, 1), number)}
    return Trajectory(obs, build_rl2s(rewards, np.ones((length, 1))), terminated=True)


def add(data, episodes):
    with data.open_writer("traj", True) as writer:
        writer.write(episodes)
    data.on_end_of_collection()


def shares(data, count=4000):
    drawn = Counter(data.sample_batch(BatchSize(count), 0).obs["x"][:, 0, 0].int().tolist())
    return Counter({number: times / count for number, times in drawn.items()})


class Unchanged(Relabeler):
    def relabel(self, traj):
        return traj


@pytest.mark.parametrize("options", [{}, {"cache_bytes": 0}, {"relabeler": Unchanged()}])
def test_a_rare_success_gets_its_share_until_it_is_evicted(tmp_path, options):
    data = dataset(tmp_path, best_share=0.25, dset_max_size=100, **options)
    add(data, [episode(n, n == 30) for n in range(100)])
    assert shares(data, 1500)[30] == pytest.approx(0.25 + 0.75 / 100, abs=0.04)
    add(data, [episode(n) for n in range(100, 120)])  # which moves it in the queue
    assert shares(data, 1500)[30] == pytest.approx(0.25 + 0.75 / 100, abs=0.04)
    add(data, [episode(n) for n in range(120, 140)])
    assert max(shares(data, 1500).values()) < 0.03  # equal returns have no best


def test_only_the_newest_steps_are_drawn_once_there_are_enough(tmp_path):
    data = dataset(tmp_path, recent_share=0.5)
    add(data, [episode(n, length=1000) for n in range(10)])
    assert set(shares(data)) == set(range(10))
    add(data, [episode(n, length=1000) for n in range(10, 40)])
    assert set(shares(data)) == set(range(20, 40))


def test_merely_good_returns_are_favoured_only_when_asked(tmp_path):
    for above, drawn in [(None, range(20)), (0.75, range(15, 20))]:
        data = dataset(tmp_path / str(above), best_share=1, best_above=above)
        add(data, [episode(n, n) for n in range(20)])
        assert set(shares(data)) == set(drawn)
