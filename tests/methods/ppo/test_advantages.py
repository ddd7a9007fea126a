import numpy as np
import pytest

from amago_like.methods.ppo.advantages import joined_advantages
from amago_like.trajectory import Trajectory, build_rl2s


def fragment(rewards, index=0, stream=0, **facts):
    rl2s = build_rl2s(np.array(rewards), np.zeros((len(rewards), 1)))
    return Trajectory({}, rl2s, notes={"place": np.array([[stream, index]])}, **facts)


def advantages(fragments, values, gather=lambda links: [links], gamma=0.5):
    values = [np.array(own, float) for own in values]
    found = joined_advantages(fragments, values, gamma, 0.5, gather)
    return [own.tolist() for own in found]


# The deltas are 1 + 0.5 * 4 - 2 = 1, then 2 + 0.5 * 8 - 4 = 2, or -2 with no bootstrap.
@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ({}, [1.5, 2]),
        ({"truncated": True}, [1.5, 2]),
        ({"terminated": True}, [0.5, -2]),
        ({"terminated": True, "truncated": True}, [0.5, -2]),
    ],
)
def test_one_fragment_by_hand(ends, expected):
    assert advantages([fragment([1, 2], **ends)], [[2, 4, 8]]) == [expected]


def pieces(seed):
    """One episode, whole and in pieces whose own bootstrap values are all wrong."""
    rng = np.random.default_rng(seed)
    rewards, values = rng.normal(size=12), rng.normal(size=13)
    cuts = [0, *sorted(rng.choice(np.arange(1, 12), 3, replace=False)), 12]
    spans = list(enumerate(zip(cuts, cuts[1:], strict=False)))
    parts = [fragment(rewards[a:b], index, start_time=a) for index, (a, b) in spans]
    part_values = [[*values[a:b], values[b] + (b < 12)] for _, (a, b) in spans]
    return advantages([fragment(rewards)], [values], gamma=0.9)[0], parts, part_values


@pytest.mark.parametrize("seed", range(5))
def test_joined_fragments_equal_the_unbroken_episode_in_any_order(seed):
    whole, parts, values = pieces(seed)
    assert sum(advantages(parts[::-1], values[::-1], gamma=0.9)[::-1], []) == pytest.approx(whole)


def test_neighbours_may_be_on_other_ranks():
    whole, parts, values = pieces(0)
    sent = []
    for rank in (0, 1):
        advantages(
            parts[rank::2], values[rank::2], gather=lambda x: sent.append(x) or [x], gamma=0.9
        )
    even, odd = (
        advantages(parts[rank::2], values[rank::2], gather=lambda _: sent, gamma=0.9)
        for rank in (0, 1)
    )
    assert even[0] + odd[0] + even[1] + odd[1] == pytest.approx(whole)


@pytest.mark.parametrize(
    "stranger",
    [{"index": 2, "start_time": 2}, {"index": 1, "stream": 1, "start_time": 2}, {"index": 1}],
    ids=["a gap", "another stream", "a new episode"],
)
def test_without_its_neighbour_a_fragment_falls_back_on_its_bootstrap(stranger):
    fragments = [fragment([1, 2]), fragment([100], **stranger)]
    assert advantages(fragments, [[2, 4, 8], [50, 0]])[0] == [1.5, 2]
