"""The same six episodes, in the forms that people's tools write them."""

import numpy as np
import pytest

from tests.cli.test_import import imported
from tests.cli.test_import_episodes import recorded

pytestmark = pytest.mark.extras
SEEN = np.random.default_rng(0).normal(size=(30, 12)).round(6)
ACTIONS, REWARDS, DONE = np.arange(30) % 3, np.arange(30) * 1.5, np.arange(30) % 5 == 4
NUMBERS = np.c_[SEEN[:, 0], ACTIONS, REWARDS, DONE]
FLAGS = ["--observations", "x", "--actions", "a", "--reward", "r", "--terminated", "done"]
POSITIONS = ["--observations", "0", "--actions", "1", "--reward", "2", "--terminated", "3"]


def assert_is_the_log(episodes, width=1):
    assert [(len(one), one.terminated) for one in episodes] == [(5, True)] * 6
    seen = np.concatenate([next(iter(one.obs.values()))[:-1] for one in episodes])
    np.testing.assert_allclose(seen, SEEN[:, :width], atol=1e-4)
    assert [a for one in episodes for a in one.actions.argmax(1)] == ACTIONS.tolist()
    assert [r for one in episodes for r in one.rews[:, 0]] == REWARDS.tolist()


def frame(**columns):
    import pandas

    return pandas.DataFrame({"x": SEEN[:, 0], "a": ACTIONS, "r": REWARDS, "done": DONE} | columns)


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({}, POSITIONS),
        ({"delimiter": ",", "fmt": "%g"}, POSITIONS),
        ({"header": "x a r done"}, FLAGS),
        ({"header": "x a r done"}, POSITIONS),
        ({"header": "x,a,r,done", "delimiter": ","}, FLAGS),
        ({"header": "0,1,2,3", "delimiter": ",", "comments": ""}, POSITIONS),
        ({"header": "Run 3\n    x   a    r  done", "fmt": "%10.6f", "comments": ""}, FLAGS),
        ({"header": "x,a,r,done\nm/s,-,1/h,", "delimiter": ",", "comments": ""}, FLAGS),
    ],
)
def test_numpys_text_files(tmp_path, options, flags):
    np.savetxt(tmp_path / "log.csv", NUMBERS, **options)
    assert_is_the_log(imported(tmp_path, None, *flags))


def test_names_for_a_file_without_a_header_are_answered_with_its_positions(tmp_path, capsys):
    np.savetxt(tmp_path / "log.csv", NUMBERS)
    assert imported(tmp_path, None, *FLAGS) is None
    assert "It has: 0, 1, 2, 3." in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_encodings(tmp_path, encoding):
    table = frame().rename(columns={"x": "Größe °C"})
    table.to_csv(tmp_path / "log.csv", encoding=encoding, sep=";", decimal=",")
    assert_is_the_log(imported(tmp_path, None, "--observations", "Größe °C", *FLAGS[2:]))


@pytest.mark.parametrize("separator", [" ", ",", "\t"])
def test_rs_row_names(tmp_path, separator):
    import csv

    table = frame().set_axis([str(n + 1) for n in range(30)])
    options = {"index_label": False, "quoting": csv.QUOTE_NONNUMERIC, "sep": separator}
    assert_is_the_log(imported(tmp_path, table.to_csv(**options), *FLAGS))


@pytest.mark.parametrize(
    "printed",
    [
        str,
        repr,
        lambda row: repr(np.float32(row)),
        lambda row: str(row.reshape(3, 4)),
        lambda row: str(row.tolist()),
        lambda row: str(tuple(row.tolist())),
        lambda row: str(list(row)),
        lambda row: "{" + ",".join(map(str, row)) + "}",
    ],
)
def test_arrays_in_cells(tmp_path, printed):
    text = frame(x=list(map(printed, SEEN))).to_csv()
    assert_is_the_log(imported(tmp_path, text, *FLAGS), width=12)


