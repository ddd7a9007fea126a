"""Splits a log whose rows are in order into episodes, and says how each of them ended."""

from dataclasses import dataclass

import numpy as np

from amago_like.errors import ConfigError, warn
from amago_like.loading.importers.order import leads_to_next_row, restarts_of
from amago_like.loading.importers.rows import Columns, Log, plain_name

_STANDS_OUT = 3  # standard deviations


@dataclass
class Episodes:
    """Runs of a log's rows. Each array has an entry for each episode.

    Attributes:
        first, last: The indices of its first and last rows.
        steps: The rows with an action. That is all of them, or all but the last.
    """

    first: np.ndarray
    last: np.ndarray
    steps: np.ndarray
    terminated: np.ndarray

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, which: np.ndarray | slice) -> "Episodes":
        return Episodes(*(array[which] for array in vars(self).values()))

    @property
    def has_final_row(self) -> np.ndarray:
        """Mark the episodes whose last row holds only the final observation."""
        return self.first + self.steps == self.last

    def any_row(self, marks: np.ndarray) -> np.ndarray:
        """Mark the episodes that have a marked row."""
        counts = np.append(0, np.cumsum(marks))
        return counts[self.last + 1] > counts[self.first]

    def name(self, index: int, log: Log) -> str:
        return str(index if log.ids is None else log.ids[self.first[index]])


def split(log: Log, columns: Columns) -> Episodes:
    """Return the log's episodes, with their endings."""
    ends = _ends(log, columns)
    if log.ids is None and not (columns.flags or ends.any()):
        raise ConfigError("Give --episode, --terminated or --truncated, to say where episodes end.")
    has_action, is_last = log.has_action(columns), log.last_of_id()
    # A row with only the final observation may follow the one that is marked.
    follows_end = np.roll(ends & ~is_last, 1)
    is_last |= ends & np.roll(has_action, -1)
    is_last |= ~has_action & (ends | follows_end)
    last = np.flatnonzero(is_last)
    first = np.append(0, last[:-1] + 1)
    has_final_row = (last > first) & ~has_action[last]
    episodes = Episodes(first, last, last + 1 - first - has_final_row, np.zeros(len(last), bool))
    episodes.terminated = _terminations(episodes, log, columns)
    return episodes


def _ends(log: Log, columns: Columns) -> np.ndarray:
    """Mark the rows at which flags, next observations or a step counter show an end."""
    if columns.row_order == "shuffled" and not columns.step:
        return np.ones(len(log), bool)
    ends, rows = log.marked_ends(columns), log.continuing_rows(columns)
    agrees = leads_to_next_row(log, rows)
    if len(rows) and agrees.mean() < 0.5:
        log.next_observations = {}  # those columns are something else, such as forecasts
    else:
        ends[rows[~agrees]] = True
    for column in log.times:
        restarts = restarts_of(column.readings[0], rows) if column.kind == "counter" else None
        if restarts is not None:
            ends[restarts] = True
    return ends


def rewards_of(episodes: Episodes, log: Log, columns: Columns) -> np.ndarray:
    """Return each row's reward. One that is logged beside a final observation joins the last."""
    if columns.reward is None:
        return np.zeros(len(log))
    rewards = log.values[columns.reward].ravel().astype(float)
    final_rows = episodes.last[episodes.has_final_row]
    rewards[final_rows - 1] += np.nan_to_num(rewards[final_rows])
    rewards[final_rows] = 0
    return rewards


