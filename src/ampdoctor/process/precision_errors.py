"""What PyTorch's own errors about half precision mean, for a script that fails as written."""

import re

_HALF = r"(?:c10::|at::)?(?:Half|BFloat16)"
_TWO_DTYPES = rf"(?:same dtype|should be the same|expected scalar type|Found dtype|Input type)\b.*\b{_HALF}"
_MEANINGS = {
    rf"cannot be converted to type {_HALF} without overflow": (
        "A constant on that line, such as -1e9 in a mask, is too large for the dtype. "
        "Use torch.finfo(tensor.dtype).min or .max in its place."
    ),
    r"Attempting to unscale FP16 gradients": (
        "A GradScaler needs the trained weights in fp32. Leave them in fp32, and let autocast make the half copies."
    ),
    r"non_finite_check_and_unscale\w*\" not implemented for 'BFloat16'": (
        "A GradScaler is for fp16 alone. Take it out of a job that trains in bf16."
    ),
    r"BCELoss are unsafe to autocast": (
        "Take the last sigmoid out of the model, and use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
    ),
    r"Got unsupported ScalarType BFloat16": "NumPy has no bf16. Call .float() on the tensor before .numpy().",
    rf"not implemented for '{_HALF}'|Unsupported dtype {_HALF}": (
        "That operator has no kernel for this dtype on this device. Run it with autocast(..., enabled=False), and "
        ".float() on its inputs."
    ),
    _TWO_DTYPES: "That operator was given tensors in two dtypes. Cast one to the other's, or run it inside autocast.",
}
_WITH_A_SCALER = (
    "If the script has a GradScaler, {}: the scaler overflows now and then on purpose, and skips those updates. "
    "Otherwise, make it run on its own first."
)
# These stop a script at a value that is not finite, which may be a real overflow. So they explain nothing.
_HINTS = {
    r"Function '\w+' returned nan values": _WITH_A_SCALER.format("turn anomaly detection off"),
    r"The total norm of order .* is non-finite": _WITH_A_SCALER.format("leave error_if_nonfinite off"),
}


def next_step_after(error: str) -> str | None:
    return meaning_of(error) or next((hint for pattern, hint in _HINTS.items() if re.search(pattern, error)), None)


def meaning_of(error: str) -> str | None:
    return next((meaning for pattern, meaning in _MEANINGS.items() if re.search(pattern, error)), None)


def mixes_dtypes(error: str) -> bool:
    return bool(re.search(_TWO_DTYPES, error))
