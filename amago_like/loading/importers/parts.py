"""Finds the wanted columns in each file of a log, whatever its format, and joins the files."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from amago_like.errors import ConfigError
from amago_like.loading.importers.rows import Columns, Log, plain_name
from amago_like.settings.checks import suggestion
from amago_like.spaces import Arrays


class Part(NamedTuple):
    """The rows of one file, or of one group in a file. The other fields are those of `Log`."""

    place: str
    row_numbers: np.ndarray
    values: Arrays
    next_observations: Arrays
    times: Arrays
    ids: np.ndarray | None
    ends: np.ndarray
    notes: Sequence[str] = ()


def find_name(wanted: str, present: Sequence[str], place: object) -> str:
    """Return a name as a file spells it. Letter case and spacing count only to tell two apart."""
    found = [name for name in present if name == wanted]
    found = found or [name for name in present if plain_name(name) == plain_name(wanted)]
    if len(found) > 1:
        raise ConfigError(f"{place} has {len(found)} columns called '{wanted}'. Rename the others.")
    if not found:
        near, others = suggestion(wanted, present), ", ".join(present[:40]) or "nothing"
        raise ConfigError(f"{place} has no '{wanted}'.{near} It has: {others}.")
    return found[0]


def usual_name(usual: Sequence[str], present: Sequence[str]) -> str | None:
    """Return the first of the usual names that is present, in any letter case."""
    known = set(map(plain_name, present))
    return next((name for name in usual if plain_name(name) in known), None)


def names_of_next(observations: Sequence[str], present: Sequence[str]) -> dict[str, str]:
    """Return the column with the next value of each observation, or none unless all have one."""
    by_plain_name = {plain_name(name): name for name in present if name not in observations}
    found = {}
    for name in observations:
        for spelling in (f"next {plain_name(name)}", f"{plain_name(name)} next"):
            if spelling in by_plain_name:
                found[name] = by_plain_name[spelling]
    return found if len(found) == len(observations) else {}


def natural_order(name: object) -> list[str | int]:
    """Return a sort key that puts part-2 before part-10."""
    pieces = re.split(r"([0-9]+)", str(name))
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def join(path: Path, parts: list[Part], columns: Columns) -> Log:
    """Lay the parts end to end. `path` is the only file, or the folder of the files."""
    if not parts:
        raise ConfigError(f"{path} has no rows.")
    for name in columns.values:
        _require_alike(parts, name)
    places = [part.place for part in parts]
    row_numbers = np.concatenate([part.row_numbers for part in parts])
    part_of_row = np.repeat(np.arange(len(parts)), [len(part.ends) for part in parts])
    ids = [part.ids for part in parts if part.ids is not None]
    log = Log(
        path,
        columns,
        lambda position: f"{places[part_of_row[position]]}, row {row_numbers[position]}",
        values=_joined([part.values for part in parts]),
        next_observations=_joined([part.next_observations for part in parts]),
        times=_joined([part.times for part in parts]),
        ids=np.concatenate(ids) if ids else None,
        ends=np.concatenate([part.ends for part in parts]),
        positions=np.arange(len(row_numbers)),
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
    )
    _require_scalars(log)
    if len(parts) > 1:
        log.ids = _ids_across_parts(log, part_of_row)
    return log


def _form_of(array: np.ndarray) -> str:
    return {"U": "words", "M": "dates"}.get(array.dtype.kind, f"numbers of shape {array.shape[1:]}")


def _require_alike(parts: list[Part], name: str) -> None:
    for part in parts:
        find_name(name, list(part.values), part.place)
        form, first_form = _form_of(part.values[name]), _form_of(parts[0].values[name])
        if form != first_form:
            raise ConfigError(
                f"'{name}' holds {first_form} in {parts[0].place}, but {form} in {part.place}. If "
                "it has categories, list them with --action-labels or --observation-labels."
            )


def _joined(parts: list[Arrays]) -> Arrays:
    """Join the columns that all the parts have in one form. The parts give them up, for memory."""
    joined = {}
    for name in list(parts[0]):
        pieces = [part.pop(name) for part in parts if name in part]
        if len(pieces) == len(parts) and len(set(map(_form_of, pieces))) == 1:
            joined[name] = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
    return joined


def _require_scalars(log: Log) -> None:
    for name in log.columns.scalars:
        cells = log.values[name]
        if cells.size != len(log) or cells.dtype.kind == "U":
            raise ConfigError(f"{log.path}: '{name}' needs a single number in each row.")
        is_bad = ~np.isin(np.nan_to_num(cells.ravel()), (0, 1))
        if name in log.columns.flags and is_bad.any():
            place = log.place(int(is_bad.argmax()))
            raise ConfigError(f"{place}, column '{name}': the value is neither true nor false.")


def _ids_across_parts(log: Log, part_of_row: np.ndarray) -> np.ndarray | None:
    """Return episode ids for files that hold either whole episodes, or pieces of one table."""
    is_last = np.append(np.diff(part_of_row) > 0, True)
    if log.ids is None:
        step_follows = ~is_last & np.roll(log.has_action(), -1)
        are_pieces = ((log.ends | log.flagged()) & step_follows).any()
        return None if are_pieces else part_of_row
    # Each file may count its episodes from 0. An id goes on in a later file only if a clock can
    # say so, or if ids take turns within a file too.
    stops = np.flatnonzero(log.last_of_id() | is_last)
    runs = set(zip(part_of_row[stops].tolist(), log.ids[stops].tolist(), strict=True))
    if len(runs) < len(stops) or log.clocks():
        return log.ids
    return log.run_numbers()
