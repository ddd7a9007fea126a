"""Starts an agent from the weights of one whose inputs or outputs were others, matched by name."""

import itertools
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from gymnasium import spaces
from torch import Tensor

from amago_like.agent import BaseAgent
from amago_like.agent.blueprint import Blueprint
from amago_like.engine.checkpoints.reading import CheckpointReader, as_on_main
from amago_like.engine.run.folder import RunFolder
from amago_like.errors import ConfigError, warn
from amago_like.nets.actor_critic import Actor
from amago_like.nets.layers.calibration import InputRescale
from amago_like.nets.layers.ensemble import EnsembleMLP
from amago_like.nets.tstep_encoders import FFTstepEncoder
from amago_like.spaces import ObservationCodec
from amago_like.spaces.description import same_space
from amago_like.spaces.observations import category_bounds

if TYPE_CHECKING:
    from amago_like.experiment import Experiment

__all__: list[str] = []

Labels = list[Hashable]
# By a tensor's name: an axis, what each place on it stands for, and whether new ones start at 0.
Axes = dict[str, tuple[int, Labels, bool]]


def start_from(run: "Experiment", source: RunFolder) -> None:
    path, theirs = run.ranks.on_main(source.weights_to_adopt), None
    # Without a description, the weights must fit as they are.
    with suppress(ConfigError), as_on_main(source, run.ranks) as copy:
        theirs = Blueprint.read(file) if (file := copy.description) else None
    if theirs is not None:
        _carry_over_logs(theirs, run, source)
    if theirs is None or not (differences := list(_differences(theirs, run.blueprint))):
        return run.load_checkpoint_from_path(path, False)
    with torch.random.fork_rng(devices=[]):
        old = theirs.build()
    old.load_state_dict(CheckpointReader(run.folder, run.ranks).weights_at(path))
    if fresh := transplant(old, run.policy):
        differences.append(f"these weights do not fit, and start afresh: {', '.join(fresh)}")
    if run.ranks.is_main:
        warn(f"This env differs from that of {source.path}:\n  " + "\n  ".join(differences))
    run.policy.on_checkpoint_loaded(is_resume=False)


def _carry_over_logs(theirs: Blueprint, run: "Experiment", source: RunFolder) -> None:
    """A policy that knows only logs must not have its actions stretched or renumbered."""
    ours = run.blueprint
    if not ours.bounds_from_logs:
        theirs.labels.require_order(source.path)
    has_box = any(isinstance(part, spaces.Box) for _, part in _parts(theirs.action_space))
    if same_space(theirs.action_space, ours.action_space):
        ours.labels = ours.labels if ours.labels.to_json() else theirs.labels
    elif has_box and theirs.bounds_from_logs and not ours.bounds_from_logs:
        raise ConfigError(
            f"{source.path} acts in its logs' {theirs.action_space}, and the env in "
            f"{ours.action_space}. Train it with both --data and --env, to give it the env's "
            "bounds, and start from that run."
        )


