"""Replaces the functions of `torch.cuda` that would ask a driver."""

import functools
import os
from types import SimpleNamespace

import torch
import torch._dynamo.trace_rules
import torch.distributed as dist

from tests.simulated_cuda import graphs
from tests.simulated_cuda.card import card

PROPERTIES = SimpleNamespace(
    name="simulated card", total_memory=24 << 30, major=9, minor=0, multi_processor_count=16
)


def _returning(value):
    return lambda *args, **kwargs: value


def _device_count():
    """Return the number of visible devices. They are all the one card."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    return len(listed.split(",")) if listed else 0


def _pin_memory(tensor):
    if not tensor.is_cpu:
        raise RuntimeError("only dense CPU tensors can be pinned")
    return tensor.clone()


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _move_storage(storage, *, device, non_blocking=False):
    return _bytes_of(storage).to(device, non_blocking=non_blocking).untyped_storage()


def _join_with_gloo(join, backend=None, **options):
    return join("gloo", **options)


def replace_cuda_api():
    torch._dynamo.trace_rules.get_torch_obj_rule_map()  # it lists the real functions, just once
    ignored = ("manual_seed", "manual_seed_all", "set_rng_state", "set_device", "empty_cache")
    first_device = ("current_device", "_exchange_device", "_maybe_exchange_device")
    vars(torch.cuda).update(
        dict.fromkeys(ignored, _returning(None)) | dict.fromkeys(first_device, _returning(0)),
        _lazy_init=card.start,
        is_initialized=lambda: card.started_in == os.getpid(),
        is_available=lambda: _device_count() > 0,
        device_count=_device_count,
        get_device_properties=_returning(PROPERTIES),
        get_device_name=_returning(PROPERTIES.name),
        is_bf16_supported=lambda including_emulation=True: (
            including_emulation or PROPERTIES.major >= 8
        ),
        max_memory_allocated=_returning(1 << 20),
        get_rng_state=lambda *_: torch.zeros(1),
        synchronize=lambda *_: card.wait(),
        get_sync_debug_mode=lambda: card.sync_debug_mode,
        set_sync_debug_mode=functools.partial(setattr, card, "sync_debug_mode"),
        is_current_stream_capturing=lambda: card.capture is not None,
        CUDAGraph=graphs.Graph,
        graph=graphs.capturing,
    )
    torch.Tensor.pin_memory = _pin_memory
    # Torch copies storages in C++, with no kernel that could be replaced.
    torch.UntypedStorage.to = _move_storage
    torch.UntypedStorage.clone = lambda storage: _bytes_of(storage).clone().untyped_storage()
    dist.init_process_group = functools.partial(_join_with_gloo, dist.init_process_group)
    dist.Logger.set_runtime_stats_and_log = _returning(None)  # DDP would time it by CUDA's events
    torch.autograd.set_multithreading_enabled(False)  # or backward passes would get a thread
