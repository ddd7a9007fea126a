"""Gives each of torch's operators a CUDA kernel, which checks, counts and then runs on the CPU."""

import functools
import warnings

import torch

from tests.simulated_cuda.card import card
from tests.simulated_cuda.host import compute, label, tensors_in

# The host needs the results of these, or the sizes of their results.
WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"),
}
COPYING, INDEXING = {"copy_", "_foreach_copy_"}, {"index", "_index_put_impl_"}
FILLING = {"fill_", "masked_fill_", "index_fill_", "_index_put_impl_"}
# These have no kernel for the CPU alone, but must still be seen as one launch.
SHARED = {"copy_", "convolution", "convolution_backward"}
_libraries = []  # torch forgets the kernels of a library that is collected


class Kernel:
    def __init__(self, operator):
        self.operator, self.name = operator, operator._schema.name.removeprefix("aten::")
        parameters = operator._schema.arguments
        self.outputs = [
            (place, one.name)
            for place, one in enumerate(parameters)
            if one.alias_info and one.alias_info.is_write
        ]
        self.is_free = operator.is_view or self.name.startswith(("empty", "resize_"))
        takes_two = len(parameters) > 1 and str(parameters[1].type) == "Tensor"
        self.needs_tensors = takes_two and not torch._C._should_allow_numbers_as_tensors(self.name)

    @functools.cached_property
    def takes_host_scalars(self):
        packet = self.operator.overloadpacket
        tags = {tag for name in packet.overloads() for tag in getattr(packet, name).tags}
        return torch.Tag.pointwise in tags or self.name in FILLING or "_foreach" in self.name

    def __call__(self, *args, **kwargs):
        card.start()
        if self.needs_tensors and len(args) > 1 and isinstance(args[1], int | float):
            # Torch had made a tensor of this number, and has turned it back for Python.
            number = torch.tensor(args[1], dtype=torch.result_type(*args[:2]))
            args = (args[0], number, *args[2:])
        tensors = tensors_in([*args, *kwargs.values()])
        on_card = [one for one in tensors if one.is_cuda]
        written = tensors_in(args[i] if i < len(args) else kwargs.get(k) for i, k in self.outputs)
        self._check_and_count(args, kwargs, [one for one in tensors if one.is_cpu], written)
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        capture = None if self.is_free else card.capture
        if capture is not None:
            capture.remember(written)
        result = compute(self.operator, args, kwargs, on_card)
        made = [] if self.outputs else tensors_in([result])
        label(made, True)
        if capture is not None:
            capture.add(self.operator, args, kwargs, made)
        return result

    def _check_and_count(self, args, kwargs, on_host, written):
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if self.name in COPYING and on_host:
            blocks = not (len(args) > 2 and args[2])
            for target, source in zip(tensors_in(args[:1]), tensors_in(args[1:2]), strict=True):
                if target.is_cuda != source.is_cuda and target.numel():
                    card.transfer("upload" if target.is_cuda else "download", blocks)
            return
        indices = tensors_in(args[1:2]) if self.name in INDEXING else []
        is_mask = any(index.dtype == torch.bool for index in indices)
        for tensor in on_host:
            if _is_among(tensor, indices) or (indices and not is_mask and not tensor.ndim):
                card.transfer("upload", blocks=True)
            elif tensor.ndim or _is_among(tensor, written) or not self.takes_host_scalars:
                raise RuntimeError(f"Expected all tensors to be on the same device: {self.name}")
        checks_deviations = self.name == "normal" and isinstance(args[1], torch.Tensor)
        if self.name in WAITING or is_mask or checks_deviations:
            card.wait()
        elif not self.is_free:
            card.counts["launch"] += 1


def _is_among(tensor, tensors):
    return any(tensor is one for one in tensors)


def _operators():
    """Yield the operators that come down to a device, and are not made of other ones."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if space != "aten" or has_kernel(full_name, "CompositeImplicitAutograd"):
            continue
        is_foreach = name.startswith("_foreach") and not overload.endswith("out")
        if has_kernel(full_name, "CPU") or is_foreach or rest in SHARED:
            yield getattr(getattr(torch.ops.aten, name), overload or "default")


def _gru_cell(from_input, from_state, state, input_bias=None, state_bias=None):
    if input_bias is not None:
        from_input, from_state = from_input + input_bias, from_state + state_bias
    reset, update, _ = (from_input + from_state).sigmoid().chunk(3, dim=1)
    candidate = (from_input.chunk(3, dim=1)[2] + reset * from_state.chunk(3, dim=1)[2]).tanh()
    return (1 - update) * candidate + update * state, state.new_empty(0)


def _lstm_cell(from_input, from_state, cell, input_bias=None, state_bias=None):
    gates = from_input + from_state
    if input_bias is not None:
        gates = gates + input_bias + state_bias
    write, keep, candidate, read = gates.chunk(4, dim=1)
    cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _collective(operator, *args):
    """Run a collective with gloo, and finish it before its tensors go back to the card."""

    def finished(*args):
        result = operator(*args)
        work = result[-1] if isinstance(result, tuple) else result
        torch.distributed.Work.unbox(work).wait()
        return result

    card.forbid_in_capture("call the other ranks")
    return compute(finished, args, {}, [one for one in tensors_in(args) if one.is_cuda])


def register():
    aten, c10d = (torch.library.Library(space, "IMPL") for space in ("aten", "c10d"))
    _libraries.extend([aten, c10d])
    on_cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of each kernel that is replaced
        for operator in _operators():
            kernel = Kernel(operator)
            if kernel.name in ("set_", "is_set_to"):  # which compare the devices of storages
                kernel = functools.partial(operator.redispatch, on_cpu)
            aten.impl(operator, kernel, "CUDA")
        for key in ("CUDA", "AutogradCUDA"):  # without cuDNN, torch's RNNs call these on a GPU
            aten.impl("_thnn_fused_gru_cell", _gru_cell, key)
            aten.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        for name in ("allreduce_", "broadcast_", "allgather_", "barrier"):
            operator = getattr(torch.ops.c10d, name).default
            c10d.impl(operator, functools.partial(_collective, operator), "CUDA")