def _parts(space: spaces.Space, path: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of an action space, in the order of its outputs."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _parts(child, f"{path}/{key}".lstrip("/"))
    else:
        yield path or "action", space


def _differences(theirs: Blueprint, ours: Blueprint) -> Iterator[str]:
    old, new = (dict(ObservationCodec(one.observation_space).space) for one in (theirs, ours))
    yield from (f"the observation '{key}' is new" for key in new if key not in old)
    yield from (f"the observation '{key}' is gone" for key in old if key not in new)
    for key in (key for key in new if key in old and _entries(old[key]) != _entries(new[key])):
        yield f"the observation '{key}' was {old[key]}, and is {new[key]}; entries go by position"
    old, new = (dict(_parts(one.action_space)) for one in (theirs, ours))
    yield from (f"the action '{key}' is new" for key in new if key not in old)
    yield from (f"the action '{key}' is gone" for key in old if key not in new)
    for key in (key for key in new if key in old and not same_space(old[key], new[key])):
        stretched = isinstance(new[key], spaces.Box) and new[key].shape == old[key].shape
        effect = ", so the policy's actions are stretched to the new bounds" * stretched
        yield f"the action '{key}' was {old[key]}, and is {new[key]}{effect}"
    if old.keys() == new.keys() and list(old) != list(new):
        yield "the actions are in another order"


def _entries(space: Any) -> Labels:
    """What each number of its flat, one-hot form stands for."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        spans = zip(*(bound.reshape(-1).tolist() for bound in category_bounds(space)), strict=True)
        return [(entry, value) for entry, span in enumerate(spans) for value in range(*span)]
    return list(itertools.product(*map(range, space.shape or (1,))))


def _labelled(leaves: Any, kind: str) -> Labels:
    return [(kind, key, entry) for key, leaf in leaves for entry in _entries(leaf)]


def _by_gamma(labels: Labels, width: int) -> Labels:
    return list(itertools.product(range(width // len(labels)), labels))


def _axes(agent: BaseAgent) -> Axes:
    """Of the built-in networks. Any other tensor is taken whole, or not at all."""
    axes: Axes = {}
    actions = _labelled(_parts(agent.action_space), "action")
    for name, module in agent.named_modules():
        if isinstance(module, FFTstepEncoder):
            flat = _labelled(((key, agent.obs_space[key]) for key in module.flatten.keys), "obs")
            flat += ["reward", *actions]
            extractors = zip(
                getattr(module, "extracted_keys", ()),
                getattr(module, "extractors", ()),
                strict=True,
            )
            features: Labels = [
                (key, index) for key, one in extractors for index in range(one.width)
            ]
            first = "layers.0" if len(module.mlp.layers) else "output"
            axes[f"{name}.mlp.{first}.weight"] = 1, flat + features, True
            scaled = 0, flat[: len(module.in_norm.mu)], False
            axes |= {f"{name}.in_norm.{moment}": scaled for moment in ("mu", "nu")}
        elif isinstance(module, Actor):
            outputs = _by_gamma(_policy_outputs(agent, module), module.mlp.output.out_features)  # type: ignore[arg-type]
            axes |= {
                f"{name}.mlp.output.{kind}": (0, outputs, False) for kind in ("weight", "bias")
            }
        elif isinstance(module, EnsembleMLP) and module.extra_weight is not None:
            axes[f"{name}.extra_weight"] = 1, ["discount", *actions], True
        elif isinstance(module, EnsembleMLP):
            last, width = len(module.weights) - 1, module.biases[-1].shape[-1]
            own = _policy_outputs(agent, agent.get_submodule("actor"))
            own = ["value"] * (width // len(agent.get_buffer("gammas")) - len(own)) + own
            values = 2, _by_gamma(own, width), False
            axes |= {f"{name}.{kind}.{last}": values for kind in ("weights", "biases")}
        elif hasattr(module, "vector_leaves"):  # Dreamer's
            inputs, world = _labelled(module.vector_leaves.items(), "obs"), name.partition(".")[0]
            axes[f"{world}.encoder.vector_net.0.linear.weight"] = 1, inputs, True
            head = f"{world}.decoder.vector_net.{agent.size.layers}"  # type: ignore[union-attr]
            axes |= {f"{head}.{kind}": (0, inputs, False) for kind in ("weight", "bias")}
            axes[f"{world}.rssm.from_action.linear.weight"] = 1, actions, True
    return axes


def _policy_outputs(agent: BaseAgent, actor: Any) -> Labels:
    """For one discount: a table's actions, or each part's logits, or its means and then spreads."""
    if (table := getattr(agent, "table", None)) is not None:
        choices = [tuple(row) for row in table.chosen.tolist()]
        return [*choices, *range(actor.action_dim - len(choices))]
    return [
        (kind, key, entry)
        for key, leaf in _parts(agent.action_space)
        for kind in range(1 + isinstance(leaf, spaces.Box))
        for entry in _entries(leaf)
    ]


def _by_key(agent: BaseAgent) -> dict[str, str]:
    """The modules that are listed by position, though each belongs to an observation key."""
    names: dict[str, str] = {}
    for name, module in agent.named_modules():
        for listing, keys in (
            ("converters", "keys"),
            ("extractors", "extracted_keys"),
            ("rescalers", "boxes"),
        ):
            if hasattr(module, listing) and isinstance(own := getattr(module, keys, None), list):
                names |= {
                    f"{name}.{listing}.{i}.": f"{name}.{listing}[{key}]."
                    for i, key in enumerate(own)
                }
    return names


def _renamed(name: str, prefixes: dict[str, str]) -> str:
    return next(
        (new + name[len(old) :] for old, new in prefixes.items() if name.startswith(old)), name
    )


@torch.no_grad()
def transplant(old: BaseAgent, new: BaseAgent) -> list[str]:
    """Returns the names of the weights that are left as they were.

    A new input starts with no weight, so the policy acts as it did until it learns to use it.
    """
    old_names, new_names, old_axes, new_axes = _by_key(old), _by_key(new), _axes(old), _axes(new)
    tensors = [dict(one.named_parameters()) | dict(one.named_buffers()) for one in (old, new)]
    saved = {_renamed(name, old_names): tensor for name, tensor in tensors[0].items()}
    kept, fresh = (
        {*new.state_dict(), *(name for name in tensors[1] if name.endswith("calibration"))},
        [],
    )
    for name, tensor in tensors[1].items():
        if name not in kept:
            continue
        source = saved.get(_renamed(name, new_names))
        if source is not None and name in old_axes and name in new_axes:
            fits = _copy_by_label(source, old_axes[name][1], tensor, *new_axes[name])
        elif fits := source is not None and source.shape == tensor.shape:
            tensor.copy_(source)
        owner = new.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, InputRescale):
            owner.adopt(None if source is None else source.to(tensor.device))
        elif name.endswith("in_norm.mu") and fits:
            owner.unseen = torch.tensor([x not in old_axes[name][1] for x in new_axes[name][1]])
        elif not fits:
            fresh.append(name)
    return fresh


def _copy_by_label(
    source: Tensor, theirs: Labels, target: Tensor, axis: int, ours: Labels, starts_at_zero: bool
) -> bool:
    source, target = source.movedim(axis, 0), target.movedim(axis, 0)
    if source.shape[1:] != target.shape[1:] or (len(source), len(target)) != (
        len(theirs),
        len(ours),
    ):
        return False
    places = {label: place for place, label in enumerate(theirs)}
    rows = [row for row, label in enumerate(ours) if label in places]
    if starts_at_zero:
        target.zero_()
    target[rows] = source[[places[ours[row]] for row in rows]].to(target)
    return True