@pytest.mark.parametrize("printed", [str, lambda row: str(row.tolist())])
def test_arrays_that_a_script_printed_without_quotes(tmp_path, printed):
    rows = zip(map(printed, SEEN), ACTIONS, REWARDS, DONE, strict=True)
    text = "x,a,r,done\n" + "".join(f"{x},{a},{r},{done}\n" for x, a, r, done in rows)
    assert_is_the_log(imported(tmp_path, text, *FLAGS), width=12)


def test_a_pair_without_a_space_is_no_negative_amount(tmp_path):
    (episode,) = imported(tmp_path, 'x,a,r,done\n"(1,2)",0,"($1,200.50)",1\n', *FLAGS)
    assert episode.obs["observation"][0].tolist() == [1, 2] and episode.rews[0, 0] == -1200.5


def test_a_reward_must_be_one_number(tmp_path, capsys):
    assert imported(tmp_path, "x,a,r,done\n1,0,[1 2],1\n", *FLAGS) is None
    assert "'r' needs a single number" in capsys.readouterr().err


def test_parquet_is_sorted_by_its_timestamps(tmp_path):
    times = np.datetime64("2024-03-01T00:00:00") + np.arange(30)
    table = frame(id=np.arange(30) // 5, time=times)
    table[::-1].to_parquet(tmp_path / "log.parquet", index=False)
    assert_is_the_log(imported(tmp_path, None, *FLAGS, "--episode", "id", name="log.parquet"))


def test_spaces_between_cells_with_decimal_commas(tmp_path):
    text = frame().to_csv(sep=" ", decimal=",", index=False)
    assert_is_the_log(imported(tmp_path, text, *FLAGS))


def test_parquet_may_have_other_columns_of_any_type(tmp_path):
    frame(photo=[b"\xff"] * 30, row=[[1]] * 30).to_parquet(tmp_path / "log.parquet")
    assert_is_the_log(imported(tmp_path, None, *FLAGS, name="log.parquet"))


@pytest.mark.parametrize(
    ("cell", "said"),
    [(np.zeros(2000), "was shortened"), ("[1 2]", "does not have 12"), ("[1 b]", "not an array")],
)
def test_a_bad_array_is_named(tmp_path, capsys, cell, said):
    assert imported(tmp_path, frame(x=[*SEEN[:-1], cell]).to_csv(), *FLAGS) is None
    error = capsys.readouterr().err
    assert "row 31, column 'x'" in error and said in error


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("done", lambda done: "NY"[done]),
        ("done", lambda done: "ft"[done]),
        ("r", "${:,.2f}".format),
        ("r", lambda r: f"{r:.2f} €".replace(".", ",")),
        ("r", "{:.0%}".format),
        ("x", lambda x: f"({-x})" if x < 0 else f"{x}"),
    ],
)
def test_formatted_cells(tmp_path, name, spell):
    table = frame(**{name: list(map(spell, frame()[name].tolist()))})
    options = {"sep": ";", "decimal": ","} if "€" in table.to_csv() else {}
    assert_is_the_log(imported(tmp_path, table.to_csv(**options), *FLAGS))


@pytest.mark.parametrize("words", [["3G", "4G", "none"], ["F", "N", "T"]])
def test_categories_that_look_like_numbers_or_flags(tmp_path, words):
    assert_is_the_log(imported(tmp_path, frame(a=words * 10).to_csv(), *FLAGS))
    assert recorded(tmp_path)["action_labels"] == words


def test_the_limit_of_categories_is_named(tmp_path, capsys):
    text = "x,a,r,done\n" + "".join(f"user{n},0,0,1\n" for n in range(1001))
    assert imported(tmp_path, text, *FLAGS) is None
    assert "1,001 different words, and the limit is 1,000" in capsys.readouterr().err


def test_demonstrations_need_no_rewards(tmp_path):
    text = frame(take=np.repeat([0, 1], [12, 18])).drop(columns="r").to_csv()
    episodes = imported(tmp_path, text, *FLAGS[:4], "--episode", "take")
    assert [(len(one), one.rews.any()) for one in episodes] == [(12, False), (18, False)]


