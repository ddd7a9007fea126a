"""An import finds the log's episodes, in order and with every reward, or asks for what it lacks."""

import json
import random

import numpy as np
import pytest

from tests.cli.test_import import imported

pytestmark = pytest.mark.extras
FLAGS = ["--observations", "x", "--actions", "a", "--reward", "r"]
BY_ID = [*FLAGS, "--episode", "id"]
WHOLE = [*BY_ID, "--terminated", "end"]


def table(header, rows):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n"


def steps(lengths=(4, 4, 4), reward=lambda is_last: 1):
    """Return rows of id, x, a, r and end, where x is ten times the id plus the step."""
    return [
        (episode, 10 * episode + t, t % 2, reward(t == length - 1), int(t == length - 1))
        for episode, length in enumerate(lengths)
        for t in range(length)
    ]


def seen(episodes):
    return sorted(one.obs["x"][:-1, 0].tolist() for one in episodes)


def recorded(tmp_path):
    return json.loads((tmp_path / "data/import.json").read_text())


HEADER, IN_ORDER = "id,x,a,r,end", [[0, 1, 2, 3], [10, 11, 12, 13], [20, 21, 22, 23]]


@pytest.mark.parametrize("rows", [steps(reward=int), steps((4, 5, 4)), steps((1, 2))])
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_an_ending_that_matters_is_asked_for_and_no_reward_is_lost(tmp_path, capsys, rows, ending):
    assert imported(tmp_path, table(HEADER, rows), *BY_ID) is None
    assert "--ending terminated" in capsys.readouterr().err
    episodes = imported(tmp_path, None, *BY_ID, "--ending", ending)
    assert sum(one.rews.sum() for one in episodes) == sum(row[3] for row in rows)
    assert all(getattr(one, ending) for one in episodes)


def test_episodes_of_one_step_are_a_bandits(tmp_path):
    episodes = imported(tmp_path, table(HEADER, steps((1, 1))), *BY_ID)
    assert [(len(one), one.terminated) for one in episodes] == [(1, True)] * 2


def test_days_of_one_length_have_met_a_time_limit(tmp_path):
    episodes = imported(tmp_path, table(HEADER, steps((4, 4, 4, 2))), *BY_ID)
    assert [(one.rews.sum(), one.truncated) for one in episodes] == [(4, True)] * 3 + [(2, True)]


def test_a_reward_beside_the_final_observation_is_kept(tmp_path):
    rows = [(0, 0, 0, 1, 0), (0, 1, 1, 2, 0), (0, 2, "", 10, 1)]
    (episode,) = imported(tmp_path, table(HEADER, rows), *WHOLE)
    assert episode.rews[:, 0].tolist() == [1, 12] and episode.terminated


X = np.array([0.0, 1, 2, 10, 11, 12, 20, 21, 22])
LAST, ONLY_SECOND = X % 10 == 2, X == 12


@pytest.mark.parametrize(
    "arrays",
    [
        {"observations/x": X, "next_observations/x": X + 1, "terminals": ONLY_SECOND},
        {"observations": X, "next_observations": X + 1, "terminals": ONLY_SECOND},
        {"observations": X, "episode_terminals": LAST * 1.0, "terminals": ONLY_SECOND},
        {"observations": X, "episode_starts": X % 10 == 0, "terminals": ONLY_SECOND},
        {"observations": X, "step": X % 10, "terminals": ONLY_SECOND},
        {"observations": X, "dones": LAST, "timeouts": LAST & ~ONLY_SECOND},
    ],
)
def test_ends_that_no_timeout_marks_split_the_episodes(tmp_path, arrays):
    np.savez(tmp_path / "log.npz", actions=X % 2, rewards=X, **arrays)
    episodes = imported(tmp_path, None, name="log.npz")
    assert [one.rews[:, 0].tolist() for one in episodes] == X.reshape(3, 3).tolist()
    assert [one.terminated for one in episodes] == [False, True, False]


