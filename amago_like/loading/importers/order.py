"""Puts the rows of each episode id together, in the order of time."""

import numpy as np

from amago_like.errors import ConfigError
from amago_like.loading.importers.rows import Columns, Log, TimeColumn

# Shuffled rows go back in time at half of their steps, and a clock that wraps at far fewer.
_SHUFFLED, _REVERSED = 1 / 3, 3 / 4
_HOUR = 3600
_ROUNDING = 0.02  # the largest typical error that is put down to rounding, in standard deviations


def in_time_order(log: Log, columns: Columns) -> Log:
    """Sort the rows where the log leaves no doubt, and refuse it where their order is in doubt."""
    if columns.step and not log.times:
        raise ConfigError(f"{log.path}: '{columns.step}' holds neither numbers nor dates.")
    if columns.row_order == "shuffled" and not (log.next_observations or columns.step):
        raise ConfigError(f"{log.path}: shuffled rows need their next observations, or --step.")
    if columns.row_order == "newest-first":
        log = log.reordered(np.arange(len(log))[::-1])
    log = _grouped_by_id(log)
    if columns.row_order and not columns.step:
        return log
    ends_are_last = _ends_are_last(log, columns)
    for column in sorted(log.times, key=lambda one: one.kind):
        ordered = _ordered_by(column, log, columns, ends_are_last)
        if ordered is not None:
            return ordered
    if not ends_are_last:
        _refuse_signs_of_disorder(log, columns)
    return log


def _id_numbers(log: Log) -> np.ndarray:
    """Number each row's id by the first row that has it."""
    if log.ids is None:
        return np.zeros(len(log), np.int64)
    _, first_rows, which = np.unique(log.ids, return_index=True, return_inverse=True)
    return first_rows[which]


def _grouped_by_id(log: Log) -> Log:
    numbers = _id_numbers(log)
    if (np.diff(numbers) >= 0).all():
        return log
    return log.reordered(np.argsort(numbers, kind="stable"))


def _ends_are_last(log: Log, columns: Columns) -> bool:
    """Return whether flags mark ends, and each is on the last step of its episode id."""
    marked = log.flag(columns.terminated) | log.flag(columns.truncated)
    step_follows = ~log.last_of_id() & np.roll(log.has_action(columns), -1)
    is_first = np.roll(log.last_of_id(), 1)
    return bool((marked & ~is_first).any() and not (marked & step_follows).any())


def _order_unknown(log: Log, row: int, evidence: str) -> ConfigError:
    message = (
        f"{log.place(row)}: {evidence}, so the rows may not be in the order of time. Give "
        "--step COLUMN to sort each episode by a column, or --row-order newest-first, or "
        "--row-order oldest-first if they are in order."
    )
    if log.next_observations:
        message += " Give --row-order shuffled if each row is a step of its own."
    return ConfigError(message)


