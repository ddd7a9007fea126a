"""Exports a policy's whole step as one ONNX graph, from the raw observation to the env's action."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from amago_like.agent import BaseAgent
from amago_like.agent.blueprint import Blueprint
from amago_like.contract import State, StepInput
from amago_like.engine.graphs.recording import first_line
from amago_like.errors import ConfigError, import_extra
from amago_like.nets.policy_dists.base import one_hots_of
from amago_like.spaces import ObservationCodec, action_codec
from amago_like.spaces.ranges import LogScale
from amago_like.system.files import atomic_write

FILE_NAME = "policy.onnx"
_RESERVED_NAMES = ("reward", "state", "next_state")


def _leaves(space: spaces.Space, name: str = "action") -> Iterator[tuple[str, Any]]:
    """Yield each part of an action space, with the name of its output."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, child in children:
            yield from _leaves(child, f"{name}/{key}")
    else:
        yield name, space


def _torch_type(space: spaces.Space) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, space.dtype)).dtype


def _stored_and_env_form(chosen: Tensor, space: Any) -> tuple[Tensor, Tensor]:
    """Convert one part's (width,) action as its `ActionCodec` does, but with torch operators."""
    if isinstance(space, spaces.Box):
        codec: Any = action_codec(space)
        low, high = torch.tensor(codec.low), torch.tensor(codec.high)
        scaled = low + (chosen.double() + 1) / 2 * (high - low)
        if codec.unbounded.any():
            scale = LogScale(*map(torch.tensor, codec.scale))
            amounts = scale.amounts(chosen.double().clamp(-1, 1))
            scaled = torch.where(torch.tensor(codec.unbounded), amounts, scaled)
        if not np.issubdtype(space.dtype, np.floating):
            scaled = scaled.round()
        stored, for_env = chosen, scaled.maximum(low).minimum(high)
    elif isinstance(space, spaces.MultiBinary):
        stored = for_env = chosen
    else:
        counts = action_codec(space).counts.tolist()  # type: ignore[attr-defined]
        stored = one_hots_of(chosen.long(), counts)
        for_env = chosen.long() + torch.tensor(np.reshape(space.start, -1))
    return stored, for_env.to(_torch_type(space)).reshape(space.shape)


class _Step(nn.Module):
    """Does what `Policy.act` does for one env, with all its state in one float32 vector.

    That holds the frames so far, the reward since the last choice, that choice in policy form and
    in stored form, and the agent's own state. All zeros begins an episode.
    """

    def __init__(self, agent: BaseAgent, blueprint: Blueprint) -> None:
        super().__init__()
        self.agent, self._repeat = agent, blueprint.action_repeat
        self._samples = blueprint.sample_actions
        self.inputs = dict(ObservationCodec(blueprint.observation_space).space)
        codec = action_codec(blueprint.action_space)
        self.actions = dict(_leaves(codec.env_space))
        self._initial, self._layout = tree_flatten(agent.init_hidden_state(1, torch.device("cpu")))
        own = [leaf.numel() for leaf in self._initial if leaf is not None]
        self._sizes = [1, 1, codec.width, codec.size, *own]

    def examples(self) -> tuple[Tensor, ...]:
        """Return inputs to trace `forward` with."""
        obs = (
            torch.from_numpy(np.array(leaf.sample(), leaf.dtype)) for leaf in self.inputs.values()
        )
        return *obs, torch.zeros(()), torch.zeros(sum(self._sizes))

    def _unflatten_state(self, flat: list[Tensor], is_first: Tensor) -> State:
        """Rebuild the agent's state. At an episode's first frame it is the initial one."""
        parts = iter(flat)
        leaves = []
        for leaf in self._initial:
            if leaf is not None:
                carried = next(parts).to(leaf.dtype)
                leaf = torch.where(is_first, leaf.flatten(), carried).view(leaf.shape)
            leaves.append(leaf)
        return tree_unflatten(leaves, self._layout)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        *obs, reward, state = inputs
        frames, earned, held_action, last_action, *flat = state.split(self._sizes)
        is_first = frames == 0
        earned = torch.where(is_first, 0, earned + reward)
        step = StepInput(
            {key: value[None, None] for key, value in zip(self.inputs, obs, strict=True)},
            torch.cat([earned, last_action])[None, None],
            (frames.long() // self._repeat)[None, None],
        )
        before = self._unflatten_state(flat, is_first)
        act = self.agent.act
        chosen, after, _ = act(step, before, torch.zeros(1, dtype=torch.bool), self._samples)
        chosen = chosen.flatten().float()
        flat_after = [leaf.flatten().float() for leaf in tree_flatten(after)[0] if leaf is not None]
        earned_after = torch.zeros(1)
        if self._repeat > 1:  # a graph cannot branch, so the agent acts even when it is ignored
            holds = frames.long() % self._repeat != 0
            chosen = torch.where(holds, held_action, chosen)
            earned_after = torch.where(holds, earned, 0)
            flat_after = [torch.where(holds, *pair) for pair in zip(flat, flat_after, strict=True)]
        widths = [action_codec(space).width for space in self.actions.values()]
        forms = map(_stored_and_env_form, chosen.split(widths), self.actions.values())
        stored, for_env = zip(*forms, strict=True)
        return *for_env, torch.cat([frames + 1, earned_after, chosen, *stored, *flat_after])


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence torch's exporter, which reports its progress and packages that we do not use."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def write_onnx(agent: BaseAgent, blueprint: Blueprint, folder: Path) -> None:
    """Write `policy.onnx`, after checking that ONNX Runtime can open it."""
    import_extra("onnxscript", "onnx")
    runtime = import_extra("onnxruntime", "onnx")
    if why := agent.why_not("fixed_shapes"):
        raise ConfigError(f"This policy cannot be one graph, since {why}.")
    step = _Step(agent, blueprint).eval()
    taken = (*_RESERVED_NAMES, *step.actions)
    names = [f"observation/{key}" if key in taken else key for key in step.inputs]
    try:
        with _quietly(), torch.no_grad():
            program = torch.onnx.export(
                step,
                step.examples(),
                input_names=[*names, "reward", "state"],
                output_names=[*step.actions, "next_state"],
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        raise ConfigError(f"torch cannot export this policy: {first_line(cause)}") from error
    assert program is not None
    for node in program.model.graph:  # they hold stack traces, with this machine's paths
        node.metadata_props.clear()
    for key, words in blueprint.labels.to_json().items():
        program.model.metadata_props[key] = json.dumps(words, ensure_ascii=False)
    content = program.model_proto.SerializeToString()
    runtime.InferenceSession(content)  # which proves that it has every operator
    with atomic_write(folder / FILE_NAME) as file:
        file.write(content)