def test_a_table_with_next_observations_gives_ends_and_final_observations(tmp_path):
    rows = [(x, x + 1, x % 2, 1, 0) for x in X]
    episodes = imported(tmp_path, table("x,next_x,a,r,end", rows), *FLAGS, "--terminated", "end")
    assert [one.obs["x"][:, 0].tolist() for one in episodes] == IN_ORDER


def with_column(cell):
    return [(*row, cell(row[1] // 10, row[1] % 10)) for row in steps()]


@pytest.mark.parametrize("arrange", [reversed, lambda rows: random.Random(0).sample(rows, 12)])
@pytest.mark.parametrize(
    ("name", "cell", "flags"),
    [
        ("Step", lambda _, t: t, []),
        ("t", lambda _, t: t, []),
        ("timestamp", lambda day, t: f"2024-03-0{day + 1} {8 + t:02}:00", []),
        ("date", lambda month, t: f"{11 + t}/0{month + 1}/2024", []),
        ("time", lambda _, t: f"01.03.2024 {8 + t:02}:00", []),
        (
            "time",
            lambda _, t: ["9:00 AM", "11:30 AM", "12:15 PM", "1:00 PM"][t],
            ["--step", "time"],
        ),
        ("time", lambda _, t: f"{t // 2} days {t % 2 * 12:02}:00:00", ["--step", "time"]),
        ("n", lambda _, t: t / 2, ["--step", "n"]),
    ],
)
def test_rows_are_sorted_by_their_step_or_time(tmp_path, capsys, arrange, name, cell, flags):
    text = table(f"{HEADER},{name}", arrange(with_column(cell)))
    assert seen(imported(tmp_path, text, *WHOLE, *flags)) == IN_ORDER
    assert f"Sorted by     {name}" in capsys.readouterr().out


@pytest.mark.parametrize("form", ["duration", "time of day"])
def test_parquets_other_times_show_the_newest_row_first(tmp_path, capsys, form):
    import pandas

    frame = pandas.DataFrame(steps([4]), columns=HEADER.split(","))
    clock = pandas.Series(pandas.date_range("2024-03-01", periods=4, freq="30min"))
    frame["time"] = clock - clock[0] if form == "duration" else clock.dt.time
    frame[::-1].to_parquet(tmp_path / "log.parquet")
    assert imported(tmp_path, None, *BY_ID, name="log.parquet") is None
    assert "'time' goes back here" in capsys.readouterr().err


def test_dates_whose_two_readings_give_two_orders_are_not_sorted_by(tmp_path, capsys):
    dates = ["01/02/2024", "02/01/2024", "03/01/2024", "04/01/2024"]
    text = table(f"{HEADER},date", with_column(lambda _, t: dates[t]))
    assert imported(tmp_path, text, *WHOLE, "--step", "date") is None
    assert "dates such as 2024-01-31" in capsys.readouterr().err


def shifts(minute_of):
    """Return a log in which shift A comes back after shift B."""
    rows = [("ABA"[x // 10], x, x % 2, 1, minute_of(x)) for x in range(30)]
    start = np.datetime64("2024-03-01T06:00")
    return [(*row, start + minute) for *row, minute in rows]


@pytest.mark.parametrize(
    ("name", "minute_of"),
    [("timestamp", lambda x: x), ("other", lambda x: x), ("date", lambda x: 1440 * (x > 25))],
)
@pytest.mark.parametrize(("answer", "lengths"), [("new", [10, 10, 10]), ("same", [20, 10])])
def test_an_id_that_comes_back_is_asked_about(tmp_path, capsys, name, minute_of, answer, lengths):
    text = table(f"id,x,a,r,{name}", shifts(minute_of))
    flags = [*BY_ID, "--ending", "truncated"]
    assert imported(tmp_path, text, *flags) is None
    assert "row 22: the id 'A' comes back" in capsys.readouterr().err
    assert list(map(len, imported(tmp_path, None, *flags, "--returning-ids", answer))) == lengths


def test_an_id_that_comes_back_goes_on_if_its_clock_does(tmp_path):
    text = table("id,x,a,r,timestamp", shifts(lambda x: x if x < 10 else x - 10))
    assert list(map(len, imported(tmp_path, text, *BY_ID, "--ending", "truncated"))) == [20, 10]


AUTUMN = [f"2024-10-27 {time}" for time in ("02:30", "02:50", "02:10", "03:00")]
AUTUMN_BY_DAY = [time.replace(" 0", " 1") for time in AUTUMN]  # when no clock is put back


@pytest.mark.parametrize(
    ("name", "cell", "flags"),
    [
        ("turn", lambda _, t: t % 2, BY_ID),
        ("tick", lambda _, t: [101, 99, 100, 102][t], BY_ID),
        ("step", lambda _, t: [0.3, 0.1, 0.2, 0.4][t], WHOLE),
        ("step", lambda _, t: 4 - t, WHOLE),
        ("date", lambda day, t: AUTUMN[t] if day == 0 else f"2024-10-28 0{day}:{t}0", WHOLE),
    ],
)
def test_a_log_that_is_in_order_is_not_sorted(tmp_path, name, cell, flags):
    assert (
        seen(imported(tmp_path, table(f"{HEADER},{name}", with_column(cell)), *flags)) == IN_ORDER
    )


@pytest.mark.parametrize(
    ("name", "cell", "flags"),
    [
        ("step", lambda _, t: [1, 0, 2, 3][t], WHOLE),
        ("date", lambda day, t: f"2024-10-28 14:{t}0" if day else AUTUMN_BY_DAY[t], BY_ID),
    ],
)
def test_an_order_that_may_be_either_is_asked_about(tmp_path, capsys, name, cell, flags):
    assert imported(tmp_path, table(f"{HEADER},{name}", with_column(cell)), *flags) is None
    assert f"'{name}' goes back here" in capsys.readouterr().err


@pytest.mark.parametrize("rounded", [np.float16, lambda x: x.round(3)])
def test_rounded_next_observations_show_only_the_real_ends(tmp_path, rounded):
    x = np.random.default_rng(0).normal(size=(6, 11, 3))
    arrays = {"observations": x[:, :-1], "next_observations": rounded(x[:, 1:])}
    arrays = {name: array.reshape(60, 3) for name, array in arrays.items()}
    rows = np.arange(60)
    np.savez(tmp_path / "log.npz", actions=rows % 2, rewards=rows, terminals=rows == 9, **arrays)
    assert list(map(len, imported(tmp_path, None, name="log.npz"))) == [10] * 6


@pytest.mark.parametrize(("order", "lengths"), [("oldest-first", [3] * 3), ("shuffled", [1] * 9)])
def test_next_observations_that_mostly_disagree_are_asked_about(tmp_path, capsys, order, lengths):
    text = table("x,next_x,a,r,end", [(x, x + 1.5, x % 2, 1, x % 10 == 2) for x in X])
    flags = [*FLAGS, "--terminated", "end"]
    assert imported(tmp_path, text, *flags) is None
    assert f"--row-order {order}" in capsys.readouterr().err
    assert list(map(len, imported(tmp_path, None, *flags, "--row-order", order))) == lengths


@pytest.mark.parametrize(
    ("extra", "flags"),
    [
        ("note", WHOLE),
        ("note", BY_ID),
        ("note", [*FLAGS, "--terminated", "end"]),
        ("hour", BY_ID),
        ("step", [*FLAGS, "--terminated", "end"]),
    ],
)
def test_signs_of_the_newest_row_first_are_asked_about(tmp_path, capsys, extra, flags):
    text = table(f"{HEADER},{extra}", reversed(with_column(lambda _, t: t)))
    assert imported(tmp_path, text, *flags) is None
    assert "--row-order newest-first" in capsys.readouterr().err
    assert seen(imported(tmp_path, None, *flags, "--row-order", "newest-first")) == IN_ORDER


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("hour", [22, 23, 0, 1, 2]),
        ("time", ["22:00", "23:00", "00:00", "01:00", "02:00"]),
        ("t", [20.5, 19.1, 21.3, 18.2, 20.1]),
        ("time", [f"2024-10-27 {one}" for one in ("01:30", "02:00", "02:30", "02:00", "02:30")]),
    ],
)
def test_a_clock_that_wraps_leaves_the_order_alone(tmp_path, name, cells):
    rows = [(*row, cell) for row, cell in zip(steps([5]), cells, strict=True)]
    assert seen(imported(tmp_path, table(f"{HEADER},{name}", rows), *BY_ID)) == [[0, 1, 2, 3, 4]]


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        (("Total", 1, 1, 1, ""), WHOLE),
        (("Average", 11.5, 0.5, 1, ""), WHOLE),
        (("Yhteensä", 138, 6, 12, ""), WHOLE),
        (("", 138, 6, 12, ""), [*FLAGS, "--terminated", "end"]),
    ],
)
def test_a_row_of_totals_is_named(tmp_path, capsys, row, flags):
    assert imported(tmp_path, table(HEADER, [*steps(), row]), *flags) is None
    said = capsys.readouterr().err
    assert "row 14" in said and "totals" in said


@pytest.mark.parametrize(
    "notes", [{2: '"big'}, {2: '"(big'}, {2: '"big', 7: 'pipe of 5"'}, {2: '"(big', 7: '5"'}]
)
def test_a_stray_quote_is_named(tmp_path, capsys, notes):
    rows = [(*row, notes.get(index, "")) for index, row in enumerate(steps())]
    assert imported(tmp_path, table(f"{HEADER},note", rows), *WHOLE) is None
    assert "row 4: a quote" in capsys.readouterr().err


def test_a_stray_quote_swallows_no_short_last_row(tmp_path, capsys):
    text = table(f"{HEADER},note", [(0, 0, 0, 1, 0, '"big'), (0, 1, 1, 1, 1)])
    assert imported(tmp_path, text, *WHOLE) is None
    assert "row 2: a quote" in capsys.readouterr().err


def test_a_row_without_its_step_is_not_sorted_to_the_end(tmp_path, capsys):
    text = table(f"{HEADER},n", with_column(lambda _, t: [3, "", 1, 0][t]))
    assert imported(tmp_path, text, *BY_ID, "--step", "n") is None
    assert "cannot be sorted" in capsys.readouterr().err


def test_a_quoted_note_may_have_several_lines(tmp_path):
    text = table(f"{HEADER},note", with_column(lambda *_: '"one, two\nthree"'))
    assert seen(imported(tmp_path, text, *WHOLE)) == IN_ORDER


def test_ids_that_differ_in_letter_case_are_different_episodes(tmp_path, capsys):
    rows = [(["aB", "Ab", "c"][row[0]], *row[1:]) for row in steps()]
    slip = table(HEADER, [*rows[:-1], ("C", *rows[-1][1:])])
    assert imported(tmp_path, slip, *BY_ID) is None
    assert "row 13, column 'id': 'C' differs" in capsys.readouterr().err
    assert seen(imported(tmp_path, table(HEADER, rows), *BY_ID)) == IN_ORDER


@pytest.mark.parametrize("column", [1, 2, 3])
def test_a_sensors_fault_can_be_skipped(tmp_path, capsys, column):
    rows = list(map(list, steps()))
    rows[5][column] = "I/O Timeout"
    assert imported(tmp_path, table(HEADER, rows), *WHOLE) is None
    assert "is not a number. Mend it, or give --skip-bad-episodes" in capsys.readouterr().err
    assert seen(imported(tmp_path, None, *WHOLE, "--skip-bad-episodes")) == IN_ORDER[::2]


def with_actions(actions):
    return table(HEADER, [(0, t, action, 1, 0) for t, action in enumerate(actions)])


def test_many_whole_actions_may_be_ids_or_amounts(tmp_path, capsys):
    assert imported(tmp_path, with_actions(range(26)), *WHOLE) is None
    assert "--action-type discrete" in capsys.readouterr().err
    imported(tmp_path, None, *WHOLE, "--action-type", "discrete")
    assert recorded(tmp_path)["action_space"] == {"type": "Discrete", "n": 26, "start": 0}


def test_actions_that_count_from_one_gain_no_zero(tmp_path):
    imported(tmp_path, with_actions([1, 2, 3]), *WHOLE)
    assert recorded(tmp_path)["action_space"] == {"type": "Discrete", "n": 3, "start": 1}


@pytest.mark.parametrize(
    ("actions", "labels"),
    [
        (["service", "FAST"], ["Fast", "slow", "service"]),
        (["no", "yes"], ["yes", "maybe", "no"]),
        (["A", "a"], ["a", "b", "A"]),
        ([3000, 10], ["10", "20", "3000"]),
        ([2, 0], ["fast", "slow", "service"]),
    ],
)
def test_labels_give_the_order_of_the_actions(tmp_path, actions, labels):
    (episode,) = imported(tmp_path, with_actions(actions), *WHOLE, "--action-labels", *labels)
    assert episode.actions.tolist() == [[0, 0, 1], [1, 0, 0]]
    assert recorded(tmp_path)["action_labels"] == labels


def test_a_word_without_a_label_is_named(tmp_path, capsys):
    text = with_actions(["fast", "slwo"])
    assert imported(tmp_path, text, *WHOLE, "--action-labels", "fast", "slow") is None
    assert "row 3, column 'a': 'slwo' is not among" in capsys.readouterr().err


@pytest.mark.parametrize("slip", ["fast.", 'fast"'])
def test_a_stray_mark_makes_no_new_word(tmp_path, capsys, slip):
    assert imported(tmp_path, with_actions(["fast", slip, "slow"]), *WHOLE) is None
    assert "row 3, column 'a'" in capsys.readouterr().err


def test_arrays_may_hold_words(tmp_path):
    arrays = {"observations": X[:2], "rewards": X[:2], "terminals": [0, 1]}
    np.savez(tmp_path / "log.npz", actions=np.array([b"heat", b"off"]), **arrays)
    (episode,) = imported(tmp_path, None, "--action-labels", "off", "heat", name="log.npz")
    assert episode.actions.argmax(1).tolist() == [1, 0]


@pytest.mark.parametrize("index", [None, "id", ["id", "x"]])
@pytest.mark.parametrize("last_row", [{}, {"id": 2**60 + 2, "x": 24}])
def test_parquet_with_categories_an_empty_row_and_an_index_that_is_a_column(
    tmp_path, index, last_row
):
    import pandas

    rows = [(2**60 + row[0], row[1], ["off", "heat"][row[2]], *row[3:]) for row in steps()]
    rows.append((last_row.get("id"), last_row.get("x"), None, None, None))
    frame = pandas.DataFrame(rows, columns=HEADER.split(","), dtype=object)
    frame = frame.astype({"id": "Int64", "x": float, "a": "category", "r": float, "end": float})
    frame = frame if index is None else frame.set_index(index, drop=False)
    frame.to_parquet(tmp_path / "log.parquet")
    episodes = imported(tmp_path, None, *BY_ID, name="log.parquet")
    assert seen(episodes) == IN_ORDER
    assert episodes[2].obs["x"][-1, 0] == last_row.get("x", 23)
    assert recorded(tmp_path)["action_labels"] == ["heat", "off"]
