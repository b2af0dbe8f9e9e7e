from __future__ import annotations

from dataclasses import dataclass

from ..spec import BeforeLoop, Edit, Fidelity, Scope, Spec, Switches, Workload


@dataclass(frozen=True)
class Options(Switches):
    cudnn: bool | None = None
    flash: bool | None = None
    mem_efficient: bool | None = None


def _edit(options: Options, _: Workload) -> list[Edit]:
    return [BeforeLoop(f"torch.backends.cuda.enable_{name}_sdp({value})") for name, value in options.chosen().items()]


SPEC = Spec(
    title="attention backends",
    does="Switches backends of `scaled_dot_product_attention` on or off.",
    applies="cuDNN attention plans anew for every sequence length, or the fused backends were switched off.",
    numbers="The backends round differently and draw different dropout masks.",
    steps_aside="Where the script later chooses backends itself, or differentiates by the model's input.",
    options=Options,
    scope=Scope.OPERATOR,
    fidelity=Fidelity.ROUNDS,
    edit=_edit,
    makes_own_plans=True,
)
