"""Finds the situations in which a policy most often does something other than its logs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from amago_like.methods.fitted_q.agent import POLICY_ACTION
from amago_like.spaces.actions import ActionCodec
from amago_like.spaces.labels import Labels
from amago_like.trajectory import Trajectory

_CLEAR_DEPARTURE = 0.1  # in stored form, where a Box spans 2
_MOST_ENTRIES, _RANGES, _ROWS = 64, 5, 8


def departures(
    episodes: Sequence[Trajectory], observed: spaces.Dict, codec: ActionCodec, labels: Labels
) -> list[dict[str, Any]]:
    """Return a row for all the steps, and then for those of the situations with most departures.

    Each says what share of its steps depart, and what the logs and the policy typically do at them.
    """
    logged = np.concatenate([one.actions for one in episodes])
    wanted = np.concatenate([one.obs[POLICY_ACTION][:-1] for one in episodes])
    departs = np.abs(logged - wanted).max(1, initial=0) > _CLEAR_DEPARTURE
    situations = [one for one in _situations(episodes, observed, labels) if departs[one[1]].any()]
    situations.sort(key=lambda one: -departs[one[1]].mean())
    rows = []
    for name, marks in [("all steps", np.ones_like(departs)), *situations[:_ROWS]]:
        pair = _typical_pair(logged[marks & departs], wanted[marks & departs], codec, labels)
        facts = {"where": name, "steps": int(marks.sum()), "share": float(departs[marks].mean())}
        rows.append(facts | dict(zip(("logged", "policy"), pair, strict=True)))
    return rows


def _situations(
    episodes: Sequence[Trajectory], observed: spaces.Dict, labels: Labels
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a name and the marks of its steps, for each word or range of each observed number."""
    for key, space in observed.items():
        if np.prod(space.shape or ()) > _MOST_ENTRIES:
            continue
        columns = np.concatenate([one.obs[key][:-1].reshape(len(one), -1) for one in episodes]).T
        for index, column in enumerate(columns):
            name = key if len(columns) == 1 else f"{key}[{index}]"
            if isinstance(space, spaces.Discrete) and key in labels.observations:
                for number, word in enumerate(labels.observations[key], int(space.start)):
                    yield f"{name} is {word}", column == number
                continue
            numbers = column.astype(float)
            cuts = np.quantile(numbers, np.arange(1, _RANGES) / _RANGES)
            # A value that many steps share gets a range of its own.
            bins = np.searchsorted(cuts, numbers, "left") + np.searchsorted(cuts, numbers, "right")
            for marks in (bins == one for one in np.unique(bins) if np.ptp(bins)):
                low, high = numbers[marks].min(), numbers[marks].max()
                span = f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g}"
                yield f"{name} is {span}", marks


def _typical_pair(
    logged: np.ndarray, wanted: np.ndarray, codec: ActionCodec, labels: Labels
) -> tuple[str, str]:
    """Describe the commonest pair of choices, or else the mean of each side's actions."""
    if not len(logged):
        return "", ""
    if isinstance(codec.env_space, spaces.Discrete):
        choices = zip(logged.argmax(1).tolist(), wanted.argmax(1).tolist(), strict=True)
        pair, _ = Counter(choices).most_common(1)[0]
        start, words = int(codec.env_space.start), next(iter(labels.actions), None)
        first, second = (words[index] if words else str(start + index) for index in pair)
        return first, second
    means = codec.from_stored(np.stack([logged.mean(0), wanted.mean(0)]))
    with np.printoptions(precision=3, threshold=8):
        first, second = map(str, codec.to_env_list(means))
    return first, second
