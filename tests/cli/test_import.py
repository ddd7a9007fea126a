"""Logs as people save them give the same episodes, or a message with the row and column."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from amago_like import train
from amago_like.cli import main
from amago_like.errors import ConfigError
from amago_like.loading import read_trajectories
from tests.support import TINY

pytestmark = pytest.mark.extras
CLEAN = """id,stock,day,order,profit
a,1200.5,mon,0.25,1
b,7,mon,2,-1.5
a,3,tue,1,2
b,8,tue,0,0
a,4,mon,,
"""
COLUMNS = ["--observations", "stock", "day", "--actions", "order", "--reward", "profit"]
COLUMNS += ["--episode", "id"]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def imported(tmp_path, content, *flags, name="log.csv"):
    if content is not None:
        (tmp_path / name).write_bytes(content.encode())
    if status := main(["import", str(tmp_path / name), "--out", str(tmp_path / "data"), *flags]):
        assert status == 2 and not list(tmp_path.glob("data/*"))
        return None
    return read_trajectories(tmp_path / "data/buffer/protected")


def assert_is_the_clean_data(episodes):
    first, second = episodes
    assert first.obs["stock"][:, 0].tolist() == [1200.5, 3, 4]
    assert first.obs["day"].tolist() == [0, 1, 0]
    assert first.rl2s.tolist() == [[0, 0], [1, -0.75], [2, 0]] and first.truncated
    assert second.obs["stock"][:, 0].tolist() == [7, 8, 8]
    assert second.rl2s.tolist() == [[0, 0], [-1.5, 1], [0, -1]] and second.truncated


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        SEMICOLONS,
        SEMICOLONS.replace("1200,5", "1.200,5").replace("-", "\N{MINUS SIGN}"),
        CLEAN.replace("1200.5", '"1,200.5"').replace(",", ", ").replace("1, 200", "1,200"),
        CLEAN.replace(",", "\t").upper(),
        "\ufeffStock log, March\r\n\r\n" + CLEAN.replace("\n", "\r\n,,,,\r\n\r\n"),
        "sep=;\n" + SEMICOLONS.replace("\n", ";\n"),
        CLEAN.replace("b,8", CLEAN.partition("\n")[0] + "\n# the second file\nb,8").replace(
            "tue", " Tue", 1
        ),
    ],
)
def test_a_file_as_it_is_saved_gives_the_same_episodes(tmp_path, content):
    assert_is_the_clean_data(imported(tmp_path, content, *COLUMNS))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (
            "Title\n\n" + CLEAN.replace("b,8", "b,8 kg"),
            "row 7, column 'stock': '8 kg' is not a number",
        ),
        (
            CLEAN.replace("tue,1,2", "tue,1,"),
            "row 4, column 'profit': the value is missing",
        ),
        (CLEAN.replace("b,7", "b,n/a"), "row 3, column 'stock': the value is missing"),
        (CLEAN.replace("b,7", ",7"), "row 3, column 'id': the empty cell names no episode"),
        (CLEAN.replace("-1.5", "-1,5"), "row 3: it has more cells than the header"),
        (SEMICOLONS.replace("0,25", "0.25"), "row 2, column 'order': '0.25' is not a number"),
        (
            "id;stock;day;order;profit\n1;1,234;0;0;1\n",
            "row 2, column 'stock': '1,234' has two readings",
        ),
        (CLEAN.replace("profit", "profits"), "has no 'profit'. Did you mean 'profits'?"),
        (CLEAN.replace("day,", "day,day,", 1), "has 2 columns called 'day'"),
        (CLEAN.partition("\n")[0], "has no rows"),
        ("", "has no 'stock'"),
    ],
)
def test_what_cannot_be_read_is_pointed_at(tmp_path, capsys, content, said):
    assert imported(tmp_path, content, *COLUMNS) is None
    assert said in capsys.readouterr().err


def test_parquet_gives_the_same(tmp_path):
    import pandas

    (tmp_path / "log.csv").write_text(CLEAN)
    pandas.read_csv(tmp_path / "log.csv").set_index("id").to_parquet(tmp_path / "log.parquet")
    assert_is_the_clean_data(imported(tmp_path, None, *COLUMNS, name="log.parquet"))


@pytest.mark.parametrize("name", ["log.npz", "log.hdf5"])
@pytest.mark.parametrize("has_next", [False, True])
def test_d4rls_layout_is_mended_and_a_bad_episode_is_named(tmp_path, capsys, name, has_next):
    import h5py

    seen = np.arange(18.0).reshape(9, 2)
    arrays = {"observations": seen, "actions": np.arange(9) % 2, "rewards": np.arange(9.0)}
    arrays |= {"terminals": np.isin(range(9), [2, 8]), "timeouts": np.arange(9) == 5}
    arrays |= {"next_observations": seen + 2} if has_next else {}
    arrays["rewards"][7] = np.nan
    if name.endswith("npz"):
        np.savez(tmp_path / name, **arrays)
    else:
        with h5py.File(tmp_path / name, "w") as file:
            file.update(arrays)
    assert imported(tmp_path, None, name=name) is None
    assert "row 7, column 'rewards': the value is missing, NaN" in capsys.readouterr().err
    ended, cut = imported(tmp_path, None, "--skip-bad-episodes", name=name)
    assert (
        ended.obs["observation"][:, 0].tolist() == [0, 2, 4, 4 + 2 * has_next] and ended.terminated
    )
    assert cut.rews[:, 0].tolist() == [3, 4, 5] and cut.truncated
    assert "Skipped       1 episodes" in capsys.readouterr().out


def test_a_log_that_stops_in_mid_episode_gains_no_terminal_state(tmp_path):
    rows = [(1, 0), (1, 1), (2, 0), (2, 0), (3, 0), (3, 0)]
    text = "id,x,a,r,cut\n" + "".join(f"{name},0,1,0,{cut}\n" for name, cut in rows)
    flags = ["--observations", "x", "--actions", "a", "--reward", "r", "--episode", "id"]
    episodes = imported(tmp_path, text, *flags, "--truncated", "cut")
    assert [one.terminated for one in episodes] == [False, True, False]


@pytest.mark.parametrize(
    ("old", "new", "said"), [("mon", "EUR 1.5", "is not a number"), ("b,8,tue", "b,8,N/A", "row 5")]
)
def test_dirt_is_no_category(tmp_path, capsys, old, new, said):
    assert imported(tmp_path, CLEAN.replace(old, new), *COLUMNS) is None
    assert said in capsys.readouterr().err


def test_d4rls_names_may_have_capitals(tmp_path):
    steps = np.arange(4.0)
    arrays = {"Observations": steps, "Next_Observations": steps + 1, "Timeouts": steps % 2}
    np.savez(tmp_path / "log.npz", Actions=steps, Rewards=steps, **arrays)
    assert list(map(len, imported(tmp_path, None, name="log.npz"))) == [2, 2]


def test_a_pickle_in_an_npz_is_never_loaded(tmp_path, capsys):
    np.savez(tmp_path / "log.npz", observations=np.array([{}]), actions=[0], rewards=[0])
    assert imported(tmp_path, None, name="log.npz") is None
    assert "holds more than arrays of numbers" in capsys.readouterr().err


class Signs(gym.Env):
    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Box(-4, 4, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = np.float32(self.np_random.uniform(-1, 1, 2))
        return self.seen, {}

    def step(self, action):
        return self.seen, -abs(action[0] - np.sign(self.seen[0])), True, False, {}


@pytest.mark.probe
def test_a_log_is_learned_from_with_and_without_an_env(tmp_path, probe_seed):
    rows = np.random.default_rng(0).uniform(-1, 1, (300, 2))
    lines = [f"{n},{y},{x},{np.sign(x):.0f},0" for n, (x, y) in enumerate(rows)]
    flags = ["--observations", "y", "x", "--actions", "a", "--reward", "r", "--terminated", "end"]
    text = "n,x,y,a,r,end\n" + "".join(f"{line},yes\n" for line in lines)
    assert len(imported(tmp_path, text, *flags)) == 300
    options = {"data": tmp_path / "data", "seed": probe_seed}
    options["settings"] = {"epochs": 8, "batch_timesteps": 64}

    policy = (alone := train(run_dir=tmp_path / "a", **options)).policy()
    assert alone.score is None and alone.summary["total_frames"] == 0
    for seen, wanted in (({"y": 0.7, "x": -0.5}, 1), (np.array([-0.7, 0.5]), -1)):
        policy.reset()
        assert policy.act(seen) == wanted
    assert train(Signs, run_dir=tmp_path / "b", **options).score > -0.4  # guessing has -1
    resumed = train(run_dir=tmp_path / "b", resume=True, settings={"epochs": 9})
    assert len(read_trajectories(resumed.path / "buffer/protected")) == 300
    with pytest.raises(ConfigError, match="does not fit the env. The env observes 'observation'"):
        train("CartPole-v1", config=TINY, data=tmp_path / "data", run_dir=tmp_path / "c")
