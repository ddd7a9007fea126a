"""Starts a run from the weights of another, whose env may have had other spaces."""

from contextlib import suppress
from pathlib import Path

import torch
from gymnasium import spaces

from amago_like.agent import BaseAgent
from amago_like.agent.blueprint import Blueprint
from amago_like.agent.transplant import action_leaves, describe_differences, transplant
from amago_like.engine.checkpoints.reading import CheckpointReader, as_on_main
from amago_like.engine.run.folder import RunFolder
from amago_like.engine.run.setup import RunSetup
from amago_like.errors import ConfigError, warn
from amago_like.spaces.description import same_space


def start_from(run: RunSetup, agent: BaseAgent, ours: Blueprint, source: RunFolder) -> Path | None:
    """Transplant weights from other spaces. Return the path of any that need only be loaded."""
    path, theirs = run.ranks.on_main(source.weights_to_adopt), None
    # Without a description, the weights must fit as they are.
    with suppress(ConfigError), as_on_main(source, run.ranks) as copy:
        theirs = Blueprint.read(file) if (file := copy.description) else None
    if theirs is not None:
        _carry_over_logs(theirs, ours, source)
    differences = [] if theirs is None else list(describe_differences(theirs, ours))
    if theirs is None or not differences:
        return path
    with torch.random.fork_rng(devices=[]):
        old = theirs.build()
    old.load_state_dict(CheckpointReader(run.folder, run.ranks).weights_at(path))
    fresh = transplant(old, agent)
    if fresh:
        differences.append(f"these weights do not fit, and start afresh: {', '.join(fresh)}")
    if run.ranks.is_main:
        warn(f"This env differs from that of {source.path}:\n  " + "\n  ".join(differences))
    agent.on_checkpoint_loaded(is_resume=False)
    return None


def _carry_over_logs(theirs: Blueprint, ours: Blueprint, source: RunFolder) -> None:
    """A policy that knows only logs must not have its actions stretched or renumbered."""
    if not ours.bounds_from_logs:
        theirs.labels.require_order(source.path)
    has_box = any(isinstance(part, spaces.Box) for _, part in action_leaves(theirs.action_space))
    if same_space(theirs.action_space, ours.action_space):
        ours.labels = ours.labels if ours.labels.to_json() else theirs.labels
    elif has_box and theirs.bounds_from_logs and not ours.bounds_from_logs:
        raise ConfigError(
            f"{source.path} acts in its logs' {theirs.action_space}, and the env in "
            f"{ours.action_space}. Train it with both --data and --env, to give it the env's "
            "bounds, and start from that run."
        )