def _terminations(episodes: Episodes, log: Log, columns: Columns) -> np.ndarray:
    """Return whether each episode ended for good. Otherwise it was cut short."""
    terminal, limited = log.flag(columns.terminated), log.flag(columns.truncated)
    if plain_name(columns.terminated) in ("done", "dones"):  # gym's flag covers time limits too
        terminal &= ~limited
    if_unmarked: np.ndarray | bool = False
    if columns.ending:
        if_unmarked = columns.ending == "terminated"
    elif columns.truncated and not columns.terminated:
        # The log may stop in mid-episode, so only those that another begins after have ended.
        direction = -1 if log.positions[0] > log.positions[-1] else 1
        times = direction * log.positions
        if_unmarked = times[episodes.last] < times[episodes.first].max()
    elif not columns.flags:
        if (episodes.first == episodes.last).all() and not log.next_observations:
            if_unmarked = True  # a bandit's log, with nothing to bootstrap from
        elif columns.reward:
            _require_plain_time_limit(episodes, log, columns)
    return np.where(episodes.any_row(terminal | limited), episodes.any_row(terminal), if_unmarked)


def _require_plain_time_limit(episodes: Episodes, log: Log, columns: Columns) -> None:
    """Episodes of one length whose last step pays like any other have met a time limit."""
    length = episodes.steps[0]
    if len(episodes) > 2 and episodes.steps[-1] < length:
        episodes = episodes[:-1]  # the log stops in mid-episode
    other = int(np.argmax(episodes.steps != length))
    if other:
        evidence = (
            f"episode {episodes.name(0, log)} has {length:,} steps, and episode "
            f"{episodes.name(other, log)} has {episodes.steps[other]:,}"
        )
    elif length == 1:
        evidence = "each has one step"
    else:
        rows = episodes.first[:, None] + np.arange(length)
        rewards = np.ma.masked_invalid(rewards_of(episodes, log, columns)[rows])
        earlier, last = rewards[:, :-1], rewards[:, -1]
        if np.sqrt(np.mean((last - earlier.mean()) ** 2)) <= _STANDS_OUT * earlier.std() + 1e-9:
            return
        evidence = "their last steps pay unlike the others"
    raise ConfigError(
        f"{log.path} does not say how its episodes end, and {evidence}. Give --ending terminated "
        "if nothing comes after an episode's last step, or --ending truncated if it was only cut "
        "short. If there are both kinds, name a column with --terminated or --truncated."
    )


def is_finite(cells: np.ndarray) -> np.ndarray:
    """Mark the rows whose numbers are all finite in float32."""
    if cells.dtype.kind != "f":
        return np.ones(len(cells), bool)
    largest = np.finfo(np.float32).max
    in_range = (cells >= -largest) & (cells <= largest)
    return np.asarray(in_range.reshape(len(cells), -1).all(1))


def without_damaged(episodes: Episodes, log: Log, columns: Columns) -> Episodes:
    """Name and skip the episodes that have NaN or infinite values, unless all of them do."""
    is_step = np.ones(len(log), bool)
    is_step[episodes.last[episodes.has_final_row]] = False
    problems = {}
    for name in (name for name in columns.values if name not in columns.flags):
        is_bad = ~is_finite(log.values[name]) & (is_step | (name in columns.observations))
        for index in np.flatnonzero(episodes.any_row(is_bad)).tolist():
            problems[index] = name
    lines = [
        f"Episode {episodes.name(index, log)}: '{problems[index]}' holds NaN or infinite values."
        for index in sorted(problems)[:10]
    ]
    if len(problems) == len(episodes):
        raise ConfigError(lines[0])
    if problems:
        shown = "\n  ".join(lines)
        warn(f"{len(problems):,} of {len(episodes):,} episodes are skipped.\n  {shown}")
    return episodes[np.delete(np.arange(len(episodes)), list(problems))]


def refuse_missing_actions(episodes: Episodes, log: Log, columns: Columns) -> None:
    """Only the row with an episode's final observation may lack an action."""
    is_missing = ~log.has_action(columns)
    is_missing[episodes.last[episodes.has_final_row]] = False
    if is_missing.any():
        raise ConfigError(
            f"{log.place(int(is_missing.argmax()))}, column '{columns.actions[0]}': the action is "
            "missing. Only an episode's last row may lack it."
        )
