"""Moves an env's legal-action mask to the key, and the form, that agents and exploration read."""

import copy
import functools
import inspect
import marshal
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import ActionWrapper, Wrapper, spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorActionWrapper

from amago_like.envs.wrappers.forwarding import ForwardingWrapper, envs_within, layers_of
from amago_like.envs.wrappers.vector_adapter import ONLY_RESET, RESET_INFO
from amago_like.errors import ConfigError
from amago_like.spaces import ACTION_MASK, action_codec
from amago_like.spaces.masks import MaskReader, row_of

_STEPS_TO_FIND_A_MASK = 32
METHOD = "action_masks"  # sb3-contrib's name
HOW_TO_IGNORE = "To ignore the masks, set AMAGOEnv.find_masks = False, and no AMAGOEnv.mask_key."


def _method_of(env: Any) -> Callable[[], Any] | None:
    """Return the outermost `action_masks` method. A vector env's gives each member's mask."""
    for layer in layers_of(env):
        if inspect.getattr_static(layer, METHOD, None) is not None:
            if isinstance(inspect.getattr_static(layer, METHOD), property):
                return None
            method = getattr(layer, METHOD)
            return method if callable(method) else None
        is_vector = isinstance(layer, SyncVectorEnv | AsyncVectorEnv)
        if is_vector and all(layer.call("has_wrapper_attr", METHOD)):
            return functools.partial(layer.call, METHOD)
    return None


def key_of_masks(env: Any, may_add_key: bool, rows: int | None) -> str | None:
    """Return the key of an env's masks, if it has any that need `WithActionMask`.

    Args:
        may_add_key: No override of `inner_step` or `inner_reset` would be surprised by one more
            observation key, or could give the actions another meaning than the mask's.
        rows: N for a batched env that resets itself, else None.
    """
    size, space = action_codec(env.action_space).mask_size, env.observation_space
    if not size:
        return None
    if isinstance(space, spaces.Dict) and ACTION_MASK in space.spaces:
        return None if space[ACTION_MASK].shape == (size,) else ACTION_MASK
    if _method_of(env) is None:
        if not (may_add_key and _has_mask_in_info(env, rows)):
            return None
        _refuse_changed_actions(env, ACTION_MASK, _mentions_masks)
        return ACTION_MASK
    if not may_add_key:
        raise ConfigError(
            f"The env has {METHOD}(), and its AMAGOEnv overrides inner_step or inner_reset. If "
            f"those pass on the observation '{ACTION_MASK}', set AMAGOEnv.mask_key = '{METHOD}'. "
            + HOW_TO_IGNORE
        )
    _refuse_changed_actions(env, METHOD, lambda layer: inspect.getattr_static(layer, METHOD, None))
    return METHOD


def _has_mask_in_info(env: Any, rows: int | None) -> bool:
    """Play the env to see whether its `info` has masks, which must be known before its spaces are.

    Playing may be slow, or use up the first day of an env's data. So an env is played only if its
    code mentions masks, or is out of sight in other processes. `AMAGOEnv` refuses a missed mask.
    """
    layers = list(envs_within(env))
    if any(map(_mentions_masks, layers)):
        infos = _infos_of_random_play(env, rows, _STEPS_TO_FIND_A_MASK)
    elif any(isinstance(layer, AsyncVectorEnv) for layer in layers):
        infos = _infos_of_random_play(env, rows, 1)
    else:
        return False
    return any(isinstance(info, Mapping) and info.get(ACTION_MASK) is not None for info in infos)


def _mentions_masks(layer: Any) -> bool:
    """Return whether the key is in a layer's attributes or methods, or in a global of those."""
    named = list(getattr(layer, "__dict__", {}).values())
    for cls in type(layer).__mro__:
        # The library's wrappers mention the key, but only pass masks on.
        if not re.match(r"amago_like\.(?!envs\.builtin)", str(cls.__module__)):
            named += vars(cls).values()
    for method in list(filter(inspect.isfunction, named)):
        named += map(method.__globals__.get, method.__code__.co_names)
    texts = [one.encode(errors="ignore") for one in named if isinstance(one, str)]
    texts += [marshal.dumps(one.__code__) for one in named if inspect.isfunction(one)]
    return any(ACTION_MASK.encode() in text for text in texts)


def _infos_of_random_play(env: Any, rows: int | None, steps: int) -> Iterator[Any]:
    """Yield the `info` of a reset and of random steps, since not every env has a mask at once."""
    yield env.reset(seed=0)[1]
    codec, rng = action_codec(env.action_space), np.random.default_rng(0)
    idle = np.zeros((rows or 1, codec.width), codec.dtype)
    for _ in range(steps):
        actions = codec.perturb(idle, np.ones(len(idle)), rng)
        action = codec.to_env_list(actions)[0] if rows is None else codec.to_env(actions)
        _, _, terminated, truncated, info = env.step(action)
        yield info
        if rows is None and (terminated or truncated):
            yield env.reset()[1]


