"""Puts a log's rows in the order of time, splits them into episodes, and says how each ended."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from amago_like.errors import ConfigError
from amago_like.loading.importers.cells import plain_name
from amago_like.loading.importers.clocks import Clock, Kind
from amago_like.loading.importers.rows import Columns, Log

__all__: list[str] = []

# Shuffled rows go back in time at half of their steps, and a clock that wraps at far fewer.
_SHUFFLED, _REVERSED = 1 / 3, 3 / 4
_STANDS_OUT = 3  # standard deviations
_ROUNDING = 0.02  # the largest typical error that is put down to rounding, in standard deviations


class Span(NamedTuple):
    """The rows of one episode. `acted` lacks a last row that has only the final observation."""

    name: str
    rows: np.ndarray
    acted: np.ndarray


def _groups(log: Log) -> list[np.ndarray]:
    """Return the rows of each episode id, in the order in which the ids first appear."""
    if log.ids is None:
        return [np.arange(len(log))]
    _, numbers = np.unique(log.ids, return_inverse=True)
    groups = np.split(np.argsort(numbers, kind="stable"), np.bincount(numbers).cumsum()[:-1])
    return sorted(groups, key=lambda rows: rows[0])


def _marked_ends(log: Log, columns: Columns) -> np.ndarray:
    return log.ends | log.flag(columns.terminated) | log.flag(columns.truncated)


def _neighbours(log: Log, columns: Columns) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that an episode seems to go on from, and the row that follows each."""
    groups = _groups(log)
    before = np.concatenate([rows[:-1] for rows in groups])
    after = np.concatenate([rows[1:] for rows in groups])
    goes_on = ~(_marked_ends(log, columns) | log.is_blank(columns.actions[0]))[before]
    return before[goes_on], after[goes_on]


