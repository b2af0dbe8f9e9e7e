import pytest
from conftest import DATA

from ampdoctor.errors import BadInput
from ampdoctor.record.environment import Environment
from ampdoctor.record.results import Tuning
from ampdoctor.record.script import Script
from ampdoctor.record.setting import Setting
from ampdoctor.tuning.recipe import read_recipe, recipe_text

HEAD = 'format = 1\nprecision = "bf16"\n'


@pytest.mark.parametrize(
    ("text", "left_out"),
    [
        ("[remedies.move-to-gpu]", ["move-to-gpu"]),
        ("[remedies.replay-batch]", ["replay-batch"]),
        ("[remedies.fp8-linear]\n[tuned_on]", ["fp8-linear"]),
        ('allow = ["fp8"]\n[remedies.fp8-linear]\n[tuned_on]', []),
        ("[remedies.fp8-linear]", []),
    ],
)
def test_a_stored_remedy_that_is_unsafe_is_left_out(tmp_path, text, left_out):
    (tmp_path / "r.toml").write_text(HEAD + text)
    recipe = read_recipe(tmp_path / "r.toml")
    assert list(recipe.left_out()) == left_out
    assert len(recipe.for_probe().setting.remedies) == 1 - len(left_out)


def test_a_recipe_of_0_2_opens():
    setting = read_recipe(DATA / "stored/0.2.0/recipe.toml").setting()
    assert setting.precision == "as-written"
    assert [(each.name, each.options) for each in setting.remedies] == [("loader-workers", {"workers": 8})]


def test_the_stored_recipe_opens():
    setting = read_recipe(DATA / "recipe.v1.toml").setting()
    assert (setting.precision, setting.env) == ("bf16", {"TORCH_CUDNN_V8_API_DISABLED": None, "OMP_NUM_THREADS": "8"})
    assert [(each.name, each.options) for each in setting.remedies] == [
        ("cuda-graphs", {}),
        ("loader-workers", {"workers": 8}),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + "precison = 1", "precison"),
        (HEAD + "[remedies.cuda-graph]", "Did you mean 'cuda-graphs'"),
        (HEAD + "[remedies.compile]\nmode = 'fast'", "compile.mode has the wrong type or value"),
        (HEAD + "[remedies.loader-workers]\nworker = 2", "no option 'worker'"),
        (HEAD + "[remedies.loader-workers]\nworkers = 'two'", "loader-workers.workers has the wrong type"),
        ('format = 1\nprecision = "int8"', "precision"),
        ("format = 2\nnew = 1", "Upgrade ampdoctor"),
        ("{", "not a valid recipe"),
    ],
)
def test_bad_recipes(tmp_path, text, message):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(BadInput, match=message):
        read_recipe(tmp_path / "r.toml")


@pytest.mark.parametrize("thread", [None, "trainer"])
def test_a_recipe_names_the_thread_that_was_measured(tmp_path, thread):
    text = recipe_text(Tuning(2.0, None, Setting("bf16"), 1.0, 2.0), Environment(), Script(thread=thread))
    (tmp_path / "r.toml").write_bytes(text)
    assert read_recipe(tmp_path / "r.toml").for_probe().thread == thread
