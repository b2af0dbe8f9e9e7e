from __future__ import annotations

from ..spec import AroundCall, Fidelity, NoOptions, Scope, Spec

_CLASS = '''\
class HalfActivations(torch.overrides.TorchFunctionMode):
    """In training under bf16 autocast, keeps the results of embeddings and layer norms in bf16."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        y = function(*args, **(kwargs or {}))
        is_half_norm = function is torch.nn.functional.layer_norm and args[0].dtype is torch.bfloat16
        if (is_half_norm or function is torch.nn.functional.embedding) and torch.is_grad_enabled():
            device = y.device.type
            if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is torch.bfloat16:
                return y.bfloat16()
        return y
'''

SPEC = Spec(
    title="norms and embeddings in bf16",
    does="Under bf16 autocast, runs layer norms in bf16 and rounds the results of embeddings to it. A transformer's "
    "residual stream then stays in bf16, as it does with bf16 weights. The weights themselves stay in fp32, and the "
    "model's outputs keep their dtypes.",
    applies="Training spends time on layer norms, embeddings and the casts around them.",
    numbers="As with bf16 weights and fp32 masters. `tune` judges it as a change of precision.",
    steps_aside="Until the first update, in validation, where autocast is off or fp16, and once a model gives other "
    "outputs than it did before that update.",
    options=NoOptions,
    scope=Scope.OPERATOR,
    fidelity=Fidelity.ROUNDS,
    suggest=lambda workload: (
        NoOptions() if workload.optimizers and workload.on_gpu and workload.norms_or_embeds else None
    ),
    edit=lambda _, __: [AroundCall("HalfActivations", _CLASS)],
    edit_may_fail=True,
    half_only=True,
)
