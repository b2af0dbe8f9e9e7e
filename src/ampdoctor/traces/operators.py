"""What kind of work an operator's name stands for, and how much arithmetic its shapes imply."""

import re
from functools import cache
from math import prod

from ampdoctor.record.profile import Operator

# Wrappers such as aten::linear are left out: under autocast they record the dtypes from before the cast.
_KINDS = [
    ("matmul", r"aten::(mm|addmm|bmm|baddbmm|addbmm|mv|addmv|_scaled_mm|_addmm_activation|_int_mm|_grouped_mm)_?"),
    ("convolution", r"aten::(_?convolution|convolution_backward|(cudnn|miopen|mkldnn)_(depthwise_)?convolution\w*)"),
    ("convolution", r"aten::(_?slow_conv\w+|thnn_conv\w+|_?conv_depthwise\w+)"),
    ("attention", r"aten::(_scaled_dot_product_\w+|_(flash|efficient|cudnn)_attention_\w+)"),
    ("rnn", r"aten::((_cudnn|miopen)_rnn(_backward)?|mkldnn_rnn_layer\w*|_thnn_fused_(lstm|gru)_cell\w*)"),
    ("norm", r"aten::(native|cudnn|miopen|_fused)_(batch|layer|group|rms)_norm(_backward)?"),
    ("softmax", r"aten::_(log_)?softmax(_backward_data)?"),
    ("scatter", r"aten::(scatter_add|index_add|scatter_reduce|index_reduce|_index_put_impl|put)_?"),
    ("scatter", r"aten::(upsample_(bi|tri)?(linear|cubic)\dd|grid_sampler_\dd|_?adaptive_(avg|max)_pool\dd)_backward"),
    ("scatter", r"aten::((reflection|replication)_pad\dd_backward|max_pool3d_with_indices_backward)"),
    ("optimizer", r"aten::(_foreach_\w+|_fused_(adam|adamw|sgd|adagrad)_|_amp_\w+)"),
    ("communication", r"(gloo|nccl):\w+"),
    # MXNet, TensorFlow and XLA
    ("matmul", r"(_backward_)?(batch_dot|dot|FullyConnected|_?linalg_gemm2?|(Batch)?MatMul(V\d)?|dot_general)"),
    ("convolution", r"(_backward_)?(Convolution|Deconvolution|Conv[23]D\w*|DepthwiseConv2d\w+|conv_general_dilated)"),
    ("cast", r"(_backward_)?([cC]ast|amp_cast|amp_multicast|convert_element_type)"),
    ("optimizer", r"\w*(sgd|sgd_mom|adam|nag_mom|rmsprop)_update"),
]
_TINY_ELEMENTS, _TINY_MS = 4096, 0.05


@cache
def kind_of(name: str) -> str | None:
    return next((kind for kind, pattern in _KINDS if re.fullmatch(pattern, name)), None)


def matmul_sizes(operator: Operator) -> tuple[int, int, int, int] | None:
    """Batch, M, K and N."""
    if operator.kind != "matmul" or len(operator.shapes) < 2:
        return None
    left, right = operator.shapes[:2] if operator.name == "aten::_scaled_mm" else operator.shapes[-2:]
    if len(left) < 2 or len(left) != len(right) or left[-1] != right[-2]:
        return None
    return prod(left[:-2]), left[-2], left[-1], right[-1]


def image_index(operator: Operator) -> int:
    """Which of its tensors is the input. A convolution's backward pass takes the gradient first."""
    return int(operator.name == "aten::convolution_backward")


def convolution_shapes(operator: Operator) -> tuple[list[int], list[int]] | None:
    """The input's shape and the weight's."""
    first = image_index(operator)
    if operator.name not in ("aten::convolution", "aten::_convolution", "aten::convolution_backward"):
        return None
    shapes = operator.shapes[first : first + 2]
    return (shapes[0], shapes[1]) if len(shapes) == 2 and len(shapes[0]) == len(shapes[1]) >= 3 else None


def is_tiny(operator: Operator) -> bool:
    """Whether it has so little data that on a CPU its time is all dispatch."""
    # The time matters too: outputs and lists of tensors are not among the shapes.
    is_brief = operator.ms <= _TINY_MS * operator.calls
    return is_brief and bool(operator.shapes) and max(map(prod, operator.shapes)) <= _TINY_ELEMENTS


def flops(operator: Operator) -> float | None:
    """Floating-point operations per step, where the shapes give them."""
    if sizes := matmul_sizes(operator):
        return 2.0 * prod(sizes) * operator.calls
    if shapes := convolution_shapes(operator):
        return _convolution_flops(operator, *shapes) * operator.calls
    return None


def _convolution_flops(operator: Operator, image: list[int], weight: list[int]) -> float:
    arguments = [*operator.arguments, *[None] * 11]
    backward = operator.name == "aten::convolution_backward"
    stride, transposed = (arguments[4], arguments[7]) if backward else (arguments[3], arguments[6])
    positions = float(image[0] * prod(image[2:]))
    if isinstance(stride, list) and not transposed:
        positions /= max(1, prod(stride))
    passes = sum(arguments[10][:2]) if backward and isinstance(arguments[10], list) else 1 + backward
    return 2.0 * positions * prod(weight) * passes


def half_bytes(operator: Operator) -> float:
    """The least that the operator reads and writes per step, at two bytes an element."""
    elements = sum(prod(shape) for shape in operator.shapes)
    if sizes := matmul_sizes(operator):
        elements += sizes[0] * sizes[1] * sizes[3]
    elif operator.shapes:
        elements += prod(operator.shapes[0])
    return 2.0 * elements * operator.calls


def covers_whole_input(operator: Operator) -> bool:
    """Such a convolution is a linear layer."""
    shapes = convolution_shapes(operator)
    return shapes is not None and shapes[0][1:] == shapes[1][1:] and any(size > 1 for size in shapes[1][2:])
