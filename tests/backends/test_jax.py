import jax
import jax.numpy as jnp
import keras
import pytest
from keras import layers as L

import floodmark
from benchmarks.accuracy.case import replay
from benchmarks.accuracy.gate import all_cases
from floodmark.analyzer.hardware.cards import cuda_total_bytes, find_card
from tests.backends.programs import analyze, stages

MIB = 2**20


def array(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def peak(function, *arguments, **options):
    return floodmark.analyze(function, args=arguments, device="A100 40GB", **options).peak_bytes


def test_a_donated_argument_gives_its_buffer_to_the_result():
    assert peak(jax.jit(jnp.tanh), array(1024, 1024)) == 8 * MIB
    assert peak(jax.jit(jnp.tanh, donate_argnums=0), array(1024, 1024)) == 4 * MIB


def test_the_batch_is_found_among_the_arguments():
    step = jax.jit(lambda weights, data: jnp.tanh(data[0] @ weights["w"]) - data[1])
    arguments = {"w": array(8, 256)}, (array(8, 8), array(8, 256))
    report = floodmark.analyze(step, args=arguments, batch=1024, device="T4").to_dict()
    assert (report["breakdown"]["weights"], report["breakdown"]["inputs"]) == (8 * 256 * 4, 1024 * (8 + 256) * 4)


def test_a_scan_keeps_each_step_for_its_gradient_and_remat_keeps_only_the_carry():
    def gradient(steps, wrap):
        def loss(x):
            return jax.lax.scan(wrap(lambda h, _: (jnp.sin(jnp.sin(jnp.sin(h))), None)), x, length=steps)[0].sum()

        return peak(jax.jit(jax.grad(loss)), array(512, 512))

    assert gradient(2000, lambda f: f) - gradient(1000, lambda f: f) == 1000 * 3 * MIB  # a cosine for each sine
    assert gradient(2000, jax.checkpoint) - gradient(1000, jax.checkpoint) == 1000 * MIB


def test_a_custom_derivative_keeps_what_it_says():
    f = jax.custom_vjp(jnp.sin)
    f.defvjp(lambda x: (jnp.sin(x), x > 0), lambda kept, g: (g * kept,))

    def gradient(steps):
        loss = lambda x: jax.lax.scan(lambda h, _: (f(h), None), x, length=steps)[0].sum()  # noqa: E731
        return peak(jax.jit(jax.grad(loss)), array(1024, 1024))

    assert gradient(200) - gradient(100) == 100 * MIB  # a byte for each element


def test_an_op_with_no_rule_is_named():
    report = floodmark.analyze(jax.jit(jnp.linalg.cholesky), args=[array(1024, 1024)], device="T4").to_dict()
    assert report["fits"] is None and "cholesky" in report["gaps"][0]["reason"]


def test_three_quarters_of_the_card_are_used_unless_the_environment_says_more(monkeypatch):
    function, x = jax.jit(jnp.tanh, donate_argnums=0), array(12 * 256, 1024, 1024)  # 12 of the T4's 15 GiB
    assert not floodmark.analyze(function, args=[x], device="T4").fits
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    assert floodmark.analyze(function, args=[x], device="T4").fits


def test_flash_attention_needs_ampere_and_half_precision():
    def attention():
        x = keras.Input((4096, 64))
        return keras.Model(x, L.MultiHeadAttention(2, 32)(x, x))

    def holds_scores(device, precision):
        report = floodmark.analyze(attention, batch=4, loss="mse", device=device, precision=precision)
        return report.peak_bytes > 4 * 2 * 4096 * 4096 * 2

    cases = ("A100 40GB", "mixed_bfloat16"), ("A100 40GB", "float32"), ("T4", "mixed_float16")
    assert [holds_scores(*case) for case in cases] == [False, True, True]


def test_a_layout_map_splits_weights_and_data_parallelism_splits_the_batch():
    def build(sharded=0):
        if sharded:
            mesh = keras.distribution.DeviceMesh((1, 4), ("batch", "model"), keras.distribution.list_devices())
            layouts = keras.distribution.LayoutMap(mesh)
            layouts[".*kernel"] = (None, "model")
            keras.distribution.set_distribution(keras.distribution.ModelParallel(layout_map=layouts))
        return keras.Sequential([keras.Input((1024,)), L.Dense(1024, use_bias=False)])

    def parts(sharded):
        report = floodmark.analyze(
            build, dims={"sharded": 1} if sharded else {}, batch=1024, gpus=4, device="T4", mode="inference"
        )
        return [report.to_dict()["breakdown"][key] for key in ("weights", "inputs")]

    assert (parts(0), parts(1)) == ([4 * MIB, MIB], [MIB, 4 * MIB])


@pytest.mark.parametrize("model", ["sharded.py:mlp", "held_out.py:generator"])
def test_split_slots_and_transposed_convolutions_are_as_the_compiler_has_them(model):
    case = [case for case in all_cases().values() if case.suite == "jax" and case.facts["model"] == model][-1]
    assert replay(case) == pytest.approx(case.measured, rel=0.1)


def test_a_loop_that_does_not_donate_holds_the_state_three_times(tmp_path):
    code = """
        import jax, keras, numpy as np
        model = keras.Sequential([keras.Input((8192,)), keras.layers.Dense(8192, use_bias=False, name="only")])
        model(np.zeros((1, 8192), "float32"))
        loss = lambda weights, x: model.stateless_call(weights, [], x)[0].sum()
        step = jax.jit(lambda w, x: jax.tree.map(lambda a, b: a - b, w, jax.grad(loss)(w, x)), donate_argnums=DONATED)
        weights = [v.value for v in model.trainable_variables]
        for _ in range(100_000):
            weights = step(weights, np.zeros((2, 8192), "float32"))
        model.trainable_variables[0].assign(weights[0])
    """
    report = analyze(tmp_path, code.replace("DONATED", "()"), batch=4)
    assert stages(report) == [("prediction", 3, 1), ("training", 8, 4)] and not report["warnings"]
    size = 8192 * 8192 * 4
    assert report["stages"][0]["peak_bytes"] == pytest.approx(size, rel=0.03)
    assert report["peak_bytes"] == pytest.approx(3 * size, rel=0.03)  # the model's own, the argument and the result
    assert analyze(tmp_path, code.replace("DONATED", "0"))["breakdown"]["weights"] == size


def test_a_program_without_keras_allocates_no_large_weight(tmp_path):
    code = """
        import jax, jax.numpy as jnp
        print(jax.devices("gpu"))
        weights = {"w": jax.random.normal(jax.random.key(0), (10**5, 10**6)) * 0.01}
        x = jax.jit(lambda x: x + 1)(jnp.zeros((8, 10**5)))
        assert float(x[0, 0]) == 1
        jax.jit(lambda weights, x: x @ weights["w"])(weights, x)
    """
    report = analyze(tmp_path, code)
    assert (stages(report), report["breakdown"]["weights"]) == ([("prediction", 6, 8)], 4 * 10**11)


JITTED = """
    import jax, jax.numpy as jnp, numpy as np
    weights = {"w": jnp.zeros((2048, 2048)), "b": jnp.zeros(7)}
    forward = jax.jit(lambda weights, x: x @ weights["w"])
    gradients = jax.jit(jax.grad(lambda weights, x: jnp.tanh(forward(weights, x)).sum()))
    step = lambda rows: gradients(weights, np.zeros((rows, 2048), "float32"))
"""


def test_a_larger_batch_is_a_stage_though_the_program_holds_less_beside_it(tmp_path):
    code = JITTED + "    kept = [step(1), step(1)]\n    del kept\n    step(100)"
    assert 100 in [batch for *_, batch in stages(analyze(tmp_path, code))]


def test_an_update_that_is_jitted_by_itself_holds_three_sets_of_weights(tmp_path):
    code = JITTED + "    weights = jax.jit(lambda a, b: jax.tree.map(jnp.subtract, a, b))(weights, step(1))"
    report = analyze(tmp_path, code)
    assert report["peak_bytes"] == pytest.approx(3 * 16 * MIB, rel=0.01) and report["parameters"] == 2048**2 + 7


def test_results_that_a_skipped_loop_keeps_all_count(tmp_path):
    code = JITTED + "    kept = [forward(weights, np.zeros((128, 2048), 'float32')) for _ in range(1000)]"
    assert analyze(tmp_path, code)["peak_bytes"] == pytest.approx((1000 + 16 + 1) * MIB, rel=0.01)


def test_the_card_shows_its_share_unless_the_pool_grows(monkeypatch):
    def card():
        double = jax.jit(lambda x: 2 * x)
        report = floodmark.analyze(double, args=[jax.ShapeDtypeStruct((2**24,), "float32")], device="A100 40GB")
        return report.to_dict()["devices"]["gpu"]

    assert card()["reserved_bytes"] == 0.75 * cuda_total_bytes(find_card("A100 40GB"))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    assert 2 * 2**26 <= card()["reserved_bytes"] <= 4 * 2 * 2**26  # the argument and the result, in regions that double


def attention(dtype, card, *masks):
    x = jax.ShapeDtypeStruct((2, 512, 4, 64), dtype)
    step = jax.jit(
        lambda q, *masks: jax.nn.dot_product_attention(q, q, q, None, *masks or [None], implementation="cudnn")
    )
    return floodmark.analyze(step, args=[x, *masks], device=card).peak_bytes


@pytest.mark.parametrize(("dtype", "card"), [("float32", "A100"), ("float16", "T4")])
def test_cudnn_attention_raises_where_the_real_one_does(dtype, card):
    with pytest.raises(floodmark.FloodmarkError, match="cuDNN's attention needs"):
        attention(dtype, card)


def test_a_mask_by_position_becomes_a_bias():
    mask = jax.ShapeDtypeStruct((2, 4, 512, 512), "bool")
    assert attention("float16", "A100", mask) - attention("float16", "A100") >= 2 * 4 * 512 * 512 * (1 + 2)
