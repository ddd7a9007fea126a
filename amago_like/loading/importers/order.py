"""Puts the rows of each episode id together, in the order of time."""

import numpy as np

from amago_like.errors import ConfigError
from amago_like.loading.importers.rows import Log, plain_name

_HOUR = np.timedelta64(1, "h")
_ROUNDING = 0.02  # the largest typical error that is put down to rounding, in standard deviations


def in_time_order(log: Log) -> Log:
    """Sort the rows where the log leaves no doubt, and refuse it where their order is in doubt."""
    step, row_order = log.columns.step, log.columns.row_order
    if step and step not in log.times:
        raise ConfigError(f"{log.path}: '{step}' must hold numbers, or dates such as 2024-01-31.")
    if row_order == "shuffled" and not (log.next_observations or step):
        raise ConfigError(f"{log.path}: shuffled rows need their next observations, or --step.")
    if row_order == "newest-first":
        log = log.reordered(np.arange(len(log))[::-1])
    if log.columns.returning_ids == "new" and log.ids is not None:
        log.ids = log.run_numbers()
    id_numbers = _id_numbers(log)
    if (np.diff(id_numbers) < 0).any():
        log = log.reordered(np.argsort(id_numbers, kind="stable"))
    if step:
        return _sorted_by(log, step)
    return log if row_order else _as_the_clocks_say(log)


def _id_numbers(log: Log) -> np.ndarray:
    """Number each row's id by the first row that has it."""
    if log.ids is None:
        return np.zeros(len(log), np.int64)
    _, first_rows, which = np.unique(log.ids, return_index=True, return_inverse=True)
    return first_rows[which]


def _falls_and_rises(log: Log, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows after which a column of times goes back, and those after which it goes on."""
    times, rows = log.times[name], log.continuing_rows()
    return rows[times[rows + 1] < times[rows]], rows[times[rows + 1] > times[rows]]


def _is_scrambled(falls: np.ndarray, rises: np.ndarray) -> bool:
    """Shuffled rows go back in time at half of their steps, and a clock that wraps at far fewer."""
    return len(falls) > 0 and 2 * len(falls) >= len(rises)


def restarts_of(log: Log, name: str) -> np.ndarray | None:
    """Return the rows after which a counter begins again, or None if it falls in any other way."""
    times, (falls, _) = log.times[name], _falls_and_rises(log, name)
    first = np.nanmin(times)
    return falls if times[0] == first and (times[falls + 1] == first).all() else None


def _as_the_clocks_say(log: Log) -> Log:
    """Go by the first step counter or date that moves, or else look for signs of disorder."""
    flagged, is_last = log.flagged(), log.last_of_id()
    step_follows = ~is_last & np.roll(log.has_action(), -1)
    flags_agree = (flagged & ~np.roll(is_last, 1)).any() and not (flagged & step_follows).any()
    for name in log.clocks():
        times, (falls, rises) = log.times[name], _falls_and_rises(log, name)
        is_date = times.dtype.kind == "M"
        if not len(rises) and (flags_agree or not len(falls)):
            continue  # it stands still, or counts down
        if is_date and not _is_scrambled(falls, rises):
            # Local time goes back by an hour on one night each autumn.
            is_night = times[falls] - times[falls].astype("datetime64[D]") < 4 * _HOUR
            falls = falls[~is_night | (times[falls] - times[falls + 1] > _HOUR)]
        if not len(falls) or (not is_date and restarts_of(log, name) is not None):
            return log
        # Without ids, sorting could shuffle the rows of several episodes together.
        if flags_agree or log.ids is None or (is_date and not _is_scrambled(falls, rises)):
            raise _order_unknown(log, falls[0] + 1, f"'{name}' goes back here")
        return _sorted_by(log, name)
    if not flags_agree:
        _refuse_signs_of_disorder(log)
    return log


def _has_ties(log: Log, name: str) -> bool:
    """Return whether two rows of one episode id have the same time."""
    times, ids = log.times[name], _id_numbers(log)
    order = np.lexsort((times, ids))
    return bool(((times[order][1:] == times[order][:-1]) & (np.diff(ids[order]) == 0)).any())


def _sorted_by(log: Log, name: str) -> Log:
    if _has_ties(log, name) or np.isnan(log.times[name][log.has_action()]).any():
        falls, _ = _falls_and_rises(log, name)
        if len(falls) and restarts_of(log, name) is None:
            raise ConfigError(
                f"{log.place(falls[0] + 1)}: '{name}' goes back here, and cannot be sorted, since "
                "its values repeat or are missing within an episode. Give each episode its own id "
                "with --episode, or give only --row-order."
            )
        return log
    order = np.lexsort((log.times[name], _id_numbers(log)))
    jumps = np.diff(order)[~log.last_of_id()[:-1]]
    if (jumps == 1).all():
        return log
    log.notes.append(f"Sorted by     {name}")
    is_newest_first = (jumps == -1).all()  # then so are the episodes
    return log.reordered(np.arange(len(log))[::-1] if is_newest_first else order)


def _order_unknown(log: Log, row: int, evidence: str) -> ConfigError:
    message = (
        f"{log.place(row)}: {evidence}, so the rows may not be in the order of time. Give "
        "--step COLUMN to sort each episode by a column, or --row-order newest-first, or "
        "--row-order oldest-first if they are in order."
    )
    if log.next_observations:
        message += " Give --row-order shuffled if each row is a step of its own."
    return ConfigError(message)


def _refuse_signs_of_disorder(log: Log) -> None:
    """A log with no clock may still show that its rows are out of order."""
    rows = log.continuing_rows()
    if log.next_observations and len(rows):
        agrees = leads_to_next_row(log, rows)
        if agrees.mean() >= 0.5:
            return
        raise _order_unknown(log, rows[~agrees][0], "its next observation is not the next row's")
    for name in log.times:
        falls, rises = _falls_and_rises(log, name)
        if not _is_scrambled(falls, rises) or plain_name(name) == "t":  # it may be a temperature
            continue
        # A column that repeats, such as whose turn it is, shows only a reversal.
        if len(falls) >= 3 * len(rises) or not _has_ties(log, name):
            raise _order_unknown(log, falls[0] + 1, f"'{name}' goes back here")
    flagged, is_last = log.flagged(), log.last_of_id()
    is_first = np.roll(is_last, 1)
    if log.ids is None:
        ends_are_elsewhere = flagged[-1] or (flagged[:-1] & flagged[1:]).any()
    else:
        ends_are_elsewhere = (flagged & ~is_first).any()
    firsts = np.flatnonzero(is_first & ~is_last)
    if flagged[firsts].any() and not ends_are_elsewhere:
        raise _order_unknown(log, firsts[flagged[firsts]][0], "an episode ends at its first row")
    if log.ids is not None and len(firsts) > 2:
        names = log.ids[firsts].astype(str)
        if np.char.isdecimal(names).all() and (np.diff(names.astype(float)) < 0).all():
            raise _order_unknown(log, firsts[1], "the ids of the episodes count down")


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
