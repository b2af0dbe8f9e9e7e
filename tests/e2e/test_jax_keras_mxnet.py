"""The real frameworks, on the CPU. benchmarks/framework_cases.py runs every case on every backend."""

import json
import shutil
import subprocess
import sys
import tomllib

import pytest
from conftest import QUICK, ROOT, recent

pytestmark = recent  # an old torch needs an old NumPy, which holds JAX and Keras back
CASES = ROOT / "benchmarks" / "frameworks"
ANSWERS = tomllib.loads((CASES / "answers.toml").read_text())
# Every kind of control flow, a derivative of its own, and buffers that the step takes over.
JAX_JOB = """
    import json, pickle, jax, jax.numpy as jnp, numpy as np
    @jax.custom_vjp
    def doubled(x): return x
    doubled.defvjp(lambda x: (x, None), lambda _, gradient: (2 * gradient,))
    def loss_of(weights, x):
        layer = jax.checkpoint(lambda h, weight: (jnp.tanh(h @ weight), None))
        h = doubled(jax.lax.scan(layer, x, weights)[0])
        h = jax.lax.cond(x[0, 0] > 0, lambda: h @ weights[0], lambda: h @ weights[1])
        return jnp.mean(jnp.square(h - x))
    @jax.jit(donate_argnums=0)
    def step(weights, x):
        loss, gradient = jax.value_and_grad(loss_of)(weights, x)
        return weights - 0.1 * gradient, loss
    random = np.random.default_rng(0)
    weights = jnp.asarray(random.standard_normal((2, 32, 32), "float32") / 6)
    for _ in range(20):
        weights, loss = step(weights, random.standard_normal((16, 32), "float32"))
    print(json.dumps([float(loss), str(loss.dtype), str(weights.dtype), b"ampdoctor" in pickle.dumps(weights)]))
"""
# One step in each form that is no plain call of `jax.jit`, on two devices.
OTHER_FORMS = """
    import json, jax, jax.numpy as jnp, numpy as np
    from jax.sharding import Mesh, PartitionSpec as P
    jax.config.update("jax_num_cpu_devices", 2)
    def step(weight, x, axis=None):
        loss, gradient = jax.value_and_grad(lambda weight: jnp.square(x @ weight - x).mean())(weight)
        loss, gradient = jax.lax.pmean((loss, gradient), axis) if axis else (loss, gradient)
        return weight - 0.1 * gradient, loss
    weight, x = np.random.default_rng(0).standard_normal((2, 32, 32), "float32") / 3
    shards = jax.shard_map(
        lambda *given: step(*given, "d"), mesh=Mesh(jax.devices(), "d"), in_specs=(P(), P("d")), out_specs=P()
    )
    forms = {
        "ahead": (jax.jit(step).lower(weight, x).compile(), weight, x),
        "traced": (jax.jit(step).trace(weight, x).lower().compile(), weight, x),
        "shards": (jax.jit(shards), weight, x),
        "pmap": (jax.pmap(step, "d", static_broadcasted_argnums=2), np.stack([weight] * 2), x.reshape(2, 16, 32), "d"),
    }
"""
KERAS_JOB = """
    import json, keras, numpy as np
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16, activation="relu"), keras.layers.Dense(8)])
    model.compile("sgd", "mse")
    x = np.random.standard_normal((256, 8)).astype("float32")
    loss = model.fit(x, x, verbose=0).history["loss"][-1]
    kept = [model.predict(x[:2], verbose=0).dtype.name, model.weights[0].dtype, "bfloat16" in model.to_json()]
    print(json.dumps([loss, *kept]))
"""


def python_with(framework):
    if framework not in ("tensorflow", "mxnet"):
        return sys.executable
    python = ROOT / ".venv" / framework / "bin" / "python"
    return python if python.exists() else pytest.skip(f"needs the {framework} that `make test` installs")


def diagnosed(project, name, framework, options):
    """Gives the first finding, which must be the answer."""
    script, answer = project.folder / f"{name}.py", ANSWERS[name]
    shutil.copy(CASES / script.name, script)
    project.env["KERAS_BACKEND"] = framework
    result = project.call("run", *options, "--python", python_with(framework), script.name)
    first = result.record["findings"][0]
    assert first["rule"] == answer["rule"], result.out
    assert answer["line"] in script.read_text().splitlines()[first["where"][0]["line"] - 1]
    assert "torch" not in first["advice"]
    return first


