import numpy as np
import pytest
import torch

from amago_like.loading import MAGIC_PAD_VAL, Batch, RLData
from amago_like.loading.batch import window_bounds
from tests.support import random_batch


@pytest.mark.parametrize(
    ("mode", "starts"),
    [("none", range(7)), ("left", range(-3, 7)), ("right", range(9)), ("both", range(-3, 9))],
)
def test_window_starts_cover_their_range(mode, starts):
    seen = {window_bounds(10, 4, mode, draw) for draw in np.arange(0, 1, 0.001)}
    assert seen == {(max(start, 0), min(start + 4, 10)) for start in starts}
    assert window_bounds(4, 4, mode, 0.9) == (0, 4)


def test_clamped_windows_are_full_and_see_the_ends_more_often():
    starts = [window_bounds(10, 4, "clamped", (draw + 0.5) / 10) for draw in range(10)]
    assert starts == [(start, start + 4) for start in (0, 0, 0, 1, 2, 3, 4, 5, 6, 6)]


def test_padding_is_on_the_right_and_marks_the_lengths():
    batch = random_batch([2, 5])
    assert batch.rl2s.shape == (2, 6, 4) and batch.actions.shape == (2, 5, 3)
    for padding in (batch.obs["observation"][0, 3:], batch.time_idxs[0, 3:], batch.rews[0, 2:]):
        assert (padding == MAGIC_PAD_VAL).all()
    by_hand = Batch(batch.obs, batch.rl2s, batch.rews, batch.dones, batch.actions, batch.time_idxs)
    assert by_hand.lengths.tolist() == batch.lengths.tolist() == [2, 5]


def data(observations, times, done=False):
    dones = torch.tensor([[False], [False], [done]])
    rews, actions = torch.tensor([[1.0], [2], [3]]), torch.eye(3)
    obs = {"x": torch.arange(observations)}
    return RLData(obs, rews, dones, actions, torch.arange(times)[:, None])


def test_rl2s_hold_the_previous_reward_and_then_the_previous_action():
    assert data(4, 4).rl2s.tolist() == [[0, 0, 0, 0], [1, 1, 0, 0], [2, 0, 1, 0], [3, 0, 0, 1]]


def test_offline_data_may_be_one_short_but_no_other_length():
    assert data(4, 3).time_idxs.flatten().tolist() == [0, 1, 2, 3]
    assert len(data(3, 3, done=True)) == 3  # nothing is bootstrapped from the missing observation
    assert len(data(3, 3)) == 2
    for observations, times in [(3, 4), (5, 4), (4, 2)]:
        with pytest.raises(ValueError, match="n\\+1"):
            data(observations, times)
