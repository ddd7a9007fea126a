"""Runs the CPU's kernels on tensors that are labelled as the card's."""

import torch

from tests.simulated_cuda.shim import set_label


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def label(tensors, on_card):
    for tensor in tensors:
        set_label(tensor._cdata, on_card)


def compute(operator, args, kwargs, on_card):
    """Call an operator while the tensors `on_card` pass for the CPU's."""
    label(on_card, False)
    try:
        # Autograd and autocast have had their turn, before the call came down to the card.
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
            return operator(*args, **kwargs)
    finally:
        label(on_card, True)


def uncounted(function, *tensors):
    """Apply a function to tensors of the card, unseen by its counts and by a capture."""
    result = compute(function, tensors, {}, tensors)
    label([result], True)
    return result
