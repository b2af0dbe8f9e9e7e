import ast
import re

import pytest
from conftest import DATA, ROOT

from ampdoctor.diagnosis.judge import judge
from ampdoctor.rules import RULES, manual
from ampdoctor.workflows.trace import diagnose_files


def test_explain(project):
    assert len(RULES) == len(project.call("explain").out.splitlines()) == 31
    assert "_align1" in project.call("explain", "misaligned-shape").out
    assert "Did you mean host-sync?" in project.call("explain", "hostsync", code=2).err


def test_the_docs_match_the_rules_and_remedies():
    docs = ROOT / "docs"
    assert {name: (docs / name).read_text() for name in manual.pages()} == manual.pages(), "run `make docs`"


@pytest.mark.parametrize("name", RULES)
def test_a_rules_example_is_code_that_changes(name):
    assert ast.dump(ast.parse(RULES[name].before)) != ast.dump(ast.parse(RULES[name].after))


@pytest.mark.parametrize("name", RULES)
def test_a_rule_supersedes_only_later_ones(name):
    assert set(RULES[name].supersedes) <= set(list(RULES)[list(RULES).index(name) + 1 :])


def strings_in(folder):
    """Each string that the code holds, docstrings aside, with its file."""
    for path in (ROOT / "src/ampdoctor" / folder).rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                yield path, node.value


def test_rules_know_no_frameworks_operator_names():
    assert not [path.name for path, text in strings_in("rules") if "aten::" in text]


def test_no_other_layer_knows_a_rules_name():
    named = {path.name for path, text in strings_in("") if text in RULES and "rules" not in path.parts}
    assert named == {"migrations.py"}


@pytest.mark.parametrize(("framework", "said"), [("torch", True), ("xla", False), ("mxnet", False)])
@pytest.mark.parametrize("case", ["batches_on_the_host", "small_cnn_stopwatch", "resnet50_fp32", "gradient_norms"])
def test_advice_is_in_the_frameworks_own_words(case, framework, said):
    record = diagnose_files([DATA / f"h100/{case}.half.json.gz"])
    record.main_profile().framework = framework
    judge(record)
    assert bool(re.search(r"torch|DataLoader|autocast|\.detach", " ".join(f.advice for f in record.findings))) == said


@pytest.mark.parametrize(
    ("symptom", "rule", "other"), [("nan", "overflow-risk", "cast-copies"), ("OOM", "fp32-state", "underflow")]
)
def test_a_symptom_leads_to_its_rules(project, symptom, rule, other):
    listed = project.call("explain", symptom).out
    assert rule in listed and other not in listed
