"""A fast path is kept until a subclass or an instance replaces something that it would skip."""

import pytest
import torch

from amago_like.envs.exploration import EpsilonGreedy, works_on_whole_batches
from amago_like.loading import DiskTrajDataset
from amago_like.system.overrides import overrides
from tests.support import same_weights


class Parent:
    def step(self): ...

    def reset(self): ...


def test_it_names_what_a_subclass_or_an_instance_has_replaced():
    empty, stepping = type("Empty", (Parent,), {}), type("Own", (Parent,), {"step": lambda _: 1})
    assert overrides(empty, Parent) == overrides(empty(), Parent, "step", "reset") == []
    assert overrides(stepping, Parent) == overrides(stepping(), Parent, "step", "reset") == ["step"]
    patched = empty()
    patched.reset = print
    assert overrides(patched, Parent) == overrides(patched, Parent, "step", "reset") == ["reset"]


def test_an_empty_subclass_of_an_exploration_wrapper_gives_its_parents_run(experiment):
    kinds = EpsilonGreedy, type("Empty", (EpsilonGreedy,), {})
    runs = [experiment(exploration_wrapper_type=kind, val_interval=None) for kind in kinds]
    for run in runs:
        run.learn()
    assert same_weights(*(run.policy.state_dict() for run in runs))


@pytest.mark.parametrize("method", ["__init__", "current_eps"])
def test_an_exploration_wrapper_with_code_of_its_own_gets_an_instance_for_each_env(method):
    assert not works_on_whole_batches(type("Own", (EpsilonGreedy,), {method: lambda *_: None}))


@pytest.mark.parametrize(
    ("body", "mirrored"), [({}, True), ({"sample_batch": lambda *_: 0}, False)]
)
def test_only_an_unchanged_replay_is_gathered_on_the_device(experiment, tmp_path, body, mirrored):
    run = experiment(dataset=type("Mine", (DiskTrajDataset,), body)(tmp_path, "data"))
    assert run.data.gather_on(torch.device("cpu"), 10**6) == mirrored
