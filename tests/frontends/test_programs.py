"""Every step that a program runs is a stage."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import floodmark
from floodmark import FloodmarkError, Report
from floodmark.cli import commands
from tests.floodmark.schemas import validate
from tests.frontends.scripts import START, stages, write


def analyze(folder, code, **options):
    report = floodmark.analyze(write(folder, code), **options).to_dict()
    validate(report)
    return report


def test_each_call_is_a_stage_and_the_lines_after_it_run(tmp_path):
    code = """
        model = mlp(); assert type("WithoutInit", (keras.Layer,), {})(name="own").get_config()["name"] == "own"
        history = model.fit(x, y, 20, epochs=3, validation_split=0.25, validation_batch_size=7)
        assert [len(history.history[name]) for name in ("loss", "mae", "val_loss", "val_mae")] == [3] * 4
        loss, mae = model.evaluate(x, y, batch_size=30)
        assert model.predict(x, batch_size=40).argmax(-1).shape == (100,)
        for _ in range(100_000):
            loss, mae = model.train_on_batch(x[:5], y[:5])
        assert model.test_on_batch(x[:6], y[:6], return_dict=True).keys() == {"loss", "mae"}
        model.save("never.keras")
        assert keras.models.load_model("never.keras").predict_on_batch(x[:9]).shape == (9, 2)
    """
    report = analyze(tmp_path, code)
    assert stages(report) == [
        *(("training", 2, 20), ("validation", 2, 7), ("evaluation", 4, 30), ("prediction", 5, 40)),
        *(("training", 7, 5), ("evaluation", 8, 6), ("prediction", 10, 9)),
    ]
    assert (report["warnings"], report["complete"]) == ([], True)


@pytest.fixture(scope="module")
def wide_validation(tmp_path_factory):
    code = """
        open(__file__ + ".needed").close()
        x, y = np.zeros((4096, 4), "float32"), np.zeros((4096, 2), "float32")
        mlp(1_000_000).fit(x, y, 8, validation_data=(x, y), validation_batch_size=4096)
    """
    path = write(tmp_path_factory.mktemp("wide"), code)
    (needed := Path(f"{path}.needed")).touch()
    floodmark.analyze(program := floodmark.load(path, device="T4"))
    needed.unlink()  # a second run would fail
    return program


def test_the_verdict_is_that_of_the_worst_stage(wide_validation):
    worst, first = (floodmark.analyze(wide_validation, stage=stage) for stage in (None, 1))
    assert (worst.fits, worst.to_dict()["batch"], worst.to_dict()["stage"]) == (False, 4096, 2)
    assert worst.peak_bytes > 4096 * 1_000_000 * 4
    assert (first.fits, first.to_dict()["batch"], first.to_dict()["devices"]["gpu"]["fits"]) == (False, 8, True)
    assert str(first).startswith("Does not fit: the validation at train.py:10 needs")
    assert "This stage alone: Fits on the T4" in str(first)
    assert str(Report.from_dict(first.to_dict())) == str(first)
    with pytest.raises(FloodmarkError, match="no stage 3"):
        floodmark.analyze(wide_validation, stage=3)


def test_solve_and_advise_name_the_line_and_the_program_runs_once(wide_validation):
    program = wide_validation
    solution = floodmark.solve(program, stage=2)
    assert [floodmark.analyze(program, stage=2, batch=solution.value + more).fits for more in (0, 1)] == [True, False]
    assert "Change the batch of the validation at train.py:10, now 4,096." in solution.to_dict()["explanation"]
    row = next(row for row in floodmark.advise(program).to_dict()["advice"] if row["kind"] == "batch")
    assert (row["line"], row["fits"], row["code"].split(" = ")[0]) == (10, True, "validation_batch_size")


def test_predict_piles_up_its_results_and_earlier_models_stay(tmp_path):
    code = """
        first = mlp(3000, 3000)
        scores = mlp(outputs=50_000).predict(np.zeros((100_000, 4), "float32"))
        assert (scores.shape, (scores > 0.5).argmax(-1).shape) == ((100_000, 50_000), (100_000,))
        mlp().fit(x, y)
    """
    program, results = floodmark.load(write(tmp_path, code), device="T4"), 100_000 * 50_000 * 4
    predicting, fitting = (floodmark.analyze(program, stage=stage).to_dict() for stage in (1, 2))
    assert predicting["peak_bytes"] == pytest.approx(2 * results, rel=0.002)  # the batches, and their concatenation
    assert predicting["devices"]["cpu"]["peak_bytes"] == pytest.approx(results, rel=0.001)
    assert fitting["breakdown"]["weights"] == 4 * (3001 * 3000 + 3001 * 2 + 5 * 8 + 9 * 2)
    assert fitting["devices"]["cpu"]["breakdown"]["dataset"] == pytest.approx(results, rel=0.001)


def test_a_stream_gives_its_largest_batch_or_a_gap(tmp_path):
    code = """
        model = keras.Sequential([keras.Input((None, 4)), L.Dense(2), L.GlobalAveragePooling1D()])
        model.compile("sgd", "mse")
        batch = lambda size, steps: (np.zeros((size, steps, 4)), y[:size])
        model.fit(batch(6, steps) for steps in [3] * 50 + [900, 3])
        class Batches(keras.utils.PyDataset):
            def __len__(self): return 9
            def __getitem__(self, index): return batch(10 + (index == 4), 5)
        model.fit(Batches())
        model.fit(tf.data.Dataset.from_tensor_slices(batch(100, 2)).batch(12).repeat(), steps_per_epoch=9)
        model.fit(batch(2, 2 + n // 10**6) for n in range(10**9))
        model.fit(batch(3, 2) for _ in range(10**9))
    """
    report = analyze(tmp_path, code, stage=1)
    assert [stage[1:] for stage in stages(report)] == [(4, 6), (8, 11), (9, 12), (10, 2), (11, 3)]
    assert report["breakdown"]["inputs"] == 4 * 6 * (900 * 4 + 2)
    assert [(gap["kind"], gap["line"]) for gap in report["gaps"]] == [("data", 17)]


EAGER = """
    model, optimizer = mlp(2048, 2048, 2048), keras.optimizers.SGD(momentum=0.9)
    {decorator}
    def step(a):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(a + tf.random.normal(a.shape)) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    for _ in range(3):
        step(tf.zeros(({batch}, 2048)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the meter needs glibc")
@pytest.mark.slow
def test_an_eager_step_is_as_in_a_real_run(tmp_path, request):
    path = write(tmp_path, EAGER.format(decorator="", batch=1024))
    meter = [sys.executable, request.config.rootpath / "benchmarks/meters/measure_program.py", path, "live"]
    report = floodmark.analyze(path).to_dict()
    assert report["runtime"] == "tensorflow_eager"
    assert report["peak_bytes"] == pytest.approx(int(subprocess.check_output(meter)), rel=0.02)


@pytest.mark.parametrize("decorator", ["", "@tf.function"])
@pytest.mark.slow
def test_a_step_at_another_batch_is_as_one_written_for_it(tmp_path, decorator):
    """At batch 2,048, activations have the shape of the weights."""
    scaled = analyze(tmp_path, EAGER.format(decorator=decorator, batch=2048), batch=5000)
    assert scaled["peak_bytes"] == analyze(tmp_path, EAGER.format(decorator=decorator, batch=5000))["peak_bytes"]


@pytest.mark.slow
def test_long_loops_end_and_their_rare_steps_are_found(tmp_path):
    code = """
        class Trainer:
            def __init__(self):
                self.maker, self.critic, self.optimizer = mlp(outputs=4), mlp(), keras.optimizers.Adam()
            @tf.function
            def step(self, noise):
                with tf.GradientTape() as one, tf.GradientTape() as other:
                    loss = tf.reduce_mean(self.critic(self.maker(noise)))
                ours, theirs = self.maker.trainable_weights, self.critic.trainable_weights
                self.optimizer.apply(one.gradient(loss, ours) + other.gradient(loss, theirs), ours + theirs)
        trainer, every, kept, wide = Trainer(), 70_000, [], mlp(outputs=1000)
        for step in range(100_000):
            trainer.step(x[:16])
            if (step + 1) % every == 0:
                trainer.critic(x[:77])
        for batch in (x[:size] for size in [3] * 5000 + [50, 3]):
            trainer.maker(batch)
        while True:
            trainer.step(x[:17])
        for _ in range(50_000):
            kept.append(wide(x[:10]))
    """
    report = analyze(tmp_path, code)
    assert stages(report) == [
        *(("training", 12, 16), ("prediction", 14, 77), ("prediction", 16, 50)),
        *(("training", 18, 17), ("prediction", 20, 10)),
    ]
    assert report["peak_bytes"] == pytest.approx(50_000 * 10 * 1000 * 4, rel=0.001)


def test_an_error_inside_a_traced_function_shows_its_cause_and_a_script_finds_no_ipython(tmp_path):
    code = """
        import tensorflow as tf
        @tf.function
        def step(model, x):
            return model(x) + get_ipython()
        step(mlp(), x)
        mlp().fit(x, y)
    """
    with pytest.raises(FloodmarkError, match="NameError: name 'get_ipython' is not defined"):
        analyze(tmp_path, code)


def test_arguments_follow_two_dashes(tmp_path):
    path = write(tmp_path, "assert sys.argv[1] == '--batch'\nmlp().fit(x, y, int(sys.argv[2]))")
    done = CliRunner().invoke(commands, ["analyze", path, "--json", "--", "--batch", "9"], standalone_mode=False)
    assert json.loads(done.stdout)["batch"] == 9


def test_a_notebook_and_its_export_skip_magics_and_shell_lines(tmp_path):
    marker = tmp_path / "touched"
    cells = [
        f"%matplotlib inline\n!touch {marker}\n{START}",
        f"%%bash\ntouch {marker}",
        "from IPython.core.magic import register_cell_magic\nregister_cell_magic(lambda line, cell: 0)\n"
        "for _ in range(2):\n    !ls\nfiles = !ls\nodd = (7\n  % 2)\nmlp?",
        "%%time\nmlp().fit(x, y, 10 + odd)\n!python other.py",
        f"get_ipython().system('touch {marker}')\nget_ipython().run_cell_magic('time', '', 'mlp().predict(x, 12)')",
    ]
    notebook = {"cells": [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]}
    (tmp_path / "a.ipynb").write_text(json.dumps(notebook))
    report = floodmark.analyze(tmp_path / "a.ipynb").to_dict()
    found = [(stage["file"], stage["line"], stage["batch"]) for stage in report["stages"]]
    assert found == [("a.ipynb[4]", 2, 11), ("a.ipynb[5]", 2, 12)]
    assert [(gap["kind"], gap["file"], gap["line"]) for gap in report["gaps"]] == [("process", "a.ipynb[4]", 3)]
    assert not marker.exists()


def test_the_magic_analyses_a_cell_and_leaves_the_kernel_alone(tmp_path):
    code = f"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
earlier = "open('log', 'a').write('once'); size = 13"
for cell in ("%load_ext floodmark", earlier, "1 / 0"):
    shell.run_cell(cell, store_history=True)
report = shell.run_cell_magic("floodmark", "--device T4", {START + "mlp().fit(x, y, size)"!r})
assert (report.fits, report.to_dict()["batch"], "mlp" in shell.user_ns) == (True, 13, False)
"""
    environment = {**os.environ, "IPYTHONDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True, capture_output=True)
    assert (tmp_path / "log").read_text() == "once"


def test_keras_2_runs_as_that_version_would(tmp_path):
    code = """
        import tf_keras
        model = tf_keras.Sequential([tf_keras.layers.Embedding(10**6, 512), tf_keras.layers.LSTM(8)])
        model.compile("adam", "mse")
        model.fit(np.zeros((64, 30), "int32"), np.zeros((64, 8)))
    """
    report = analyze(tmp_path, code, device="T4", by="op")
    assert (report["runtime"], report["runtime_version"].split("Keras ")[1][:2]) == ("tensorflow", "2.")
    assert report["breakdown"]["optimizer_state"] == pytest.approx(2 * 4 * 512 * 10**6, rel=0.001)
    assert any(op["type"].startswith("CudnnRNN") for op in report["ops"])


def test_keras_2_normalises_images_with_its_fused_kernel(tmp_path):
    code = """
        import tf_keras
        model = tf_keras.Sequential([tf_keras.layers.BatchNormalization()])
        model.compile("sgd", "mse")
        model.fit(np.zeros((8, 16, 16, 5), "float32"), np.zeros((8, 16, 16, 5)))
    """
    tensors = analyze(tmp_path, code, by="tensor")["tensors"]
    sizes = [x["bytes"] for x in tensors if "/FusedBatchNormV3:" in x["name"]]
    assert sizes[:2] == [8 * 16 * 16 * 5 * 4, 5 * 4]  # the result, and a mean for each channel


def test_steps_without_a_batch_size_cut_the_arrays_into_that_many_batches(tmp_path):
    code = """
    model = mlp()
    model.fit(x, y, epochs=3, steps_per_epoch=2, validation_data=(x, y), validation_steps=8)
    model.predict(x, steps=1)
    """
    found = stages(floodmark.analyze(write(tmp_path, code)).to_dict())
    assert found == [("training", 2, 100 // 2), ("validation", 2, 13), ("prediction", 3, 100)]
