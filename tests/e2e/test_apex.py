"""apex needs a GPU, so a stand-in has its interface, and wraps torch for good as it does."""

from conftest import MODEL, QUICK, recent

STAND_IN = """
    import contextlib, torch
    from types import SimpleNamespace
    _amp_state = SimpleNamespace(loss_scalers=[SimpleNamespace(loss_scale=lambda: 128.0)], enabled=False)
    def initialize(model, optimizer=None, enabled=True, opt_level="O1", keep_batchnorm_fp32=None, master_weights=None):
        if enabled:
            linear, _amp_state.enabled = torch.nn.functional.linear, True
            torch.nn.functional.linear = lambda *tensors: linear(*(each.half() for each in tensors)).float()
        return model, optimizer
    @contextlib.contextmanager
    def scale_loss(loss, optimizer, loss_id=0):
        yield loss
        if _amp_state.enabled:  # as after an overflow
            def skip(step=optimizer.step): optimizer.step = step
            optimizer.step, optimizer._amp_stash = skip, SimpleNamespace(already_patched=True)
"""
LOOP = """
    from apex import amp
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), lr=0.0))
    while True:
        with amp.scale_loss(model(x).sum(), optimizer) as scaled: scaled.backward()
        optimizer.step()
"""


@recent
def test_apex_is_compared_with_its_other_level_and_with_torchs_own_precisions(project):
    project.write("", name="apex/__init__.py")
    project.write(STAND_IN, name="apex/amp.py")
    result = project.run(MODEL, LOOP, options=QUICK)
    assert [result.variant(name)["ran_in"] for name in ("as-written", "fp32", "bf16")] == ["fp16", "fp32", "bf16"]
    assert "apex amp at O1" in result.finding("apex-amp")["summary"]
    assert result.variant("apex O2")["step_ms"]
    assert all(block["skipped"] == block["steps"] for block in result.variant("as-written")["blocks"])
    assert result.record["numbers"]["latest"]["loss_scale"] == 128
    assert "bfloat16) in place of amp.initialize" in result.finding("overflow")["advice"]
