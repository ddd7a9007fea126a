import numpy as np
import pytest

from amago_like.envs.builtin.xland_minigrid import XLandMinigridVectorizedGym
from amago_like.errors import ConfigError
from tests.support import stored

pytestmark = pytest.mark.extras
SMALL = {"rooms": 1, "grid_size": 9}
BALL, NEAR = 3, 3  # a tile, and the goal of standing beside a tile


@pytest.fixture
def arrays():
    """Ten rule sets: go to the ball of colour 1 to 10."""
    colours = range(1, 11)
    return {
        "goals": np.uint8([[NEAR, BALL, colour, 0, 0] for colour in colours]),
        "rules": np.zeros((10, 1, 7), np.uint8),
        "init_tiles": np.uint8([[[BALL, colour]] for colour in colours]),
        "num_rules": np.zeros(10, np.uint8),
    }


@pytest.fixture
def file(arrays, tmp_path):
    np.savez(tmp_path / "rules.npz", **arrays)
    return str(tmp_path / "rules.npz")


def test_a_rule_set_lasts_k_attempts_with_a_reset_step_after_each(experiment, file):
    def make():
        return XLandMinigridVectorizedGym(8, ruleset_benchmark=file, k_shots=2, **SMALL)

    options = {"env_mode": "already_vectorized", "parallel_actors": 8, "val_interval": None}
    run = experiment(make_train_env=make, train_timesteps_per_epoch=1000, epochs=1, **options)
    logged = {key: value for row in run.learn() for key, value in row.items()}
    episodes = [one for one in stored(run.folder.path) if one.terminated]
    assert len(episodes) >= 16 and max(map(len, episodes)) == 2 * (3 * 81 + 1)
    for one in episodes:
        ends = np.flatnonzero(one.obs["direction_done"][:-1, -1])
        assert len(ends) == 2 and ends[-1] == len(one) - 1 and one.truncated
        assert set(np.flatnonzero(one.rews)) <= set(ends - 1)
        assert len(np.unique(one.obs["goal"], axis=0)) == 1
        assert (one.obs["direction_done"][:, :4].sum(1) == 1).all()
    assert 1 < len({one.obs["goal"][0, 2] for one in episodes}) <= 8
    second = [value for key, value in logged.items() if "Average Ep 1 Return" in key]
    returns = [one.rews[-2, 0] for one in episodes]
    assert second == [pytest.approx(np.mean(returns))] and second[0] > 0


def test_the_splits_share_no_rule_set_and_a_name_is_read_from_xlands_folder(
    arrays, tmp_path, monkeypatch
):
    import jax.numpy as jnp
    from xminigrid import benchmarks

    monkeypatch.setattr(benchmarks, "DATA_PATH", str(tmp_path))
    saved = {name: jnp.asarray(array) for name, array in arrays.items()}
    benchmarks.save_bz2_pickle(saved, str(tmp_path / benchmarks.NAME2HFFILENAME["small-1m"]))
    envs = [XLandMinigridVectorizedGym(2, train_test_split=part) for part in ("train", "test")]
    seen, unseen = (set(env.rulesets.goals[:, 2].tolist()) for env in envs)
    assert (len(seen), len(unseen), len(seen | unseen)) == (8, 2, 10)
    assert envs[0].suggested_max_seq_len == (3 * 13 * 13 + 1) * 25


def test_mistakes_are_named(file, tmp_path):
    np.savez(tmp_path / "other.npz", goals=np.zeros(3))
    for arguments, said in [
        ({"ruleset_benchmark": "small"}, "npz file or one of"),
        ({"ruleset_benchmark": str(tmp_path / "other.npz")}, "is no npz file of"),
        ({"ruleset_benchmark": file, "rooms": 3}, "There is no XLand-MiniGrid-R3"),
        ({"ruleset_benchmark": file, "train_test_split_pct": 0}, "is empty"),
    ]:
        with pytest.raises(ConfigError, match=said):
            XLandMinigridVectorizedGym(2, **arguments)
