"""Stands in for CUDA graphs on the CPU: it records operators, and replays them into the same memory."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from ampdoctor.probe.torch.autocasting import own_autocast
from ampdoctor.probe.torch.tensors import ORDINARY

_WRITES_STATISTICS = ("native_batch_norm", "_native_batch_norm_legit")


def tree_leaves(tree):
    return tree_flatten(tree)[0]


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator._schema.is_mutable or operator.overloadpacket.__name__ in _WRITES_STATISTICS:
            self.overwritten += [(each, each.clone()) for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        result = operator(*args, **kwargs or {})
        if operator.overloadpacket.__name__.startswith("_fused_adam"):
            operator, args = _without_its_gradients(operator, *args), ()
        self.calls.append((operator, args, kwargs or {}, result))
        return result


def _without_its_gradients(update, weights, gradients, *states):
    """A real recording knows only where they lie."""
    places = [(each.untyped_storage(), each.storage_offset(), each.shape, each.stride()) for each in gradients]
    return lambda **options: update(weights, [torch.empty(0).set_(*place) for place in places], *states, **options)


class PretendRecorder:
    def __init__(self, device):
        pass

    suits = staticmethod(lambda device_type: True)
    rehearsing = refusing_to_wait = staticmethod(contextlib.nullcontext)

    def record(self, work):
        state = torch.get_rng_state()
        with _Recording() as recording:
            result = work()
        # A real capture runs no kernel.
        torch.set_rng_state(state)
        for tensor, before in reversed(recording.overwritten):
            if 0 not in tensor.stride():
                tensor.data.copy_(before)
        recording.overwritten.clear()

        def replay():
            with torch.no_grad(), own_autocast("cpu", None), torch.profiler.record_function("cudaGraphLaunch"):
                for operator, args, kwargs, recorded in recording.calls:
                    plain = [each.data if isinstance(each, torch.Tensor) else each for each in args]
                    for old, new in zip(tree_leaves(recorded), tree_leaves(operator(*plain, **kwargs)), strict=True):
                        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                            old.data.copy_(new)

        return replay, _unheld(result, recording.calls)


def _unheld(result, calls):
    """A real recording keeps no tensor alive, so new gradients get storage objects that the list of calls lacks."""
    if not isinstance(result, list):
        return result
    older, storages = set(), {}
    for _, args, _, made in calls:
        older |= set(map(_address, _tensors(args))) - set(storages)
        for each in _tensors(made):
            if _address(each) not in older and _address(each) not in storages:
                whole = torch.empty(0, dtype=torch.uint8).set_(each.untyped_storage())
                storages[_address(each)] = torch.from_dlpack(whole).untyped_storage()

    def moved(each):
        if not isinstance(each, torch.Tensor) or each.requires_grad or _address(each) not in storages:
            return each
        return each.new_empty(0).set_(storages[_address(each)], each.storage_offset(), each.shape, each.stride())

    return list(map(moved, result))


def _tensors(tree):
    return [each for each in tree_leaves(tree) if type(each) in ORDINARY and not each.is_sparse]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()
