"""apex needs a GPU, so a stand-in has its interface, and wraps torch for good as it does."""

from conftest import GRADIENTS, QUICK, recent

STAND_IN = """
    import contextlib, torch
    def initialize(model, optimizer=None, enabled=True, opt_level="O1", keep_batchnorm_fp32=None, master_weights=None):
        if enabled:
            linear = torch.nn.functional.linear
            torch.nn.functional.linear = lambda *tensors: linear(*(each.half() for each in tensors)).float()
        return model
"""


@recent
def test_apex_is_compared_with_its_other_level_and_with_torchs_own_precisions(project):
    project.write("", name="apex/__init__.py")
    project.write(STAND_IN, name="apex/amp.py")
    loop = "from apex import amp\nmodel = amp.initialize(model)\nwhile True: model(x).sum().backward()"
    result = project.run(GRADIENTS, loop, options=QUICK)
    assert [result.variant(name)["ran_in"] for name in ("as-written", "fp32", "bf16")] == ["fp16", "fp32", "bf16"]
    assert "apex amp at O1" in result.finding("apex-amp")["summary"]
    assert result.variant("apex O2")["step_ms"]
