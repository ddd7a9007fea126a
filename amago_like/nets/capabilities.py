"""What a module declares about itself, so that it can be given a faster path.

    class MyEncoder(TstepEncoder):
        packs = pure = fixed_shapes = True

A declaration covers the class's methods and the plain layers that its constructor builds. Parts
that can be swapped (encoders, CNNs, attention, heads) are `Capable`, and declare for themselves.
A subclass inherits a declaration until it overrides a method or adds a layer. A module with
hooks does not pack, since the packed path would skip them.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, get_args

from torch import nn

from amago_like.system.overrides import overrides

__all__ = ["declares"]

Capability = Literal["packs", "fixed_shapes", "carries_state", "pure"]

# Overriding one of these keeps a capability. Any other method may run in a forward pass.
_HARMLESS_TO = {"packs": {"init_hidden_state", "reset_state", "reset_hidden_state", "reach"}}
_TORCH_LAYERS = {layer for layer in vars(nn).values() if isinstance(layer, type)} - {nn.Module}


class Capable(nn.Module):
    """A module that may declare capabilities. Read them with `declares`, which checks subclasses.

    Attributes:
        packs: An encoder can be given a batch's real timesteps only, without the padding.
        fixed_shapes: Acting has no data-dependent shape, branch or host read, so it can be
            captured as a graph.
        carries_state: The recurrent state is one tensor, (layers, N, ...), that can be stored
            and resumed from.
        pure: Every parameter gets a gradient, no input is modified, and no tensor is kept.
    """

    packs = fixed_shapes = carries_state = pure = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if declared := [name for name in get_args(Capability) if vars(cls).get(name)]:
            cls.__init__ = _recording_layers(cls.__init__, declared)  # type: ignore[method-assign]


def _recording_layers(init: Callable[..., None], declared: list[str]) -> Callable[..., None]:
    @functools.wraps(init)
    def record(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        vars(self).setdefault("_declared_layers", {}).update(dict.fromkeys(declared, _layers(self)))

    return record


def _layers(module: nn.Module) -> dict[str, type]:
    """The type of each submodule and trainable parameter, by its path."""
    modules = module.named_modules(remove_duplicate=False)
    parameters = module.named_parameters(remove_duplicate=False)
    trainable = {path: type(one) for path, one in parameters if one.requires_grad}
    return {path: type(one) for path, one in modules if path} | trainable


def has_hooks(module: nn.Module) -> bool:
    """Then it must be called, as opposed to taking a shortcut past `forward`."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def declares(module: nn.Module, name: Capability) -> bool:
    """Whether this module's class, or a parent that it leaves unchanged, declares `name`.

    The layers that `torch.nn` exports count as `pure`, with `fixed_shapes`.
    """
    if name not in get_args(Capability):
        raise ValueError(f"'{name}' is not a capability. Choose from {get_args(Capability)}.")
    return _lack(module, name, thorough=False) is None


def why_not(root: nn.Module, name: Capability) -> str | None:
    """Which part of a network lacks a capability, and why. None if all of them have it."""
    for path, module in root.named_modules():
        answers_for_itself = module is root or isinstance(module, Capable) or hasattr(module, name)
        if answers_for_itself and (lack := _lack(module, name, thorough=True)):
            return f"{type(module).__name__}{f' ({path})' if path else ''} {lack}"
    return None


def _lack(module: nn.Module, name: Capability, thorough: bool) -> str | None:
    """Unless `thorough`, the layers are compared only if a subclass has its own constructor."""
    cls: type = type(module)
    if cls in _TORCH_LAYERS and name in ("pure", "fixed_shapes"):
        return None
    if getattr(module, name, False) is not True:
        return f"does not declare `{name}`"
    if name == "packs" and has_hooks(module):
        return "has hooks"
    declarer = next((parent for parent in cls.__mro__ if name in vars(parent)), cls)
    changes = [
        f"overrides `{method}`"
        for method in overrides(cls, declarer)
        if method not in _HARMLESS_TO.get(name, ())
    ]
    built = vars(module).get("_declared_layers", {}).get(name)
    inherits_init = cls.__init__ is declarer.__init__  # type: ignore[misc]
    if built is None:
        changes += [] if inherits_init else ["overrides `__init__`"]
    elif thorough or not inherits_init:
        layers = _layers(module).items()
        changes += [f"adds `{path}`" for path, kind in layers if built.get(path) is not kind]
    return f"{changes[0]} without declaring `{name}` again" if changes else None
