"""Spaces as JSON values, so that a policy can be rebuilt without its env."""

from typing import Any

import numpy as np
from gymnasium import spaces

from amago_like.spaces.actions import action_codec
from amago_like.spaces.observations import ObservationCodec
from amago_like.spaces.ranges import UnboundedBox, ends_of
from amago_like.spaces.text import Tokens, holds_text


def describe_space(space: spaces.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "items": [[key, describe_space(v)] for key, v in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "items": [describe_space(child) for child in space]}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "shape": [int(size) for size in space.shape]}
    if holds_text(space):
        return {"type": "Text"}
    if isinstance(space, Tokens):
        return {"type": "Tokens", "words": len(space.high), "vocabulary": int(space.high[0]) + 1}
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
        if isinstance(space, UnboundedBox) and low.dtype.kind != "f":
            low, high = ends_of(space)
        return {
            "type": "Box",
            "shape": [int(size) for size in space.shape],
            "dtype": str(space.dtype),
            "low": _describe_bound(low),
            "high": _describe_bound(high),
        }
    raise TypeError(f"Cannot describe the space {space}.")


def _describe_bound(bound: np.ndarray) -> list[Any]:
    """Return a bound as a list, with one value if all are equal. Infinity is written as text."""
    flat = bound.reshape(-1)
    values = (flat[:1] if (flat == flat[:1]).all() else flat).tolist()
    return [str(value) if np.isinf(value) else value for value in values]


def build_space(description: dict[str, Any]) -> spaces.Space:
    kind = description["type"]
    if kind == "Dict":
        return spaces.Dict([(key, build_space(child)) for key, child in description["items"]])
    if kind == "Tuple":
        return spaces.Tuple(map(build_space, description["items"]))
    if kind == "Discrete":
        return spaces.Discrete(description["n"], start=description["start"])
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(description["nvec"], start=description["start"])
    if kind == "MultiBinary":
        shape = description["shape"]  # Gymnasium tells MultiBinary(3) from MultiBinary([3])
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    if kind == "Text":
        return spaces.Text(2**20, min_length=0)
    if kind == "Tokens":
        return Tokens(description["words"], description["vocabulary"])
    shape, dtype = tuple(description["shape"]), description["dtype"]
    ends = description["low"], description["high"]
    if "-inf" in ends[0] or "inf" in ends[1]:
        return UnboundedBox(np.array([np.resize(np.array(e, float), shape) for e in ends]), dtype)
    low, high = (np.resize(np.array(end, dtype), shape) for end in ends)
    return spaces.Box(low, high, shape, dtype)


def same_space(first: spaces.Space, other: spaces.Space) -> bool:
    """Compare two spaces, ignoring what their descriptions drop, such as a Discrete's dtype."""
    return build_space(describe_space(first)) == build_space(describe_space(other))


def agent_interface(observation_space: spaces.Space, action_space: spaces.Space) -> object:
    """Return a value that is equal for two envs if one agent fits both.

    The bounds of a Box may differ, but the same actions must be unbounded. The order of a Dict of
    actions may not differ: it lays out the outputs.
    """
    inputs = {
        key: (leaf.shape, leaf.dtype) if isinstance(leaf, spaces.Box) else describe_space(leaf)
        for key, leaf in ObservationCodec(observation_space).space.items()
    }
    codec = action_codec(action_space)
    return inputs, describe_space(codec.space), codec.unbounded.tolist()


def includes(outer: spaces.Space, inner: spaces.Space) -> bool:
    """Return whether a Box or a discrete space has every value of another of its kind."""
    if type(outer) is not type(inner) or outer.shape != inner.shape:
        return False
    if isinstance(inner, spaces.Box):
        ends = [inner.low, inner.high]
    elif isinstance(inner, spaces.Discrete):
        ends = [inner.start, inner.start + inner.n - 1]
    elif isinstance(inner, spaces.MultiDiscrete):
        ends = [inner.start, inner.start + inner.nvec - 1]
    else:
        return False
    return all(outer.contains(end) for end in ends)
