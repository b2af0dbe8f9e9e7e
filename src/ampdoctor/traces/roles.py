"""Translates a framework's names into the roles and causes that rules go by."""

import re
from functools import lru_cache

from ampdoctor.record.profile import Cause, Operator, Role

MATH_ATTENTION = "aten::_scaled_dot_product_attention_math"
CASTS = ("_to_copy", "to", "half", "bfloat16", "type", "type_as")
_ROLES = [
    (Role.LINEAR, r"aten::(mm|addmm)|dot_general"),
    (Role.LINEAR_WITH_ACTIVATION, r"aten::_addmm_activation"),
    (Role.SOFTMAX, r"aten::_softmax"),
    (Role.MEAN, r"aten::mean"),
    (Role.BATCH_NORM, r".*batch_norm.*"),
]
_IM2COL = re.compile("slow_conv|thnn_conv")
# What the user calls, by the start of the operator's name.
_CALLS = {
    "upsample": "interpolate",
    "grid_sampler": "grid_sample",
    "_adaptive_avg_pool2d": "adaptive_avg_pool2d",
    "reflection_pad": "pad",
    "replication_pad": "pad",
    "_index_put_impl": "index_put",
    "max_pool3d": "max_pool3d",
}
_SYNC_CAUSES = {
    "aten::_local_scalar_dense": Cause.SCALAR_READ,
    "reading a value": Cause.SCALAR_READ,
    "waiting for the device": Cause.EXPLICIT_SYNC,
    "aten::nonzero": Cause.SHAPE_FROM_DATA,
    "aten::copy_": Cause.COPY,
    "GradScaler.step": Cause.OVERFLOW_CHECK,
}


def role_of(operator: Operator) -> Role | None:
    if MATH_ATTENTION in (operator.name, operator.origin):
        return Role.UNFUSED_ATTENTION
    return _role_by_names(operator.name, *operator.inner)


@lru_cache(4096)
def _role_by_names(name: str, *inner: str) -> Role | None:
    if any(map(_IM2COL.search, (name, *inner))):
        return Role.IM2COL_CONVOLUTION
    return next((role for role, pattern in _ROLES if re.fullmatch(pattern, name)), None)


def call_of(operator: Operator) -> str:
    name = plain_name(operator.origin or operator.name).removesuffix("_backward").rstrip("_")
    return next((call for start, call in _CALLS.items() if name.startswith(start)), name)


def plain_name(name: str) -> str:
    return name.removeprefix("aten::")


def sync_cause(name: str) -> Cause | None:
    return Cause.EXPLICIT_SYNC if "Synchronize" in name else _SYNC_CAUSES.get(name)