def test_a_column_called_reward_needs_no_flag(tmp_path):
    text = frame().rename(columns={"r": "Reward"}).to_csv()
    assert_is_the_log(imported(tmp_path, text, *FLAGS[:4], *FLAGS[6:]))


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("rows", "ids", "flags"),
    [
        (12, 0, FLAGS),
        (3, np.arange(30) // 5, [*FLAGS[:6], "--episode", "id", "--ending", "terminated"]),
        (5, 0, [*FLAGS[:6], "--ending", "terminated"]),
        (10, np.arange(30) // 5 % 2, [*FLAGS[:6], "--episode", "id", "--ending", "terminated"]),
    ],
    ids=["parts", "parts with ids", "a file for each episode", "ids that begin again"],
)
def test_a_folder_of_tables(tmp_path, kind, rows, ids, flags):
    (folder := tmp_path / "logs").mkdir()
    (folder / "_SUCCESS").touch()
    for start in range(0, 30, rows):
        part = frame(id=ids)[start : start + rows]
        getattr(part, f"to_{kind}")(folder / f"part-{start}.{kind}", index=False)
    assert_is_the_log(imported(tmp_path, None, *flags, name="logs"))


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.bz2", "csv.zst", "txt", "jsonl", "ndjson.gz"])
@pytest.mark.parametrize("whole_folder", [False, True])
def test_compressed_files_and_json_lines(tmp_path, suffix, whole_folder):
    (tmp_path / "logs").mkdir()
    (tmp_path / f"logs/idle.{suffix}").touch()
    table, name = frame(a=["heat", "idle", "off"] * 10), f"logs/busy.{suffix}"
    if "json" in suffix:
        table.to_json(tmp_path / name, orient="records", lines=True)
    else:
        table.to_csv(tmp_path / name)
    assert_is_the_log(imported(tmp_path, None, *FLAGS, name="logs" if whole_folder else name))


def test_json_lines_may_hold_objects_and_lists(tmp_path):
    text = frame(obs=[{"x": row} for row in SEEN]).to_json(orient="records", lines=True)
    flags = ["--observations", "obs.x", *FLAGS[2:]]
    assert_is_the_log(imported(tmp_path, text, *flags, name="log.jsonl"), width=12)


@pytest.mark.parametrize("name", ["log.csv.gz", "log.jsonl", "log.parquet", "log.parquet.gzip"])
def test_a_file_that_is_not_what_its_name_says_is_named(tmp_path, capsys, name):
    assert imported(tmp_path, frame().to_csv(), *FLAGS, name=name) is None
    assert f"Cannot read {tmp_path / name}" in capsys.readouterr().err


def test_a_partitions_word_may_have_any_character(tmp_path):
    table = frame(line=np.repeat(["A 1/2", "B ü"], 15))
    table.to_parquet(tmp_path / "logs", partition_cols=["line"])
    labels = ["--observation-labels", "line", "B ü", "A 1/2"]
    episodes = imported(tmp_path, None, *FLAGS[:2], "line", *FLAGS[2:], *labels, name="logs")
    assert [one.obs["line"][0] for one in episodes] == [1, 1, 1, 0, 0, 0]


def test_a_folders_files_are_read_as_one_table(tmp_path):
    """Alone, the first file would have flags for words, and the second a number read two ways."""
    (folder := tmp_path / "logs").mkdir()
    for number, row in enumerate(["1;N;0;1", "1,250;S;0;1", "2,5;S;0;1"]):
        (folder / f"{number}.csv").write_text(f"x;a;r;done\n{row}\n")
    (folder / "3.csv").write_text("x,a,r,done\n3.5,S,0,1\n")
    episodes = imported(tmp_path, None, *FLAGS, name="logs")
    assert [one.obs["x"][0, 0] for one in episodes] == [1, 1.25, 2.5, 3.5]
    assert recorded(tmp_path)["action_labels"] == ["N", "S"]


def test_a_row_of_means_in_each_file_is_named(tmp_path, capsys):
    (folder := tmp_path / "logs").mkdir()
    for name in ("early", "late"):
        frame(id=[name] * 29 + ["Average"]).to_csv(folder / f"{name}.csv")
    assert imported(tmp_path, None, *FLAGS, "--episode", "id", name="logs") is None
    assert "early.csv, row 31, column 'id': 'Average' marks" in capsys.readouterr().err


def test_a_cell_may_be_long(tmp_path):
    text = frame(photo=[str([255] * 30_000)] + [""] * 29).to_csv()
    assert_is_the_log(imported(tmp_path, text, *FLAGS))


def test_partitioned_parquet(tmp_path):
    frame(id=np.arange(30) // 5, x=list(SEEN)).to_parquet(tmp_path / "logs", partition_cols=["id"])
    assert_is_the_log(imported(tmp_path, None, *FLAGS, "--episode", "id", name="logs"), width=12)


def d3rlpy(n, seen, actions, rewards):
    arrays = {"observations": seen, "actions": actions[:, None], "rewards": rewards[:, None]}
    return {f"{name}_{n}": one for name, one in (arrays | {"terminated": True}).items()}


def robomimic(n, seen, actions, rewards):
    arrays = {"obs/x": seen, "actions": actions, "rewards": rewards, "dones": [0, 0, 0, 1, 1]}
    return {f"data/demo_{n}/{name}": one for name, one in arrays.items()} | {"mask/train": [b"a"]}


def with_final_observations(n, seen, actions, rewards):
    arrays = {"observations": np.vstack([seen, seen[:1]]), "actions": actions, "rewards": rewards}
    arrays["terminations"] = DONE[:5]
    return {f"episode_{n}/{name}": one for name, one in arrays.items()}


@pytest.mark.parametrize("layout", [d3rlpy, robomimic, with_final_observations])
def test_hdf5_with_arrays_for_each_episode(tmp_path, layout):
    import h5py

    with h5py.File(tmp_path / "log.h5", "w") as file:
        stored = {}
        for start in range(0, 30, 5):
            stored |= layout(start, *(one[start : start + 5] for one in (SEEN, ACTIONS, REWARDS)))
        file.update(stored)
    episodes = imported(tmp_path, None, name="log.h5")
    assert_is_the_log(episodes, width=12)
    final = SEEN[0 if layout is with_final_observations else 4]
    np.testing.assert_allclose(episodes[0].obs["observation"][-1], final, atol=1e-6)


def test_a_folder_with_arrays_for_each_episode_and_no_rewards(tmp_path):
    (tmp_path / "demos").mkdir()
    for count in (2, 10):
        np.savez(tmp_path / f"demos/{count}.npz", obs=SEEN[:count], action=SEEN[:count, :2])
    assert list(map(len, imported(tmp_path, None, name="demos"))) == [2, 10]


@pytest.mark.parametrize(
    ("name", "second", "said"),
    [
        ("1.csv.gz", "", "It has .csv and .gz"),
        ("1.csv", "x,a,done\n1,0,1\n", "1.csv has no 'reward'"),
        ("1.csv", "a,x,reward,done\nup,1,0,1\n", "but words in"),
        ("1.csv", "x,a,reward,done\n1,up,0,1\n", "1.csv, row 2, column 'a': 'up' is not a number"),
        ("1.csv", "Title\nx,a,reward,done\n1,0,,1\n", "1.csv, row 3, column 'reward'"),
        ("1.csv", "x,a,reward,done\n" + "1,1,2,1\n" * 6 + "6,6,12,\n", "1.csv, row 8: it holds"),
    ],
)
def test_no_file_of_a_folder_is_lost_or_misread(tmp_path, capsys, name, second, said):
    (folder := tmp_path / "logs").mkdir()
    for file in ("0.csv", "2.csv"):
        (folder / file).write_text("x,a,reward,done\n1,0,5,1\n")
    (folder / name).write_text(second)
    assert imported(tmp_path, None, *FLAGS[:4], *FLAGS[6:], name="logs") is None
    assert said in capsys.readouterr().err


def test_a_group_may_hold_several_episodes(tmp_path):
    arrays = {"observations": SEEN, "actions": ACTIONS, "rewards": REWARDS, "terminals": DONE}
    np.savez(tmp_path / "log.npz", **{f"run_0/{name}": one for name, one in arrays.items()})
    assert_is_the_log(imported(tmp_path, None, name="log.npz"), width=12)
