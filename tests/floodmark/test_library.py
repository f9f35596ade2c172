"""What programs that call floodmark rely on."""

import gc
import inspect
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import pytest

import floodmark
from floodmark.cli import commands
from floodmark.options import Options

OF_LANGUAGE_MODELS, OF_SESSIONS = "prompt new_tokens lora quantize", "ort_arena ort_memory_pattern ort_memory_reuse"
KEYWORDS = (
    "mode batch dims input_shape device gpus backend runtime ort_optimization order optimizer loss precision place "
    "host_memory dataset by custom_objects trust stage no_cache args concurrency workers verbose"
)
FLAGS = (
    "--mode --batch --dim --input-shape --device --runtime --ort-optimization --optimizer --loss --precision --place "
    "--order --host-memory --dataset --by --custom-objects --trust --stage --gpus --backend --json --no-cache "
    "--concurrency --workers --verbose -v"
)


def small():
    return keras.Sequential([keras.Input((8,)), keras.layers.Dense(16), keras.layers.Dense(2)])


def test_the_public_names():
    def members(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    classes = {"Advice", "Comparison", "Diagnosis", "FloodmarkError", "Model", "Report", "Solution"}
    calls = {
        "analyze": ["model", "options"],
        "load": ["model", "options"],
        "solve": ["model", "for_", "options"],
        "advise": ["model", "options"],
        "compare": ["before", "after", "max_growth", "options"],
        "diagnose": ["model", "log", "options"],
    }
    assert set(floodmark.__all__) == classes | set(calls)
    assert {name: list(inspect.signature(getattr(floodmark, name)).parameters) for name in calls} == calls
    assert set(Options.__annotations__) == {*KEYWORDS.split(), *OF_LANGUAGE_MODELS.split(), *OF_SESSIONS.split()}
    assert members(floodmark.Model) == {"to_networkx"}
    report = {"peak_bytes", "peak_range_bytes", "required_bytes", "fits", "to_dict", "from_dict", "to_html"}
    assert members(floodmark.Report) == report | {"complete", "gaps", "to_trace"}


def test_the_commands_and_their_flags():
    flags = {name: {o for p in c.params for o in p.opts if o[0] == "-"} for name, c in commands.commands.items()}
    common = {*FLAGS.split(), *(f"--{x}".replace("_", "-") for x in f"{OF_LANGUAGE_MODELS} {OF_SESSIONS}".split())}
    assert flags == {
        "analyze": common | {"--html", "--trace"},
        "solve": common | {"--html", "--for"},
        "advise": common | {"--html"},
        "compare": common | {"--html", "--max-growth"},
        "diagnose": common | {"--log"},
        "devices": {"--json"},
    }


def test_importing_and_asking_for_help_load_no_framework():
    code = (
        "import sys, floodmark.cli; floodmark.cli.commands.main(['--help'], standalone_mode=False);"
        "sys.exit(any(name in sys.modules for name in ('tensorflow', 'keras', 'onnx')))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_a_call_prints_nothing_and_changes_nothing(capfd):
    def noisy():
        print("building")
        keras.config.set_dtype_policy("mixed_bfloat16")
        return small()

    environment = dict(os.environ)
    floodmark.analyze(noisy)
    assert capfd.readouterr() == ("", "")
    assert dict(os.environ) == environment
    assert keras.config.dtype_policy().name == "float32"


class BuiltOnFirstCall(keras.Layer):
    def __init__(self):
        super().__init__()
        self.inner = keras.layers.Dense(3)

    def call(self, x):
        return self.inner(x)


def test_the_caller_can_still_build_layers_that_make_their_weights_late():
    def build():
        return keras.Sequential([keras.Input((8,)), BuiltOnFirstCall()])

    build()  # leaves Keras an empty list of variables to initialise, which a call must not fill
    floodmark.analyze(build)
    assert build().count_params() == 9 * 3


def test_other_threads_keep_their_output_and_their_random_numbers(capsys):
    drawn = []

    def other():
        print("from another thread")
        drawn.append(random.random())

    def build():
        with ThreadPoolExecutor(1) as second:
            second.submit(other).result()
        return small()

    with ThreadPoolExecutor(1) as first:
        random.seed(5)
        first.submit(floodmark.analyze, build).result()
    expected = random.Random(5)
    assert [*drawn, random.random()] == [expected.random(), expected.random()]
    assert capsys.readouterr().out == "from another thread\n"


def test_threads_get_what_one_thread_gets():
    def analyze(batch):
        return floodmark.analyze(small, batch=batch).to_dict()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(analyze, range(1, 7))) == list(map(analyze, range(1, 7)))


def test_calls_leave_no_objects_behind():
    def objects_after(calls):
        for _ in range(calls):
            floodmark.analyze(small)
        gc.collect()
        return len(gc.get_objects())

    settled = objects_after(3)
    assert objects_after(10) - settled < 100


def test_a_loaded_model_keeps_its_options_and_gives_its_graph():
    model = floodmark.load(small, mode="inference", batch=5)
    assert floodmark.analyze(model, batch=7).to_dict() == floodmark.analyze(small, mode="inference", batch=7).to_dict()
    assert (5, 16) in {facts["shape"] for *_, facts in model.to_networkx().edges(data=True)}


@pytest.mark.parametrize("model", [None, 3, "no such file.onnx"])
def test_what_is_not_a_model_is_refused(model):
    with pytest.raises(floodmark.FloodmarkError):
        floodmark.analyze(model)


@pytest.mark.parametrize(("memory", "fits"), [(29, False), (32, True)])
def test_a_dataset_needs_room_for_three_copies(memory, fits):
    host = floodmark.analyze(dataset=f"10x{2**30}:uint8", host_memory=f"{memory}GiB").to_dict()["devices"]["cpu"]
    assert (host["fits"], host["peak_bytes"]) == (fits, 3 * 10 * 2**30)
