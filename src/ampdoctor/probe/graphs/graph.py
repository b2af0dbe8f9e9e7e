"""Records one call of a model, and its backward pass, as CUDA graphs.

`torch.cuda.make_graphed_callables` cannot do this inside a live loop: the last step's autograd graph ties the
parameters to the default stream, and its outputs and gradients are overwritten by the next replay.
"""

from __future__ import annotations

import random
import sys
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from .. import private
from ..patching import Function, Patches
from ..snapshots import restored
from ..tensors import laid_out_as
from . import Refused

if TYPE_CHECKING:
    from ..job import Job

_OUTPUT_CONSTANTS = (type(None), bool, int, float, str)


class Graph:
    def __init__(self, model: torch.nn.Module, run: Function, leaves: list[Any], used: list[int], job: Job) -> None:
        if any(isinstance(part, torch.nn.RNNBase) and part.training and part.dropout for part in model.modules()):
            raise Refused("cuDNN keeps the dropout state of a recurrent layer where a replay could lose it")
        self._used, self._job = used, job
        self._tensors = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self._inputs = [_static_copy(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        self._weights = [weight for weight in model.parameters() if weight.requires_grad] if used else []
        self._pending: weakref.ref[Any] | None = None
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with _aliased(model, self._weights) as aliases:
            sources = [*(self._inputs[index] for index in self._tensors), *aliases]
            self._rehearse(model, run, sources)
            self._capture(run, sources)

    @property
    def awaits_backward(self) -> bool:
        return self._pending is not None and self._pending() is not None

    def replay(self, leaves: list[Any]) -> Any:
        tensors = [leaves[index] for index in self._tensors]
        results = iter(_apply_replay(self, *tensors, *self._weights) if self._used else self.run_forward(tensors))
        outputs = [next(results) if isinstance(leaf, torch.Tensor) else leaf for leaf in self._outputs]
        return private.unflatten(outputs, self._output_structure)

    def run_forward(self, tensors: Any) -> tuple[torch.Tensor, ...]:
        with torch.no_grad():
            for index, tensor in zip(self._tensors, tensors):
                self._inputs[index].copy_(tensor)
            # A gradient that the script still holds, as in accumulation, lies in memory that a replay reuses.
            for weight, static in zip(self._weights, self._gradients[len(self._tensors) :]):
                if weight.grad is not None and static is not None and weight.grad.data_ptr() == static.data_ptr():
                    weight.grad = weight.grad.clone()
            self._forward.replay()
            return tuple(leaf.clone() for leaf in self._outputs if isinstance(leaf, torch.Tensor))

    def await_backward(self, context: Any) -> None:
        self._pending = weakref.ref(context)

    def run_backward(self, context: Any, cotangents: Any) -> tuple[torch.Tensor | None, ...]:
        if self._pending is None or self._pending() is not context or torch.is_grad_enabled():
            raise RuntimeError(
                "ampdoctor's cuda-graphs remedy allows one backward pass for each call, without create_graph. "
                "Remove it from the recipe."
            )
        self._pending = None
        positions = [index for index, leaf in enumerate(self._outputs) if isinstance(leaf, torch.Tensor)]
        for index, cotangent in zip(positions, cotangents):
            if index in self._cotangents:
                self._cotangents[index].zero_() if cotangent is None else self._cotangents[index].copy_(cotangent)
            elif cotangent is not None:
                raise RuntimeError(
                    "The loss now uses another output of the model. Remove cuda-graphs from ampdoctor's recipe."
                )
        self._backward.replay()
        inputs = len(self._tensors)
        return tuple(
            [None if g is None else g.clone() if at < inputs else g.detach() for at, g in enumerate(self._gradients)]
        )

    def _differentiate(
        self, outputs: list[Any], cotangents: list[torch.Tensor], sources: list[torch.Tensor]
    ) -> list[Any]:
        wanted = [source for source in sources if source.requires_grad]
        with self._job.autocasting.imposed("cuda", None):
            found = iter(
                torch.autograd.grad([outputs[index] for index in self._used], wanted, cotangents, allow_unused=True)
            )
        gradients = [next(found) if source.requires_grad else None for source in sources]
        # In the weight's own layout, autograd takes a gradient over without copying it.
        return [g if g is None or g.is_sparse else laid_out_as(source, g) for g, source in zip(gradients, sources)]

    def _rehearse(self, model: torch.nn.Module, run: Function, sources: list[torch.Tensor]) -> None:
        """Runs once on a side stream, as capture needs, and refuses what a replay would get wrong."""
        torch.cuda.synchronize()
        stream = self._stream = torch.cuda.Stream()
        with restored(model, "cuda"):
            before = _host_random_state()
            try:
                with torch.cuda.stream(stream), _raising_on_sync():
                    outputs, _ = private.flatten(run(self._inputs))
                    if _learns_elsewhere([outputs[index] for index in self._used], sources):
                        raise Refused("the model uses a tensor that learns and is none of its parameters or arguments")
                    if self._used:
                        self._differentiate(
                            outputs, [torch.zeros_like(outputs[index]) for index in self._used], sources
                        )
            except RuntimeError as error:
                raise Refused(f"the model cannot be recorded: {str(error).splitlines()[0]}") from error
            finally:
                torch.cuda.synchronize()
            if _host_random_state() != before:
                raise Refused("the model draws random numbers on the host, which a replay would freeze")
        for leaf in outputs:
            if not (leaf.is_cuda if isinstance(leaf, torch.Tensor) else isinstance(leaf, _OUTPUT_CONSTANTS)):
                raise Refused(f"the model returns a {type(leaf).__name__}, which a replay cannot renew")
        if not self._used and any(getattr(leaf, "requires_grad", False) for leaf in outputs) and self._job.trains:
            raise Refused("no backward pass followed the model's first calls")

    def _capture(self, run: Function, sources: list[torch.Tensor]) -> None:
        with _capturing(self._forward, self._stream, None):
            outputs, self._output_structure = private.flatten(run(self._inputs))
        self._cotangents = {index: torch.zeros_like(outputs[index]) for index in self._used}
        self._gradients: list[Any] = []
        if self._used:
            with _capturing(self._backward, self._stream, self._forward.pool()):
                self._gradients = self._differentiate(outputs, list(self._cotangents.values()), sources)
        self._outputs = [leaf.detach() if isinstance(leaf, torch.Tensor) else leaf for leaf in outputs]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graph: Graph, *tensors: torch.Tensor) -> Any:
        context.graph = graph
        context.set_materialize_grads(False)
        graph.await_backward(context)
        return graph.run_forward(tensors)

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor | None) -> Any:
        return (None, *context.graph.run_backward(context, cotangents))