def _leads_to(log: Log, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return whether the next observation of each row `before` is that of the row `after`."""
    agree = np.ones(len(before), bool)
    for name, following in log.following.items():
        predicted, seen = following[before], log.values[name][after]
        if predicted.shape != seen.shape:
            raise ConfigError(f"{log.path}: the next values of '{name}' have another shape.")
        if predicted.dtype.kind == "f" and seen.dtype.kind == "f":
            same = np.isclose(predicted, seen, atol=_tolerance(predicted, seen))
            same |= np.isnan(predicted) | np.isnan(seen)
        else:
            same = predicted == seen
        agree &= same.all(tuple(range(1, same.ndim)))
    return agree


def _tolerance(predicted: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Return how far apart each entry may be, since one of the two may have been rounded."""
    if not len(seen):
        return np.zeros(())
    every = 1 + len(seen) // 2000
    ours, theirs = (np.ma.masked_invalid(one[::every].astype(float)) for one in (seen, predicted))
    spread = ours.std(0)
    # Whole numbers survive rounding, so they say nothing of its size.
    errors = np.ma.masked_where((ours % 1 == 0) & (theirs % 1 == 0), abs(ours - theirs))
    typical = np.ma.median(errors, axis=0)
    rounding = np.ma.filled(typical * (typical < _ROUNDING * spread), 0)
    return np.asarray(1e-8 + 1e-3 * np.ma.filled(spread, 0) + 20 * rounding)


def _order_unknown(log: Log, row: int, evidence: str) -> ConfigError:
    other = " Give --row-order shuffled if each row is a step of its own." if log.following else ""
    return ConfigError(
        f"{log.place(row)}: {evidence}, so the rows may not be in the order of time. Give "
        "--step COLUMN to sort each episode by a column, or --row-order newest-first, or "
        f"--row-order oldest-first if they are in order.{other}"
    )


def in_time_order(log: Log, columns: Columns) -> Log:
    """Sort the rows where the log leaves no doubt, and refuse it where their order is in doubt."""
    if columns.step and not log.clocks:
        raise ConfigError(f"{log.path}: '{columns.step}' holds neither numbers nor dates.")
    if columns.row_order == "shuffled" and not (log.following or columns.step):
        raise ConfigError(f"{log.path}: shuffled rows need their next observations, or --step.")
    if columns.row_order == "newest-first":
        log = log.reordered(np.arange(len(log))[::-1])
    if columns.row_order and not columns.step:
        return log
    ends_agree = _ends_are_last(log, columns)
    before, after = _neighbours(log, columns)
    for clock in sorted(log.clocks, key=lambda one: one.kind):
        if clock.kind is Kind.EPISODE:
            continue
        if ends_agree and clock.kind is not Kind.CHOSEN:
            _refuse_rival_order(clock, log, columns, before, after)
        elif (ordered := _ordered_by(clock, log, before, after)) is not None:
            return ordered
    if log.following and len(before):
        agree = _leads_to(log, before, after)
        if agree.mean() >= 0.5:
            return log
        if not ends_agree:
            evidence = "its next observation is not the next row's"
            raise _order_unknown(log, before[~agree][0], evidence)
    elif not ends_agree:
        _refuse_signs_of_reversal(log, columns)
    return log


def _is_trusted(clock: Clock) -> bool:
    return clock.kind <= Kind.STEP or (clock.kind <= Kind.CYCLE and clock.has_dates)


def _ends_are_last(log: Log, columns: Columns) -> bool:
    """Return whether rows are marked as ends, and each is the last step of its episode id."""
    marked, has_action = _marked_ends(log, columns), ~log.is_blank(columns.actions[0])
    steps = [rows[has_action[rows]] for rows in _groups(log)]
    if any(marked[rows[:-1]].any() for rows in steps):
        return False
    return any(len(rows) > 1 and marked[rows[-1]] for rows in steps)


def _refuse_rival_order(
    clock: Clock, log: Log, columns: Columns, before: np.ndarray, after: np.ndarray
) -> None:
    """Refuse a log whose ends come last both in the file and in a clock's different order."""
    times = _times_of(clock, before, after)
    falls = times[after] < times[before]
    if not (_is_trusted(clock) and falls.any()) or _only_restarts(times, before, after):
        return
    if clock.has_dates and falls.mean() < _SHUFFLED:
        return  # local time goes back each autumn
    marked, has_action = _marked_ends(log, columns), ~log.is_blank(columns.actions[0])
    steps = [rows[has_action[rows]] for rows in _groups(log)]
    ended = [times[rows] for rows in steps if marked[rows].any()]
    if all((own[:-1] < own[-1]).all() for own in ended):
        raise _order_unknown(log, after[falls][0], f"'{clock.name}' goes back here")


def _times_of(clock: Clock, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return the reading of a clock that goes back least often."""
    return np.asarray(min(clock.readings, key=lambda one: np.sum(one[after] < one[before])))


def _ordered_by(clock: Clock, log: Log, before: np.ndarray, after: np.ndarray) -> Log | None:
    """Return the log in this clock's order, or None if the clock does not tell."""
    times = _times_of(clock, before, after)
    falls, rises = times[after] < times[before], times[after] > times[before]
    groups = _groups(log)
    is_distinct = all(len(np.unique(times[rows])) == len(rows) for rows in groups)
    if clock.kind is Kind.CHOSEN and is_distinct:
        return _sorted_by(clock, times, log, groups)
    if not falls.any():
        return log if rises.any() and clock.kind <= Kind.CYCLE else None
    if clock.kind <= Kind.STEP and _only_restarts(times, before, after):
        return log
    # Without ids, sorting could shuffle the rows of several episodes together.
    can_sort = is_distinct and (log.ids is not None or not rises.any())
    share = falls.sum() / (falls | rises).sum()
    if can_sort and (_is_trusted(clock) or _counts_steps(clock, times, groups)):
        if clock.has_dates and share < _SHUFFLED:  # as local time does each autumn
            raise _order_unknown(log, after[falls][0], f"'{clock.name}' goes back here")
        return _sorted_by(clock, times, log, groups)
    is_shuffled = is_distinct and share >= _SHUFFLED and clock.kind is not Kind.OTHER_DATE
    if plain_name(clock.name) == "t" and (times % 1).any():
        is_shuffled = False  # it may well be a temperature
    if clock.kind <= Kind.STEP or is_shuffled or share >= _REVERSED:
        row = after[falls][0]
        if clock.kind is Kind.CHOSEN:
            raise ConfigError(
                f"{log.place(row)}: '{clock.name}' goes back here, and cannot be sorted, since its "
                "values repeat within an episode. Give each episode its own id, with --episode."
            )
        raise _order_unknown(log, row, f"'{clock.name}' goes back here")
    return None


def _only_restarts(times: np.ndarray, before: np.ndarray, after: np.ndarray) -> bool:
    """Return whether a step counter falls only where it begins again, as at a new episode."""
    falls = times[after] < times[before]
    landings = after[falls]
    first = np.nanmin(times)
    return bool((times[landings] == first).all() and times[0] == first)


def _counts_steps(clock: Clock, times: np.ndarray, groups: list[np.ndarray]) -> bool:
    is_consecutive = all((np.diff(np.sort(times[rows])) == 1).all() for rows in groups)
    return plain_name(clock.name) == "t" and is_consecutive


def _sorted_by(clock: Clock, times: np.ndarray, log: Log, groups: list[np.ndarray]) -> Log:
    order = np.arange(len(log))
    for rows in groups:
        orders = np.argsort(clock.readings[:, rows], kind="stable")
        if (orders != orders[0]).any() and not _is_monotonic(times[rows]):
            raise ConfigError(
                f"{log.place(rows[0])}: the dates in '{clock.name}' may begin with the day or the "
                "month, and the order of the rows depends on it. Write them as 2024-01-31."
            )
        order[rows] = rows[np.argsort(times[rows], kind="stable")]
    if all((order[rows] == rows[::-1]).all() for rows in groups):
        order = np.arange(len(log))[::-1]  # the episodes are newest first, too
    if (np.diff(order) > 0).all():
        return log
    return replace(log.reordered(order), sorted_by=clock.name)


def _is_monotonic(times: np.ndarray) -> bool:
    return bool((np.diff(times) > 0).all() or (np.diff(times) < 0).all())


def _refuse_signs_of_reversal(log: Log, columns: Columns) -> None:
    """A log with no column of times may still show that its newest row comes first."""
    marked = _marked_ends(log, columns)
    groups = [rows for rows in _groups(log) if len(rows) > 1]
    if log.ids is None:
        has_single_steps = (marked[:-1] & marked[1:]).any()
        begins_with_end = marked[0] and not marked[-1] and not has_single_steps
    else:
        is_elsewhere = any(marked[rows[1:]].any() for rows in groups)
        begins_with_end = any(marked[rows[0]] for rows in groups) and not is_elsewhere
    if begins_with_end:
        row = next(rows[0] for rows in groups if marked[rows[0]])
        raise _order_unknown(log, row, "an episode ends at its first row")
    firsts = [rows[0] for rows in groups]
    for clock in (one for one in log.clocks if one.kind is Kind.EPISODE and len(firsts) > 2):
        if (np.diff(clock.readings[:, firsts]) < 0).all(1).any():
            raise _order_unknown(log, firsts[1], f"the ids in '{clock.name}' count down")


def split(log: Log, columns: Columns) -> list[Span]:
    """Return the episodes of a log that is in the order of time. Their rows may alternate."""
    ends = _marked_ends(log, columns)
    before, after = _neighbours(log, columns)
    agree = _leads_to(log, before, after)
    if columns.row_order == "shuffled" and not columns.step:
        ends[:] = True
    elif len(agree) and agree.mean() < 0.5:
        log.following = {}  # those columns are something else, such as forecasts
    else:
        ends[before[~agree]] = True
    for clock in (one for one in log.clocks if one.kind <= Kind.STEP):
        times = clock.readings[0]
        if _only_restarts(times, before, after):
            ends[before[times[after] < times[before]]] = True
    if not (columns.episode or columns.flags or ends.any()):
        raise ConfigError("Give --episode, --terminated or --truncated, to say where episodes end.")
    has_action, spans = ~log.is_blank(columns.actions[0]), list[Span]()
    for group in _groups(log):
        # A row with only the final observation may follow the one that is marked.
        marked, acts = ends[group], has_action[group]
        closes = ~acts & (marked | np.append(False, marked[:-1]))
        over = ((marked & np.append(acts[1:], True)) | closes)[:-1]
        for rows in np.split(group, 1 + np.flatnonzero(over)):
            name = str(len(spans) if log.ids is None else log.ids[rows[0]])
            has_final_row = len(rows) > 1 and not has_action[rows[-1]]
            spans.append(Span(name, rows, rows[:-1] if has_final_row else rows))
    return spans


def rewards_of(span: Span, log: Log, columns: Columns) -> np.ndarray:
    """Return each step's reward. One that is logged beside the final observation joins the last."""
    logged = log.values[columns.reward]
    rewards = logged[span.acted].astype(float)
    if len(span.rows) > len(span.acted):
        rewards[-1] += np.nan_to_num(logged[span.rows[-1]])
    return rewards


def terminations(spans: list[Span], log: Log, columns: Columns) -> list[bool]:
    """Return whether each episode ended for good. Otherwise it was cut short."""
    terminal, limited = log.flag(columns.terminated), log.flag(columns.truncated)
    if plain_name(columns.terminated) in ("done", "dones"):  # gym's flag covers time limits too
        terminal &= ~limited
    if not (columns.flags or columns.ending):
        _require_plain_time_limit(spans, log, columns)
    last_start = max(span.rows[0] for span in spans)
    ended = []
    for span in spans:
        if terminal[span.rows].any() or limited[span.rows].any():
            ended.append(bool(terminal[span.rows].any()))
        elif columns.ending:
            ended.append(columns.ending == "terminated")
        elif columns.truncated and not columns.terminated:
            ended.append(bool(span.rows[-1] < last_start))  # the log may stop in mid-episode
        else:
            ended.append(False)
    return ended


def _require_plain_time_limit(spans: list[Span], log: Log, columns: Columns) -> None:
    """Episodes of one length whose last step pays like any other have met a time limit."""
    length = len(spans[0].acted)
    if len(spans) > 2 and len(spans[-1].acted) < length:
        spans = spans[:-1]  # the log stops in mid-episode
    if other := next((span for span in spans if len(span.acted) != length), None):
        evidence = (
            f"episode {spans[0].name} has {length:,} steps, and episode {other.name} has "
            f"{len(other.acted):,}"
        )
    else:
        rewards = np.stack([rewards_of(span, log, columns) for span in spans])
        earlier, last = np.ma.masked_invalid(rewards[:, :-1]), np.ma.masked_invalid(rewards[:, -1])
        if length == 1:
            evidence = "each has one step"
        elif np.sqrt(np.mean((last - earlier.mean()) ** 2)) > _STANDS_OUT * earlier.std() + 1e-9:
            evidence = "their last steps pay unlike the others"
        else:
            return
    raise ConfigError(
        f"{log.path} does not say how its episodes end, and {evidence}. Give --ending terminated "
        "if nothing comes after an episode's last step, or --ending truncated if it was only cut "
        "short. If there are both kinds, name a column with --terminated or --truncated."
    )