def restarts_of(times: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
    """Return those of `rows` after which a counter begins again, or None if it falls otherwise."""
    falls = rows[times[rows + 1] < times[rows]]
    first = np.nanmin(times)
    return falls if times[0] == first and (times[falls + 1] == first).all() else None


def _ordered_by(column: TimeColumn, log: Log, columns: Columns, ends_are_last: bool) -> Log | None:
    """Return the log in this column's order, or None if the column does not tell the order."""
    rows = log.continuing_rows(columns)
    times = min(column.readings, key=lambda one: np.sum(one[rows + 1] < one[rows]))
    changes = times[rows + 1] - times[rows]
    falls, rises = changes < 0, changes > 0
    share = falls.sum() / max(1, (falls | rises).sum())
    if column.kind == "date" and share < _SHUFFLED:
        # Local time goes back by an hour on one night each autumn.
        falls &= (changes < -_HOUR) | (times[rows] % (24 * _HOUR) >= 4 * _HOUR)
    is_sure = column.kind != "hint"
    if not falls.any() and not columns.step:
        return log if is_sure and rises.any() else None

    ids = _id_numbers(log)
    order = np.lexsort((times, ids))
    is_distinct = not ((np.diff(times[order]) == 0) & (np.diff(ids[order]) == 0)).any()
    if columns.step and is_distinct:
        return _sorted(log, column, order)
    if not falls.any() or (column.kind == "counter" and restarts_of(times, rows) is not None):
        return log
    first_fall = rows[falls][0] + 1
    if columns.step:
        raise ConfigError(
            f"{log.place(first_fall)}: '{column.name}' goes back here, and cannot be sorted, since "
            "its values repeat within an episode. Give each episode its own id, with --episode."
        )
    if ends_are_last and not (is_sure and rises.any()):
        return None  # the flags agree with the file's order, so the column counts down or wraps
    # Without ids, sorting could shuffle the rows of several episodes together.
    can_sort = is_distinct and not ends_are_last and (log.ids is not None or not rises.any())
    if is_sure and can_sort and (column.kind == "counter" or share >= _SHUFFLED):
        return _sorted(log, column, order)
    if is_sure or share >= (_SHUFFLED if is_distinct else _REVERSED):
        raise _order_unknown(log, first_fall, f"'{column.name}' goes back here")
    return None


def _sorted(log: Log, column: TimeColumn, order: np.ndarray) -> Log:
    jumps = np.diff(order)[~log.last_of_id()[:-1]]
    if (jumps == 1).all():
        return log
    log.notes.append(f"Sorted by     {column.name}")
    if (jumps == -1).all():  # the episodes are newest first, too
        return log.reordered(np.arange(len(log))[::-1])
    ids = _id_numbers(log)
    if any((np.lexsort((times, ids)) != order).any() for times in column.readings):
        raise ConfigError(
            f"{log.path}: the dates in '{column.name}' may begin with the day or the month, and "
            "the order of the rows depends on it. Write them as 2024-01-31."
        )
    return log.reordered(order)


def _refuse_signs_of_disorder(log: Log, columns: Columns) -> None:
    """A log with no column of times may still show that its rows are out of order."""
    rows = log.continuing_rows(columns)
    if log.next_observations and len(rows):
        agrees = leads_to_next_row(log, rows)
        if agrees.mean() >= 0.5:
            return
        raise _order_unknown(log, rows[~agrees][0], "its next observation is not the next row's")
    marked = log.flag(columns.terminated) | log.flag(columns.truncated)
    is_last = log.last_of_id()
    is_first = np.roll(is_last, 1)
    if log.ids is None:
        ends_are_elsewhere = marked[-1] or (marked[:-1] & marked[1:]).any()
    else:
        ends_are_elsewhere = (marked & ~is_first).any()
    firsts = np.flatnonzero(is_first & ~is_last)
    if marked[firsts].any() and not ends_are_elsewhere:
        raise _order_unknown(log, firsts[marked[firsts]][0], "an episode ends at its first row")
    if log.ids is not None and len(firsts) > 2:
        names = log.ids[firsts].astype(str)
        if np.char.isdecimal(names).all() and (np.diff(names.astype(float)) < 0).all():
            raise _order_unknown(log, firsts[1], f"the ids in '{columns.episode}' count down")


def leads_to_next_row(log: Log, rows: np.ndarray) -> np.ndarray:
    """Return whether the next observation of each of these rows is that of the row below."""
    agrees = np.ones(len(rows), bool)
    for name, following in log.next_observations.items():
        predicted, seen = following[rows], log.values[name][rows + 1]
        if predicted.shape != seen.shape:
            raise ConfigError(f"{log.path}: the next values of '{name}' have another shape.")
        if predicted.dtype.kind == "f" and seen.dtype.kind == "f" and len(rows):
            same = np.isclose(predicted, seen, atol=_tolerance(predicted, seen))
            same |= np.isnan(predicted) | np.isnan(seen)
        else:
            same = predicted == seen
        agrees &= same.all(tuple(range(1, same.ndim)))
    return agrees


def _tolerance(predicted: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Return how far apart each entry may be, since one of the two may have been rounded."""
    every = 1 + len(seen) // 2000
    ours, theirs = (np.ma.masked_invalid(one[::every].astype(float)) for one in (seen, predicted))
    spread = ours.std(0)
    # Whole numbers survive rounding, so they say nothing of its size.
    errors = np.ma.masked_where((ours % 1 == 0) & (theirs % 1 == 0), abs(ours - theirs))
    typical = np.ma.median(errors, axis=0)
    rounding = np.ma.filled(typical * (typical < _ROUNDING * spread), 0)
    return np.asarray(1e-8 + 1e-3 * np.ma.filled(spread, 0) + 20 * rounding)
