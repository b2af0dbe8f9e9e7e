from __future__ import annotations

from ..spec import AroundCall, Fidelity, NoOptions, Scope, Spec

_MULTIPLE = 64
# Below this many multiplications the two extra copies cost more than alignment saves.
SMALLEST_PRODUCT = 1 << 26
_CLASS = f'''\
class PaddedProducts(torch.overrides.TorchFunctionMode):
    """Pads the sizes of large linear layers to multiples of {_MULTIPLE}, which the fast kernels need."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and len(args) == 3 and args[1].dim() == 2:
            (x, weight, bias), pad = args, torch.nn.functional.pad
            rows, columns = (-size % {_MULTIPLE} if size % 8 else 0 for size in weight.shape)
            if (rows or columns) and x.numel() * len(weight) >= {SMALLEST_PRODUCT:_}:
                x = pad(x, (0, columns)) if columns else x
                y = function(x, pad(weight, (0, columns, 0, rows)), bias if bias is None else pad(bias, (0, rows)))
                return y[..., : len(weight)].contiguous()
        return function(*args, **(kwargs or {{}}))
'''


def padding(size: int) -> int:
    return -size % _MULTIPLE if size % 8 else 0


SPEC = Spec(
    title="linear layers padded",
    does="Pads a large linear layer's sizes with zeros to a multiple of 64 on each call, and cuts the output back. "
    "Parameters and checkpoints keep their shapes.",
    applies="A layer's input or output size is not a multiple of 8.",
    numbers="The same products and sums, in another order.",
    steps_aside="For small layers, and for sparse, nested or sharded tensors.",
    options=NoOptions,
    scope=Scope.OPERATOR,
    fidelity=Fidelity.ROUNDS,
    edit=lambda _, __: [AroundCall("PaddedProducts", _CLASS)],
    edit_may_fail=True,  # a checkpointed block is computed again outside the statement
    frameworks=("torch", "jax"),
)