@pytest.mark.parametrize(
    ("name", "framework"),
    [
        ("jax_stopwatch", "jax"),
        ("jax_promoted", "jax"),
        ("keras_slow_generator", "jax"),
        ("keras_own_loop", "tensorflow"),
        ("gluon_slow_loader", "mxnet"),
    ],
)
def test_the_cause_is_found_at_its_line(project, name, framework):
    diagnosed(project, name, framework, QUICK)


@pytest.mark.parametrize(("name", "framework"), [("jax_overflow", "jax"), ("gluon_half_softmax", "mxnet")])
def test_its_cure_is_proven(project, name, framework):
    assert diagnosed(project, name, framework, ("--budget", "1"))["status"] == "proven"


@pytest.mark.parametrize("value", ["3.0", "jnp.nan"])
def test_a_script_that_stops_at_its_first_loss_is_blamed_on_an_overflow_only_if_fp32_goes_on(project, value):
    script = f"""
        import jax, jax.numpy as jnp
        weight, x = jnp.ones((8, 8), jnp.float16), jnp.full((4, 8), {value}, jnp.float16)
        step = jax.jit(jax.value_and_grad(lambda weight, x: jnp.log(jnp.exp(x @ weight).sum())))
        while jnp.isfinite(step(weight, x)[0]):
            pass
        raise ValueError("the loss is NaN")
    """
    result = project.run(script, options=("--budget", "1"), code=0 if value == "3.0" else 3)
    if value == "3.0":
        overflow = result.finding("overflow")
        assert (overflow["status"], overflow["where"][0]["line"]) == ("proven", 4)
    else:
        assert "The script failed as written" in result.err


@pytest.mark.parametrize("first", [0, 9])
def test_a_script_that_jax_debug_nans_stops_is_blamed_on_the_overflow_before_the_nan(project, first):
    script = f"""
        import itertools, jax, jax.numpy as jnp
        jax.config.update("jax_debug_nans", True)
        def loss(weight, x):
            scores = jnp.exp(x @ weight)
            return (scores / scores.sum()).max()
        weight, step = jnp.ones((8, 8), jnp.float16), jax.jit(jax.value_and_grad(loss))
        for at in itertools.count():
            step(weight, jnp.full((4, 8), 3.0 if at >= {first} else 0.1, jnp.float16))
    """
    overflow = project.run(script, options=("--budget", "1")).finding("overflow")
    assert (overflow["status"], overflow["where"][0]["line"]) == ("proven", 5)


def test_a_loss_scale_of_the_scripts_own_that_skips_its_first_updates_is_not_blamed(project):
    script = """
        import jax, jax.numpy as jnp
        from flax.training.dynamic_scale import DynamicScale
        x = jax.random.normal(jax.random.key(0), (32, 16), jnp.float16)
        def loss(weight): return ((x @ weight.astype(jnp.float16)).astype(jnp.float32) ** 2).mean()
        @jax.jit
        def step(weight, scale):
            scale, is_finite, value, gradient = scale.value_and_grad(loss)(weight)
            return jnp.where(is_finite, weight - 1e-3 * gradient, weight), scale, value
        weight, scale = jnp.ones((16, 4)), DynamicScale(scale=2.0**24)
        while True:
            weight, scale, _ = step(weight, scale)
    """
    record = project.run(script, options=("--budget", "1")).record
    assert "numbers" in record["examined"], record["numbers"]
    assert not [each for each in record["findings"] if each["kind"] == "numbers"]


def test_an_update_outside_the_jitted_gradient_that_is_skipped_at_first_is_part_of_a_sound_step(project):
    script = """
        import jax, jax.numpy as jnp
        x = jax.random.normal(jax.random.key(0), (32, 16), jnp.float16)
        def loss(weight, scale): return scale * ((x @ weight.astype(jnp.float16)).astype(jnp.float32) ** 2).mean()
        gradient_of, shrunk = jax.jit(jax.value_and_grad(loss)), jax.jit(lambda gradient, scale: gradient / scale)
        weight, scale = jnp.ones((16, 4)), 2.0**30
        while True:
            _, gradient = gradient_of(weight, scale)
            if jnp.isfinite(gradient).all():
                weight = weight - 1e-3 * shrunk(gradient, scale)
            else:
                scale /= 4
    """
    record = project.run(script, options=("--budget", "1")).record
    assert "numbers" in record["examined"] and not record["numbers"].get("differs"), record["numbers"]
    assert not record["script"].get("outside_ms")


