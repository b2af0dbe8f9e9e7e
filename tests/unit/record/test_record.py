import json

import msgspec
import pytest
from conftest import DATA
from hypothesis import given
from hypothesis import strategies as st

from ampdoctor.errors import BadInput
from ampdoctor.record.profile import Place
from ampdoctor.record.run import Record, load, save
from ampdoctor.report import markdown
from ampdoctor.workflows.trace import diagnose_files

STORED = sorted([*DATA.glob("records/*.json"), *DATA.glob("stored/*/*.json")])


HOSTILE = "<script>alert(1)</script> [bold]x | \x1b[2J"


@pytest.fixture
def record(tmp_path):
    loaded = load(DATA / "records/conv_bf16.json")
    (tmp_path / "net.py").write_text("secret = conv(frames)  # <b>\n")
    loaded.findings[0].where = [Place(str(tmp_path / "net.py"), 1, HOSTILE), Place("/home/ada/ada/lib.py", 2)]
    loaded.operators[0].module = HOSTILE
    loaded.folder = "/home/ada/project"
    return loaded


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.name)
def test_stored_records_open_whole(path):
    def holds(now, then):
        if isinstance(then, dict):
            return all(key in now and holds(now[key], value) for key, value in then.items())
        return len(now) == len(then) and all(map(holds, now, then)) if isinstance(then, list) else now == then

    stored = json.loads(path.read_text())
    assert holds(json.loads(msgspec.json.encode(load(path))), stored)
    assert all(finding["rule"] in markdown.render(load(path)) for finding in stored["findings"][:1])


def test_the_fixed_keys():
    record = json.loads(msgspec.json.encode(diagnose_files([DATA / "h100/small_gpt.half.json.gz"])))
    assert (record["format"], record["recipe"], record["variants"]) == (1, None, [])
    assert {"kernels", "kernel_time_us", "step_ms"} <= record["traces"][0].keys()
    assert record["findings"][0]["proof"] is None
    assert record["findings"][0]["where"] == [{"file": None, "line": None, "module": None, "op": "aten::mm"}]


@given(st.text(), st.floats(0, 1e9))
def test_a_record_survives_its_file(tmp_path_factory, text, seconds):
    path, record = (
        tmp_path_factory.mktemp("record") / "r.json",
        Record(command="run", verdict=text, measuring_s=seconds),
    )
    save(record, path)
    assert load(path) == record


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format": 2}', "Upgrade ampdoctor"), ('{"format": 1', "not a whole"), ("[]", "not a whole")],
)
def test_unreadable_records(tmp_path, text, message):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(BadInput, match=message):
        load(tmp_path / "r.json")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("as-written", {"same_as": None}, "no blocks"),
        ("bf16", {"blocks": []}, "no blocks"),
        ("bf16", {"same_as": "as-written"}, "same_as"),
        ("as-written", {"same_as": "as-written"}, "same_as"),
    ],
)
def test_a_record_with_a_time_that_nothing_measured_is_refused(tmp_path, name, damage, message):
    record = json.loads((DATA / "records/conv_bf16.json").read_text())
    variants = {variant["name"]: variant for variant in record["variants"]}
    variants["as-written"].update(same_as="bf16", blocks=[])
    variants["bf16"].update(same_as=None, blocks=variants["fp32"]["blocks"])
    (tmp_path / "r.json").write_text(json.dumps(record))
    assert load(tmp_path / "r.json").variant("as-written").blocks
    variants[name].update(damage)
    (tmp_path / "r.json").write_text(json.dumps(record))
    with pytest.raises(BadInput, match=message):
        load(tmp_path / "r.json")


@pytest.mark.parametrize("value", [0, -1, 1e-320, 1e300])
def test_a_record_with_an_impossible_step_time_is_refused(tmp_path, value):
    record = json.loads((DATA / "records/conv_bf16.json").read_text())
    next(variant for variant in record["variants"] if "blocks" in variant)["blocks"][0]["step_ms"] = value
    (tmp_path / "r.json").write_text(json.dumps(record))
    with pytest.raises(BadInput, match="step_ms"):
        load(tmp_path / "r.json")
