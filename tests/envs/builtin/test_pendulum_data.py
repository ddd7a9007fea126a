import pytest

from amago_like.envs.builtin.pendulum_data import pendulum_dataset

pytestmark = pytest.mark.extras


def test_the_good_share_is_good_and_only_a_finished_recording_is_reused(tmp_path, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset_id = pendulum_dataset(episodes=10, good_share=0.2)
    returns = [episode.rewards.sum() for episode in minari.load_dataset(dataset_id)]
    assert [total > -400 for total in returns] == [True] * 2 + [False] * 8

    (mark := tmp_path / dataset_id / "mark").touch()
    assert pendulum_dataset(10, 0.2) == dataset_id and mark.exists()
    (tmp_path / dataset_id / "finished").unlink()
    assert len(minari.load_dataset(pendulum_dataset(10, 0.2))) == 10 and not mark.exists()