ACCUMULATES = {
    "jax": """
        import itertools, jax, jax.numpy as jnp
        weight, gradient = jnp.ones((8, 8)), jax.jit(jax.grad(lambda weight: (weight @ weight).sum()))
        update = jax.jit(lambda weight, gradient: weight - 1e-12 * gradient @ gradient.T @ gradient)
        for at in itertools.count(1):
            found = gradient(weight)
            if at % 8 == 0:
                weight = update(weight, found)
    """,
    "tensorflow": """
        import itertools, tensorflow as tf
        weight, total = tf.Variable(tf.ones((8, 8))), tf.Variable(tf.zeros((8, 8)), trainable=False)
        add = tf.function(lambda: total.assign_add(tf.gradients(tf.reduce_sum(weight @ weight), weight)[0]))
        update = tf.function(lambda: weight.assign_sub(1e-12 * total))
        for at in itertools.count(1):
            add()
            if at % 8 == 0:
                update()
    """,
}


@pytest.mark.parametrize("framework", ACCUMULATES)
def test_an_update_after_several_gradients_is_not_taken_for_validation(project, framework):
    record = project.run(ACCUMULATES[framework], options=(*QUICK, "--python", python_with(framework))).record
    assert record["script"]["trains"] and not record["script"].get("outside_ms")


def test_a_keras_model_that_is_compiled_for_a_second_stage_is_measured_on_its_first(project):
    script = """
        import keras, numpy as np
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8), keras.layers.Dense(8)])
        x = np.ones((256, 8), "float32")
        for epochs, trains_all in ((3, False), (10**6, True)):
            model.layers[0].trainable = trains_all
            model.compile("sgd", "mse")
            model.fit(x, x, epochs=epochs, verbose=0)
    """
    project.env["KERAS_BACKEND"] = "jax"
    result = project.run(script)
    assert "changing-step" in [note["topic"] for note in result.record["notes"]]
    assert result.variant("as-written")["step_ms"]


def test_a_nan_in_the_weights_is_traced_to_the_step_before(project):
    script = """
        import itertools, jax, jax.numpy as jnp
        def loss(weight, x):
            sums = x @ weight.astype(jnp.bfloat16)
            return jnp.sqrt(sums - 1).sum().astype(jnp.float32)
        @jax.jit
        def step(weight, x):
            value, gradient = jax.value_and_grad(loss)(weight, x)
            return weight + 1e-9 * gradient, value
        weight = jnp.full((1, 4), 1.001)
        for at in itertools.count():
            weight, _ = step(weight, jnp.full((2, 1), 1 if at == 30 else 2, jnp.bfloat16))
    """
    assert project.run(script, options=("--budget", "1")).finding("overflow")["where"][0]["line"] == 5


def test_half_weights_are_traced_to_the_line_that_made_them(project):
    project.write("""
        import jax, jax.numpy as jnp
        weight = jnp.ones((8, 8), jnp.bfloat16)
        x = jnp.ones((4, 8), jnp.bfloat16)
        step = jax.jit(lambda weight, x: weight - 1e-5 * jax.grad(lambda weight: (x @ weight).sum())(weight))
        while True:
            weight = step(weight, x)
    """)
    [(file, line)] = project.call("run", *QUICK, "train.py").record["script"]["casts_at"]
    assert "weight = jnp.ones" in (project.folder / file).read_text().splitlines()[line - 1]


def test_the_gain_of_compiling_once_is_measured(project):
    assert diagnosed(project, "jax_static_rate", "jax", ())["bound"] > 5


def test_a_gluon_clock_that_stops_with_work_queued_gets_the_true_figure(project):
    project.write((CASES / "gluon_fixed_input.py").read_text().replace("1024", "384"))
    result = project.call("run", *QUICK, "--python", python_with("mxnet"), "train.py")
    assert result.rules[0] == "missing-sync"
    assert result.record["findings"][0]["where"][0]["line"] in (15, 21)