_apply_replay = private.direct_apply(_Replay)


def _learns_elsewhere(outputs: list[torch.Tensor], sources: list[torch.Tensor]) -> bool:
    known, seen = set(map(id, sources)), set()
    nodes = [output.grad_fn for output in outputs]
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable") and id(node.variable) not in known:
            return True
        nodes += [earlier for earlier, _ in node.next_functions]
    return False


def _static_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _host_random_state() -> Any:
    numpy = sys.modules.get("numpy.random")
    numpy_state = numpy.get_state() if numpy else None
    return random.getstate(), torch.get_rng_state().tolist(), numpy_state and (numpy_state[1].tobytes(), numpy_state[2])


def _capturing(graph: Any, stream: Any, pool: Any) -> Any:
    try:
        # Other threads, such as a loader's pinning thread, may use CUDA meanwhile.
        return torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local")
    except TypeError:  # torch 2.0
        return torch.cuda.graph(graph, pool=pool, stream=stream)


@contextmanager
def _raising_on_sync() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
    with Patches() as patches:
        patches.callback(torch.cuda.set_sync_debug_mode, before)
        # Libraries leave out their own synchronising checks during a capture.
        patches.set(torch.cuda, "is_current_stream_capturing", lambda: True)
        yield


@contextmanager
def _aliased(model: torch.nn.Module, weights: list[torch.nn.Parameter]) -> Iterator[list[torch.nn.Parameter]]:
    """Swaps in new leaves over the same storage, which no earlier autograd graph knows."""
    aliases = {id(weight): torch.nn.Parameter(weight.detach()) for weight in weights}
    with Patches() as patches:
        for part in model.modules():
            if isinstance(part, torch.nn.RNNBase):
                private.keep_flat_weights(part, patches)
            for name, weight in list(part.named_parameters(recurse=False, remove_duplicate=False)):
                if id(weight) in aliases:
                    private.swap_parameter(part, name, aliases[id(weight)])
                    patches.callback(private.swap_parameter, part, name, weight)
        yield list(aliases.values())
