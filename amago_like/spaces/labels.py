"""The words that the discrete actions and observations of a log stand for."""

import shlex
from dataclasses import dataclass, field
from typing import Any

from amago_like.errors import ConfigError


@dataclass
class Labels:
    """The words of a log's discrete actions and observations, in the order of their choices.

    Attributes:
        actions: For each entry of an action, its words, or None if it was logged as a number.
        observations: The words of each observation key that has any.
        alphabetical: The columns whose order nobody gave. An env may number them otherwise.
        seats: In a game, the agents that the policy plays, in the order of its "seat".
    """

    actions: list[list[str] | None] = field(default_factory=list)
    observations: dict[str, list[str]] = field(default_factory=dict)
    alphabetical: list[str] = field(default_factory=list)
    seats: list[str] = field(default_factory=list)

    @property
    def action_labels(self) -> list[str] | list[list[str] | None] | None:
        """A Discrete action has one list of words, and a MultiDiscrete has one for each entry."""
        if not any(self.actions):
            return None
        return self.actions[0] if len(self.actions) == 1 else self.actions

    def to_json(self) -> dict[str, Any]:
        """Return only the entries that hold words."""
        entries = {
            "action_labels": self.action_labels,
            "observation_labels": self.observations,
            "alphabetical_labels": self.alphabetical,
            "seats": self.seats,
        }
        return {key: value for key, value in entries.items() if value}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Labels":
        actions = record.get("action_labels", [])
        if actions and isinstance(actions[0], str):
            actions = [actions]
        observations = dict(record.get("observation_labels", {}))
        alphabetical = list(record.get("alphabetical_labels", []))
        return cls(list(actions), observations, alphabetical, list(record.get("seats", [])))

    def require_order(self, source: object) -> None:
        """Refuse to use words in an env unless the user has said how that env numbers them."""
        if not self.alphabetical:
            return
        flags = [
            shlex.join(["--observation-labels", key, *words])
            for key, words in self.observations.items()
            if key in self.alphabetical
        ]
        if set(self.alphabetical) - set(self.observations):
            flags += [shlex.join(["--action-labels", *words]) for words in self.actions if words]
        raise ConfigError(
            f"{source} comes from a log with words in the columns {self.alphabetical}, and does "
            "not say how the env numbers them. Import the log again with the following, after "
            f"putting the words in the env's order: {' '.join(flags)}"
        )