def _refuse_changed_actions(env: Any, key: str, gives_masks: Callable[[Any], Any]) -> None:
    """Refuse masks from below a wrapper that changes actions, as they may describe others."""
    for layer in envs_within(env):
        if gives_masks(layer):
            return
        has_own_space = isinstance(layer, Wrapper) and layer.action_space != layer.env.action_space
        if has_own_space or isinstance(layer, ActionWrapper | VectorActionWrapper):
            raise ConfigError(
                f"The wrapper {type(layer).__name__} changes the actions of an env that gives "
                f"'{key}'. If the masks hold for the wrapper's actions too, set "
                f"AMAGOEnv.mask_key = '{key}'. {HOW_TO_IGNORE}"
            )


class WithActionMask(ForwardingWrapper):
    """Copies `key` to `ACTION_MASK`: from the observation, or else from `info` or the method.

    A mask that only a reset gives holds for its episode. Where `info` has no `ACTION_MASK`
    otherwise, as at the reset of an old gym env, every action is allowed.

    Args:
        rows: N for a batched env that resets itself, else None.
    """

    def __init__(self, env: Any, key: str, rows: int | None = None) -> None:
        codec = action_codec(env.action_space)
        if not codec.mask_size:
            raise ConfigError(
                f"Action masks need discrete actions, not {env.action_space}. {HOW_TO_IGNORE}"
            )
        super().__init__(env)
        inner = env.observation_space
        self._key, self._rows, self._nested = key, rows, isinstance(inner, spaces.Dict)
        leaves = dict(inner.spaces) if self._nested else {"observation": inner}
        self._reader, self._in_observation = MaskReader(codec), key in leaves
        self._method = _method_of(env) if key == METHOD else None
        self._reset_masks: list[Any] = [None] * (rows or 1)
        self._steps_give_masks = False
        self.own_keys = None if self._in_observation else list(leaves) if self._nested else []
        if self._in_observation:
            self._reader.declare(leaves.pop(key))
        leaves[ACTION_MASK] = spaces.MultiBinary(codec.mask_size)
        self.observation_space = spaces.Dict(leaves)

    def _leaves(self, observation: Any) -> dict[str, Any]:
        return dict(observation) if self._nested else {"observation": observation}

    def _mask_in_force(self, mask: Any, row: int, is_first: bool) -> Any:
        """Return this step's mask, or that of the episode's reset if steps never give any."""
        if is_first:
            self._reset_masks[row] = copy.deepcopy(mask)
        elif mask is not None:
            self._steps_give_masks = True
        return mask if self._steps_give_masks or self._method else self._reset_masks[row]

    def _read(self, mask: Any, ended: bool) -> np.ndarray:
        may_be_missing = ended or self._method is not None or self._key == ACTION_MASK
        if mask is None and not may_be_missing:
            raise ConfigError(
                f"The action mask '{self._key}' is in neither observation nor info. {HOW_TO_IGNORE}"
            )
        try:
            return self._reader.read(mask)
        except ConfigError as error:
            raise ConfigError(f"{error} {HOW_TO_IGNORE}") from error

    def _observe(self, observation: Any, in_info: Any, ended: bool, ask: bool = True) -> Any:
        leaves = self._leaves(observation)
        mask = leaves.pop(self._key) if self._in_observation else in_info
        if mask is None and self._method is not None and ask:
            mask = self._method()
        return leaves | {ACTION_MASK: self._read(mask, ended)}

    def _observe_batch(
        self, observations: Any, info: dict, ended: np.ndarray, is_first: np.ndarray
    ) -> Any:
        leaves, rows = self._leaves(observations), range(len(ended))
        if self._in_observation:
            batch = leaves.pop(self._key)
            masks = [row_of(batch, row) for row in rows]
        elif self._method is not None:
            masks = self._method()
        else:
            masks = []
            for row in rows:
                source = info.get(RESET_INFO, info) if ended[row] else info
                masks.append(self._mask_in_force(self._in_row(source, row), row, is_first[row]))
        return leaves | {ACTION_MASK: np.stack([self._read(masks[i], ended[i]) for i in rows])}

    def _in_row(self, info: dict, row: int) -> Any:
        own = {key: info[key] for key in (self._key, f"_{self._key}") if key in info}
        return row_of(own, row).get(self._key)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        observation, info = self.env.reset(seed=seed, options=options)
        if self._rows is None:
            in_info = self._mask_in_force(info.get(self._key), 0, is_first=True)
            return self._observe(observation, in_info, ended=False), info
        everywhere = np.ones(self._rows, bool)
        return self._observe_batch(observation, info, ~everywhere, is_first=everywhere), info

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self._rows is None:
            in_info = self._mask_in_force(info.get(self._key), 0, is_first=False)
            # A terminal state's mask is never used, and the method may not expect to be asked.
            observation = self._observe(
                observation, in_info, terminated or truncated, not terminated
            )
            return observation, reward, terminated, truncated, info
        ended = np.logical_or(terminated, truncated).reshape(-1)
        observation = self._observe_batch(observation, info, ended, info.get(ONLY_RESET, ended))
        if info.get("final_obs") is not None:
            step_info = info if RESET_INFO in info else info.get("final_info", {})
            final = list(info["final_obs"])
            for row in np.flatnonzero(ended).tolist():
                mask = self._in_row(step_info, row)
                final[row] = self._observe(final[row], mask, ended=True, ask=False)
            info = info | {"final_obs": final}
        return observation, reward, terminated, truncated, info
