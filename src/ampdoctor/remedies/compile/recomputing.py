"""Decides which of a network's intermediate values the compiler writes to memory, and which it computes again.

Inductor goes by the number of tensors that a value reads. To it, a batch norm's four per-channel vectors cost as much
as four feature maps. So it stores values that are cheaper to compute again, and recomputes sums that it should store.
"""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch.nn import functional

from ...probe.core.patching import Function, Patches
from .forms.nodes import learning_images

# With more reads than this, a value that is used again is stored. Unlike our counting, it is in the cache's key.
_OPTION, _MOST_READS = "realize_reads_threshold", 2


def options_for(graph: torch.fx.GraphModule) -> dict[str, Any]:
    norms = (node for node in graph.graph.nodes if node.target is functional.batch_norm)
    return {_OPTION: _MOST_READS} if any(learning_images(node) is not None for node in norms) else {}


def count_reads_by_size(undo: Patches) -> None:
    """In the graphs that are compiled with those options."""
    ir = importlib.import_module("torch._inductor.ir")

    def num_reads(count: Function, box: Any) -> Any:
        is_ours = getattr(ir.config, _OPTION) == _MOST_READS and isinstance(box.data, ir.Pointwise)
        sizes = [box.data.get_numel(), *map(ir.V.graph.get_numel, box.data.get_read_names())] if is_ours else []
        if len(sizes) < 2 or any(getattr(size, "free_symbols", None) for size in sizes):
            return count(box)
        own, *read = map(int, sizes)
        return max(1, round(sum(min(size, own) for size in read) / max(1, own)))

    undo.wrap(ir.StorageBox, "num_reads", num_reads)