@pytest.mark.parametrize(("framework", "backend"), [("jax", "jax"), ("keras", "jax"), ("keras", "torch")])
def test_a_recipe_changes_the_arithmetic_and_nothing_that_the_job_keeps(project, framework, backend):
    project.env["KERAS_BACKEND"] = backend
    project.write(f'format = 1\nframework = "{framework}"\nprecision = "bf16"\n', name="r.toml")
    script = project.write(JAX_JOB if framework == "jax" else KERAS_JOB)
    plain_loss, *plain = json.loads(subprocess.check_output([sys.executable, script], env=project.env))
    applied = project.call("apply", "r.toml", "train.py")
    loss, *kept = json.loads(applied.out)
    assert 1e-6 < abs(loss / plain_loss - 1) < 0.02, applied.err
    assert kept == plain == ["float32", "float32", False]


def test_a_recipe_reaches_a_step_that_is_mapped_over_devices_or_compiled_ahead(project):
    project.write('format = 1\nframework = "jax"\nprecision = "bf16"\n', name="r.toml")
    ending = "print(json.dumps([float(run(*given)[1].mean()) for run, *given in forms.values()]))"
    plain = json.loads(subprocess.check_output([sys.executable, project.write(OTHER_FORMS, ending)], env=project.env))
    applied = project.call("apply", "r.toml", "train.py")
    changes = [abs(loss / before - 1) for loss, before in zip(json.loads(applied.out), plain, strict=True)]
    assert all(1e-6 < change < 0.02 for change in changes), (changes, applied.err)


def test_a_step_under_pmap_is_timed_in_each_precision(project):
    result = project.run(OTHER_FORMS, 'run, weight, *rest = forms["pmap"]\nwhile True: weight, _ = run(weight, *rest)')
    assert result.record["script"]["trains"]
    assert [result.variant(name).get("ran_in") for name in ("fp32", "bf16")] == ["fp32", "bf16"]


def test_a_profile_without_kernels_is_not_taken_for_an_idle_device(project):
    result = project.run("""
        import types, jax, jax.numpy as jnp
        def without_kernels(path, read=jax.profiler.ProfileData.from_file):
            events = [event for plane in read(path).planes for line in plane.lines for event in line.events]
            line = types.SimpleNamespace(events=[each for each in events if "hlo_op" not in dict(each.stats)])
            return types.SimpleNamespace(planes=[types.SimpleNamespace(name="host", lines=[line])])
        jax.profiler.ProfileData = types.SimpleNamespace(from_file=without_kernels)
        step, x = jax.jit(lambda x: jnp.tanh(x @ x)), jnp.ones((256, 256))
        while True:
            x = step(x)
    """)
    assert "recorded no operator" in result.out and "the host is busy" not in result.out
    assert "No rule finds a fault" not in result.out


def test_an_odd_size_is_padded_in_both_passes_and_the_weights_keep_their_shape(project):
    project.write('format = 1\nframework = "jax"\nprecision = "as-written"\n[remedies.pad-linear]\n', name="r.toml")
    script = project.write("""
        import jax, jax.numpy as jnp, json
        x, weight = (jax.random.normal(jax.random.key(0), size, jnp.bfloat16) for size in ((512, 256), (256, 1001)))
        step = jax.jit(jax.value_and_grad(lambda weight, x: jnp.square((x @ weight).astype("float32")).mean()))
        loss, gradient = step(weight, x)
        padded = str(jax.make_jaxpr(step)(weight, x)).count("1024] = dot_general")
        print(json.dumps([padded, float(loss), float(jnp.abs(gradient.astype("float32")).sum()), *gradient.shape]))
    """)
    _, *plain = json.loads(subprocess.check_output([sys.executable, script], env=project.env))
    padded, *applied = json.loads(project.call("apply", "r.toml", "train.py").out)
    assert padded and applied == pytest.approx(plain, rel=2e-3)


def test_a_command_that_does_not_cover_the_framework_names_one_that_does(project):
    project.write((CASES / "gluon_slow_loader.py").read_text().replace("100_000", "800"))
    options = ("--python", python_with("mxnet"), "train.py")
    assert "`ampdoctor run` diagnoses it" in project.call("tune", *options, code=2).err
    assert "watch covers PyTorch, and not this script's mxnet" in project.call("watch", *options).err
