import pytest
from conftest import DATA

from ampdoctor.workflows.repro import repro_of
from ampdoctor.workflows.trace import diagnose_files


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("conv_bf16", "[20, 16, 500, 1000]"),
        ("small_gpt", "50257"),
        ("graph_messages", "scatter_add(0, index, source)"),
        ("speech_convs", "convolution_backward"),
        ("upsampling_in_half", "upsample_bilinear2d_backward"),
        ("wide_decoder", "stored in half"),
        ("resnet50_fp32", "channels_last"),
    ],
)
def test_repro_scripts_are_short_and_their_operator_runs(name, words):
    import torch

    source = repro_of(diagnose_files([DATA / "h100" / f"{name}.{form}.json.gz" for form in ("fp32", "half")])).source
    assert words in source
    assert len(source.splitlines()) <= 50
    scope = {}
    exec(source.replace("device = 'cuda'", "device = 'cpu'").partition("\nsynchronize =")[0], scope)
    with torch._subclasses.FakeTensorMode():
        assert scope["make"](torch.bfloat16)() is not None


def test_repro_refuses_what_no_operator_shows(project):
    assert "single operator" in project.call("repro", DATA / "h100/batches_on_the_host.half.json.gz", code=2).err
    assert project.files() == {}
