"""Copies an agent's weights into one that has other observations or actions.

Each row or column of a weight gets a label for what it stands for, such as one entry of an
observation, and those with equal labels are copied.
"""

import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor

from amago_like.agent.base import BaseAgent
from amago_like.agent.blueprint import Blueprint
from amago_like.nets.actor_critic import Actor
from amago_like.nets.layers.calibration import InputRescale
from amago_like.nets.layers.ensemble import EnsembleMLP
from amago_like.nets.transition_encoder import TransitionEncoder
from amago_like.nets.tstep_encoders import FFTstepEncoder
from amago_like.spaces import ObservationCodec
from amago_like.spaces.description import same_space
from amago_like.spaces.observations import category_bounds

Labels = list[Hashable]
# The lists of modules that have one for each observation key, and the attribute with those keys.
_LISTS_BY_KEY = {"converters": "keys", "extractors": "extracted_keys", "rescalers": "boxes"}

# What is novel, or explains the reward, is another matter in another env.
_RELEARNED = ("explorer.", "reward_model.")


class _Axis(NamedTuple):
    """The axis of a weight that depends on the spaces.

    Attributes:
        is_input: New entries start at 0, so that they have no effect until they are learned.
    """

    dim: int
    labels: Labels
    is_input: bool = False


def action_leaves(space: spaces.Space, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the name and space of each part of an action, in the order of the policy's outputs."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from action_leaves(child, f"{path}/{key}".lstrip("/"))
    else:
        yield path or "action", space


def describe_differences(theirs: Blueprint, ours: Blueprint) -> Iterator[str]:
    """Yield a sentence for each way in which the spaces of two agents differ."""
    old, new = (dict(ObservationCodec(one.observation_space).space) for one in (theirs, ours))
    yield from (f"the observation '{key}' is new" for key in new if key not in old)
    yield from (f"the observation '{key}' is gone" for key in old if key not in new)
    for key in (key for key in new if key in old and _entries(old[key]) != _entries(new[key])):
        yield f"the observation '{key}' was {old[key]}, and is {new[key]}; entries go by position"
    old, new = (dict(action_leaves(one.action_space)) for one in (theirs, ours))
    yield from (f"the action '{key}' is new" for key in new if key not in old)
    yield from (f"the action '{key}' is gone" for key in old if key not in new)
    for key in (key for key in new if key in old and not same_space(old[key], new[key])):
        difference = f"the action '{key}' was {old[key]}, and is {new[key]}"
        if isinstance(new[key], spaces.Box) and new[key].shape == old[key].shape:
            difference += ", so the policy's actions are stretched to the new bounds"
        yield difference
    if old.keys() == new.keys() and list(old) != list(new):
        yield "the actions are in another order"


@torch.no_grad()
def transplant(old: BaseAgent, new: BaseAgent) -> list[str]:
    """Copy the weights of `old` into `new`, and return the names of those that did not fit."""
    old_axes, new_axes = _axes(old), _axes(new)
    saved = {lasting: tensor for _, lasting, tensor in _tensors(old)}
    stored_names, fresh = set(new.state_dict()), []
    for name, lasting, tensor in _tensors(new):
        if name not in stored_names and not name.endswith("calibration"):
            continue
        if name.startswith(_RELEARNED):
            continue
        source = saved.get(lasting)
        if source is not None and name in old_axes and name in new_axes:
            fits = _copy_by_label(source, old_axes[name].labels, tensor, new_axes[name])
        else:
            fits = source is not None and source.shape == tensor.shape
            if source is not None and fits:
                tensor.copy_(source)
        owner = new.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, InputRescale) and name in new_axes:
            owner.adopt(tensor.clone() if fits else None)
        elif isinstance(owner, InputRescale):
            owner.adopt(None if source is None else source.to(tensor.device))
        elif name.endswith("in_norm.mu") and fits:
            seen = set(old_axes[name].labels)
            owner.unseen = torch.tensor([label not in seen for label in new_axes[name].labels])
        elif not fits:
            fresh.append(name)
    return fresh


def _copy_by_label(source: Tensor, source_labels: Labels, target: Tensor, axis: _Axis) -> bool:
    """Copy the entries whose labels match. Return False if the weights differ in another way."""
    source, target = source.movedim(axis.dim, 0), target.movedim(axis.dim, 0)
    is_labelled = len(source) == len(source_labels) and len(target) == len(axis.labels)
    if not is_labelled or source.shape[1:] != target.shape[1:]:
        return False
    places = {label: place for place, label in enumerate(source_labels)}
    rows = [row for row, label in enumerate(axis.labels) if label in places]
    if axis.is_input:
        target.zero_()
    target[rows] = source[[places[axis.labels[row]] for row in rows]].to(target)
    return True


