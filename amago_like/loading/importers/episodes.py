"""Splits a log whose rows are in order into episodes, and says how each of them ended."""

from dataclasses import dataclass

import numpy as np

from amago_like.errors import ConfigError
from amago_like.loading.importers.order import leads_to_next_row, restarts_of
from amago_like.loading.importers.rows import Log, plain_name

_STANDS_OUT = 3  # standard deviations
_MOST_SEAMS = 0.2  # ids that change at a larger share of the rows are taking turns
_LONGEST_GAP = 5  # usual steps of a clock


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


def split(log: Log) -> Episodes:
    """Return the log's episodes, with their endings. Its words must have been numbered."""
    ends = _ends(log)
    if log.ids is None and not (log.columns.flags or ends.any()):
        raise ConfigError("Give --episode, --terminated or --truncated, to say where episodes end.")
    has_action, is_last = log.has_action(), log.last_of_id()
    # A row with only the final observation may follow the one that is marked.
    follows_end = np.roll(ends & ~is_last, 1)
    is_last |= ends & np.roll(has_action, -1)
    is_last |= ~has_action & (ends | follows_end)
    last = np.flatnonzero(is_last)
    first = np.append(0, last[:-1] + 1)
    has_final_row = (last > first) & ~has_action[last]
    episodes = Episodes(first, last, last + 1 - first - has_final_row, np.zeros(len(last), bool))
    episodes = _without_bad_values(episodes, log)
    episodes.terminated = _terminations(episodes, log)
    return episodes


def _ends(log: Log) -> np.ndarray:
    """Mark the rows at which flags, next observations or a step counter show an end."""
    if log.columns.row_order == "shuffled" and not log.columns.step:
        return np.ones(len(log), bool)
    ends, rows = log.ends | log.flagged(), log.continuing_rows()
    agrees = leads_to_next_row(log, rows)
    if len(rows) and agrees.mean() < 0.5:
        log.next_observations = {}  # those columns are something else, such as forecasts
    else:
        ends[rows[~agrees]] = True
    for name in log.counters():
        restarts = restarts_of(log, name)
        if restarts is not None:
            ends[restarts] = True
    if log.ids is not None and not (log.columns.returning_ids or log.next_observations):
        _refuse_returning_ids(log, log.ids, rows[~ends[rows]])
    return ends


def _refuse_returning_ids(log: Log, ids: np.ndarray, rows: np.ndarray) -> None:
    """Ask about an id that comes back after a long run of rows, unless a clock runs on with it."""
    is_seam = np.abs(log.positions[rows + 1] - log.positions[rows]) > 1
    if not 0 < is_seam.sum() < _MOST_SEAMS * len(rows):
        return
    for name in log.clocks():
        gaps = (log.times[name][rows + 1] - log.times[name][rows]).astype(float)
        runs_on = (gaps > 0) & (gaps <= _LONGEST_GAP * np.nanmedian(gaps))
        if runs_on[is_seam].mean() > 0.5:
            return
    row = rows[is_seam][0] + 1
    raise ConfigError(
        f"{log.place(row)}: the id '{ids[row]}' comes back after other ids. Give "
        "--returning-ids new if a new episode begins there, or --returning-ids same if it goes on."
    )


def rewards_of(episodes: Episodes, log: Log) -> np.ndarray:
    """Return each row's reward. One that is logged beside a final observation joins the last."""
    if log.columns.reward is None:
        return np.zeros(len(log))
    rewards = log.values[log.columns.reward].ravel().astype(float)
    final_rows = episodes.last[episodes.has_final_row]
    rewards[final_rows - 1] += np.nan_to_num(rewards[final_rows])
    return rewards


def _terminations(episodes: Episodes, log: Log) -> np.ndarray:
    """Return whether each episode ended for good. Otherwise it was cut short."""
    columns = log.columns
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
            _require_plain_time_limit(episodes, log)
    return np.where(episodes.any_row(terminal | limited), episodes.any_row(terminal), if_unmarked)


def _require_plain_time_limit(episodes: Episodes, log: Log) -> None:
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
        rewards = rewards_of(episodes, log)[episodes.first[:, None] + np.arange(length)]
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


def _without_bad_values(episodes: Episodes, log: Log) -> Episodes:
    """Refuse a missing, NaN or infinite value, or skip its episode on request."""
    columns, is_kept = log.columns, np.ones(len(episodes), bool)
    is_step = np.ones(len(log), bool)
    is_step[episodes.last[episodes.has_final_row]] = False
    for name in (name for name in columns.values if name not in columns.flags):
        is_bad = ~is_finite(log.values[name]) & (is_step | (name in columns.observations))
        if name == columns.reward:
            is_bad |= np.isinf(log.values[name].ravel())
        is_kept &= ~episodes.any_row(is_bad)
        if is_bad.any() and not (columns.skip_bad_episodes and is_kept.any()):
            raise ConfigError(
                f"{log.place(int(is_bad.argmax()))}, column '{name}': the value is missing, NaN or "
                "infinite. Mend it, or give --skip-bad-episodes to import any other episodes."
            )
    if not is_kept.all():
        log.notes.append(f"Skipped       {(~is_kept).sum():,} episodes with bad values")
    return episodes[is_kept]
