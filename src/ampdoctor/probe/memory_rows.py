"""The rows of a memory table. Activations include their own gradients."""

WEIGHTS, GRADIENTS, OPTIMIZER_STATE, TEMPORARIES = "weights", "gradients", "optimizer state", "optimizer's temporaries"
CAST_COPIES, FP32_ACTIVATIONS, HALF_ACTIVATIONS = "cast copies", "fp32 activations", "half activations"
OTHER_MEMORY, WORKSPACE = "data and other", "workspace"
STATE = (WEIGHTS, GRADIENTS, OPTIMIZER_STATE, TEMPORARIES)
ROWS = (*STATE, CAST_COPIES, FP32_ACTIVATIONS, HALF_ACTIVATIONS, OTHER_MEMORY, WORKSPACE)