def _tensors(agent: BaseAgent) -> Iterator[tuple[str, str, Tensor]]:
    """Yield each tensor with its name, and a name that has observation keys in place of indices."""
    prefixes = {}
    for path, module in agent.named_modules():
        for listing, attribute in _LISTS_BY_KEY.items():
            keys = getattr(module, attribute, None)
            if hasattr(module, listing) and isinstance(keys, list):
                for index, key in enumerate(keys):
                    prefixes[f"{path}.{listing}.{index}."] = f"{path}.{listing}[{key}]."
    for name, tensor in [*agent.named_parameters(), *agent.named_buffers()]:
        prefix = next(filter(name.startswith, prefixes), "")
        yield name, prefixes.get(prefix, "") + name.removeprefix(prefix), tensor


def _axes(agent: BaseAgent) -> dict[str, _Axis]:
    """Label the weights of the built-in networks. Any other is copied whole, or not at all."""
    axes: dict[str, _Axis] = {}
    actions = _labelled(action_leaves(agent.action_space), "action")
    for name, module in agent.named_modules():
        if isinstance(module, FFTstepEncoder):
            flat = _labelled(((key, agent.obs_space[key]) for key in module.flatten.keys), "obs")
            flat += ["reward", *actions]
            first = "layers.0" if len(module.mlp.layers) else "output"
            axes[f"{name}.mlp.{first}.weight"] = _Axis(1, flat + _features(module), is_input=True)
            for moment in ("mu", "nu"):
                axes[f"{name}.in_norm.{moment}"] = _Axis(0, flat[: len(module.in_norm.mu)])
        elif isinstance(module, TransitionEncoder):
            amounts = _labelled(((key, agent.obs_space[key]) for key in module.keys), "change")
            amounts.append("reward")
            axes[f"{name}.from_step.weight"] = _Axis(1, amounts + actions, is_input=True)
            for moment in ("mu", "nu"):
                axes[f"{name}.in_norm.{moment}"] = _Axis(0, amounts)
            axes[f"{name}.rescale.calibration"] = _Axis(1, amounts)
        elif isinstance(module, Actor):
            outputs = _by_gamma(_policy_outputs(agent, module), module.mlp.output.out_features)  # type: ignore[arg-type]
            for kind in ("weight", "bias"):
                axes[f"{name}.mlp.output.{kind}"] = _Axis(0, outputs)
        elif isinstance(module, EnsembleMLP) and module.extra_weight is not None:
            axes[f"{name}.extra_weight"] = _Axis(1, ["discount", *actions], is_input=True)
        elif isinstance(module, EnsembleMLP):
            last, width = len(module.weights) - 1, module.biases[-1].shape[-1]
            own = _policy_outputs(agent, agent.get_submodule("actor"))
            own = ["value"] * (width // len(agent.get_buffer("gammas")) - len(own)) + own
            for kind in ("weights", "biases"):
                axes[f"{name}.{kind}.{last}"] = _Axis(2, _by_gamma(own, width))
        elif hasattr(module, "vector_leaves"):  # a part of Dreamer's world model
            inputs, world = _labelled(module.vector_leaves.items(), "obs"), name.partition(".")[0]
            axes[f"{world}.encoder.vector_net.0.linear.weight"] = _Axis(1, inputs, is_input=True)
            axes[f"{world}.rssm.from_action.linear.weight"] = _Axis(1, actions, is_input=True)
            head = f"{world}.decoder.vector_net.{agent.size.layers}"  # type: ignore[union-attr]
            for kind in ("weight", "bias"):
                axes[f"{head}.{kind}"] = _Axis(0, inputs)
    return axes


def _entries(space: Any) -> Labels:
    """Label each number of a space's flat, one-hot form."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        spans = zip(*(bound.reshape(-1).tolist() for bound in category_bounds(space)), strict=True)
        return [(entry, value) for entry, span in enumerate(spans) for value in range(*span)]
    return list(itertools.product(*map(range, space.shape or (1,))))


def _labelled(leaves: Iterable[tuple[str, spaces.Space]], kind: str) -> Labels:
    return [(kind, key, entry) for key, leaf in leaves for entry in _entries(leaf)]


def _features(encoder: FFTstepEncoder) -> Labels:
    """Label the outputs of an encoder's feature extractors."""
    keys, extractors = getattr(encoder, "extracted_keys", ()), getattr(encoder, "extractors", ())
    pairs = zip(keys, extractors, strict=True)
    return [(key, index) for key, extractor in pairs for index in range(extractor.width)]


def _by_gamma(labels: Labels, width: int) -> Labels:
    return list(itertools.product(range(width // len(labels)), labels))


def _policy_outputs(agent: BaseAgent, actor: Any) -> Labels:
    """Label the outputs for one discount: a table's actions, or each part's parameters."""
    table = getattr(agent, "table", None)
    if table is not None:
        choices = [tuple(row) for row in table.chosen.tolist()]
        return [*choices, *range(actor.action_dim - len(choices))]
    labels: Labels = []
    for key, leaf in action_leaves(agent.action_space):
        for kind in ("mean", "spread") if isinstance(leaf, spaces.Box) else ("logit",):
            labels += _labelled([(key, leaf)], kind)
    return labels
