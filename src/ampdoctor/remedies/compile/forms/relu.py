"""A ReLU's backward pass reads its output. After a batch norm it can do with what the norm's backward pass reads.

That gains only where the compiler then computes the mask again, which `recomputing` sees to.
"""

from __future__ import annotations

import torch
from torch.nn import functional

from .nodes import learning_images


def mask_from_input(node: torch.fx.Node) -> None:
    normed = node.args[0] if node.target in (functional.relu, torch.relu) and node.args else None
    if not isinstance(normed, torch.fx.Node) or normed.target is not functional.batch_norm:
        return
    # With no other user, a ReLU in place need not be.
    if len(normed.users) == 1 and learning_images(node) is not None:
        node.target, node.args, node.kwargs = torch.threshold, (normed, 0.0, 0.0), {}
