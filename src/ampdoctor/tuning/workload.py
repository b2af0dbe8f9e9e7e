"""Sums a diagnosis up for the remedies, which know nothing of records."""

import math
from collections import defaultdict

from ampdoctor.frameworks import words_for
from ampdoctor.probe.wire import LONG_ATTENTION
from ampdoctor.record.profile import HEAVY, Profile
from ampdoctor.record.results import shapes_vary
from ampdoctor.record.run import Record
from ampdoctor.record.script import Script
from ampdoctor.remedies.spec import Workload
from ampdoctor.traces.operators import convolution_shapes, matmul_sizes

# What the host takes to launch one kernel from eager PyTorch.
_LAUNCH_MS = 0.015
_LOSSES = ("log_softmax", "nll_loss")


def workload_of(record: Record, profile: Profile | None, step_ms: float = math.inf) -> Workload:
    """Remedies that have cut the step to `step_ms` leave the heavy kernels and the launches, whose shares grow."""
    script, environment = record.script or Script(), record.environment
    operators = profile.operators if profile else []
    busy_ms = (profile.busy_ms if profile else 0.0) or 1.0
    images = [op for op in operators if op.kind == "convolution" and op.shapes and len(op.shapes[0]) > 3]
    matmul_shares: dict[int, float] = defaultdict(float)
    for operator in operators:
        if sizes := matmul_sizes(operator):
            matmul_shares[min(sizes[1:])] += operator.ms / busy_ms
    attended = [op.shapes[0][-2] for op in operators if op.kind == "attention" and op.shapes and len(op.shapes[0]) == 4]
    is_one_file = bool(script.site and script.loop_site and script.site[0] == script.loop_site[0])
    made_at = script.loader.made_at if script.loader else None
    return Workload(
        trains=script.trains,
        trains_in_transformers=script.trains_in_transformers,
        optimizers=[optimizer.name for optimizer in script.optimizers],
        unfused_optimizers=[optimizer.name for optimizer in script.optimizers if not optimizer.fused],
        gradients_off=script.gradients_off,
        casts_weights=script.casts_weights,
        generates=bool(script.prompts),
        reduces_gradients="DistributedDataParallel" in script.parallel and script.ranks > 1,
        gradients_mb=4 * script.parameters / 2**20,
        has_model=bool(script.models),
        norms_or_embeds=any(name in op.name for op in operators for name in ("layer_norm", "embedding")),
        step_line=script.site[1] if script.site else None,
        models={call.name_at_loop: call.is_torchs for call in script.calls if call.name_at_loop and is_one_file},
        workers_keyword=words_for("torch", script).workers_keyword(),
        loader_line=made_at[1] if made_at and script.site and made_at[0] == script.site[0] else None,
        on_gpu=bool(profile and profile.on_gpu),
        packages=list(environment.versions) if environment else [],
        cudnn_benchmark=environment.settings.get("cudnn_benchmark") if environment else None,
        fixed_shapes=not shapes_vary([block for each in record.variants if not each.same_as for block in each.blocks]),
        usual_length=script.usual_length or 0,
        mask_makers=script.mask_makers if max(attended, default=0) >= LONG_ATTENTION else [],
        operators=sum(op.launches if profile and profile.on_gpu else op.calls for op in operators),
        image_ranks=sorted({len(shapes[0]) for op in images if (shapes := convolution_shapes(op))}),
        image_share=sum(op.ms for op in images) / min(busy_ms, step_ms),
        heavy_share=sum(op.ms for op in operators if op.kind in HEAVY) / min(busy_ms, step_ms),
        matmul_shares=matmul_shares,
        loss_share=sum(op.ms for op in operators if any(name in op.name for name in _LOSSES)) / busy_ms,
        optimizer_share=sum(op.ms for op in operators if op.kind == "optimizer") / busy_ms,
        communication_share=(profile.ledger.get("communication", 0.0) if profile else 0.0) / busy_ms,
        upload_share=sum(ms for op in operators for name, ms in op.kernels.items() if "HtoD" in name) / busy_ms,
        launch_share=_LAUNCH_MS * sum(op.launches for op in operators) / min(busy_ms, step_ms),
        busy_share=busy_ms / profile.step_ms if profile and profile.step_ms else 1.0,
    )
