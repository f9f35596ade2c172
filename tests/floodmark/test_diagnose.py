import json
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import keras
import pytest
from keras import layers
from onnx import TensorProto, helper

import floodmark
from floodmark import FloodmarkError
from tests.floodmark.schemas import validate
from tests.frontends.mutations import mutations


def oom(*shape, node=""):
    where = "on /job:localhost/replica:0/task:0/device:GPU:0 by allocator GPU_0_bfc"
    return f"OOM when allocating tensor with shape{list(shape)} and type float {where}\n[[{{{{node {node}}}}}]]"


def compiled(shape, *stack, optimizer="adam"):
    model = keras.Sequential([keras.Input(shape), *stack])
    model.compile(optimizer, "mse")
    return model


def wide_images():
    first, second = (layers.Conv2D(64, k, padding="same", activation="relu", name=n) for k, n in ((3, "a"), (2, "b")))
    return compiled((512, 384, 3), first, second, layers.GlobalAveragePooling2D(), layers.Dense(10, name="head"))


def flattened():
    return compiled((200, 200, 8), layers.Flatten(), layers.Dense(2048, name="huge"), layers.Dense(2, name="head"))


def sequence():
    return compiled((50, 6), layers.Dense(20, name="lift"), layers.LSTM(30, name="memory"), layers.Dense(1))


@cache
def loaded(build):
    return floodmark.load(build, batch=32, device="8GiB")


def diagnose(build, log, **options):
    result = floodmark.diagnose(build and loaded(build), log=log, **options).to_dict()
    validate(result, "diagnose")
    return result


@pytest.mark.parametrize(
    ("build", "log", "expected"),
    [
        (wide_images, oom(32, 512, 384, 64), ["a", "b"]),
        (wide_images, oom(32, 64, 512, 384), ["a", "b"]),
        (wide_images, oom(32, 64, 512, 384, node="gradient_tape/model/b/Conv2D"), ["b"]),
        (wide_images, oom(32, 64, 513, 385), ["b"]),  # a 2 x 2 kernel is padded on one side
        (wide_images, oom(64, 3, 3, 3), ["a"]),
        (sequence, oom(50, 32, 20), ["lift"]),
        (sequence, oom(32 * 50, 20), ["lift"]),
        (sequence, oom(32, 50, 4 * 30), ["memory"]),
        (sequence, f"Ran out of memory trying to allocate {32 * 50 * 20 * 4 / 1024:.1f}KiB.", ["lift"]),
    ],
)
def test_the_failed_tensor_is_found_in_any_layout(build, log, expected):
    assert diagnose(build, log, runtime="tensorflow")["failed_layers"] == expected


def test_the_cause_need_not_be_the_tensor_that_failed():
    result = diagnose(flattened, oom(32, 2))  # 320,000 x 2,048 weights are 2.4 GiB, and Adam keeps two more of each
    assert (result["failed_layers"], result["cause"], result["cause_layers"]) == (["head"], "optimizer_state", ["huge"])
    assert result["fits"] is False


def test_without_slots_the_weights_are_the_cause():
    assert diagnose(flattened, oom(320_000, 2048), optimizer="sgd", device="4GiB")["cause"] == "weights"


def test_large_feature_maps_are_the_cause():
    result = diagnose(wide_images, oom(32, 64, 512, 384))  # 1.5 GiB each
    assert result["cause"] == "activations"
    assert set(result["cause_layers"]) & {"a", "b"}


def test_a_model_that_fits_easily_points_to_the_environment():
    result = diagnose(sequence, oom(32, 50, 20))
    assert (result["cause"], result["cause_layers"], result["fits"]) == ("environment", [], True)


def test_a_card_that_was_taken_points_to_the_environment():
    assert diagnose(flattened, oom(320_000, 2048) + f"\nLimit: {2**30}", device="24GiB")["cause"] == "environment"


def held(asked, tensors, free):
    figures = (
        f"8.00 GiB total capacity; {tensors} GiB already allocated; {free} GiB free; {tensors} GiB reserved in total"
    )
    return f"CUDA out of memory. Tried to allocate {asked} GiB (GPU 0; {figures})"


def convolved():
    return compiled((16, 16, 3), layers.Conv2D(4, 3), layers.GlobalAveragePooling2D())


@pytest.mark.parametrize(
    ("build", "log", "reason", "cause"),
    [
        (convolved, held(20, 0.1, 7), "workspace", "scratch"),
        (sequence, held(20, 0.1, 7), "request_too_large", None),
        (sequence, held(0.01, 7.5, 0), "leftovers", "environment"),
        (sequence, held(0.01, 0.1, 0), "other_process", "environment"),
        (flattened, held(2.44, 0.1, 0), "full", "optimizer_state"),  # it would not fit on a free card either
        (flattened, "DataLoader worker (pid 7) is killed by signal: Bus error.", "shared_memory", "environment"),
    ],
)
def test_the_log_s_figures_are_weighed_against_the_model(build, log, reason, cause):
    result = diagnose(build, log + "\n", backend="tensorflow")
    assert (result["reason"], result["cause"]) == (reason, cause)
    assert "keras" not in " ".join(result["next_steps"])


def test_the_text_leads_with_the_cause_and_ends_within_30_lines():
    found = floodmark.diagnose(loaded(wide_images), log=oom(48, 64, 512, 384))
    lines = str(found).splitlines()
    assert "The cause is the activations" in lines[0]
    assert "What to do" in lines and len(lines) <= 30


@pytest.mark.parametrize(
    "log", [oom(9_000_000, 50, 6), "Unable to allocate array with shape (9000000, 50, 238) and data type float64"]
)
def test_an_array_of_all_the_samples_is_the_dataset(log):
    assert diagnose(sequence, log)["cause"] == "dataset"


def array(*shape):
    return f"MemoryError: Unable to allocate array with shape {shape} and data type float32"


COPY = "Failed copying input tensor in order to run _EagerConst: Dst tensor is not initialized."
ALLOCATOR = "Allocator (GPU_0_bfc) ran out of memory trying to allocate {} requested by op _EagerConst\n"
CAPPED = "CUDA out of memory. Tried to allocate 1.00 GiB (GPU 0; 24.00 GiB total capacity; 2.00 GiB already allocated; "


@pytest.mark.parametrize(
    ("log", "cause", "words"),
    [
        (array(30_000, 224, 224, 3), "dataset", "no batch size helps"),
        (array(64, 26, 26, 3, 371), None, "one batch"),
        (array(20_000, 30_000, 3), None, "one sample"),
        (f"op_kernel.cc:1751] Resource exhausted: {array(64, 26, 26)}", "inputs", "smaller batch"),
        (f"model.load_weights(path)\n{array(25_088, 4096)}", "weights", "loaded"),
        (COPY, None, "may be the dataset"),
        (f"model.fit(x, y)\n{COPY}", "dataset", "copied whole"),
        (ALLOCATOR.format("4.00GiB") + COPY, "dataset", "copied whole"),
        (ALLOCATOR.format("4.00MiB") + f"model.fit(x, y)\n{COPY}", None, "one batch"),
        ("Status: CUDA driver version is insufficient for CUDA runtime version", "environment", "Update the driver"),
        ("Available memory of 10 is smaller than requested bytes of 4096", "environment", "gpu_mem_limit"),
        (f"{CAPPED}20.00 GiB free; 2.40 GiB allowed; 2.00 GiB reserved in total", "environment", "memory_fraction"),
        (f"Created device GPU:0 with 2048 MB memory\n{oom(3, 5)}", "environment", "memory_limit"),
        (f"Failed to allocate memory for requested buffer of size {2**62}", None, "corrupt"),
        (
            "Can't reduce memory use below 10.64GiB (11428802214 bytes) by rematerialization; only reduced to 71.27GiB",
            None,
            "needs 71.3 GiB even with recomputation, against a limit of 10.6 GiB",
        ),
        ("OOM when allocating tensor with shape[32,6", None, "cannot be read"),
    ],
)
def test_a_cause_is_named_only_on_evidence(log, cause, words):
    result = diagnose(None, log + "\n")
    assert result["cause"] == cause
    assert words in " ".join(result["explanation"])
    assert ("no batch size helps" in str(result)) == (cause == "dataset")


def test_a_small_foreign_array_is_not_the_dataset_of_a_model_either():
    assert diagnose(sequence, array(16, 700, 700, 3))["cause"] is None


def test_the_batch_is_taken_from_the_log():
    result = diagnose(wide_images, oom(48, 64, 512, 384))
    assert result["failed_layers"] == ["a", "b"]
    assert any("batch 48" in sentence for sentence in result["assumptions"])


def test_a_log_of_another_model_gets_a_warning():
    result = diagnose(sequence, oom(7, 13, 17))
    assert result["failed_layers"] == []
    assert any("No tensor of this model" in sentence for sentence in result["warnings"])


def test_an_onnx_node_is_found_by_name():
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 2**28]) for name in "xy")
    nodes = [helper.make_node("Exp", ["x"], ["h"], "first"), helper.make_node("Sin", ["h"], ["y"], "second")]
    model = helper.make_model(helper.make_graph(nodes, "g", [x], [y]), opset_imports=[helper.make_opsetid("", 17)])
    log = f"running Sin node. Name:'second' Status: Failed to allocate memory for requested buffer of size {2**32}"
    result = floodmark.diagnose(model, log=log, batch=4, host_memory="8GiB").to_dict()
    assert (result["device"], result["failed_layers"], result["cause"]) == ("cpu", ["second"], "activations")


def test_the_ten_percent_line_is_called_a_warning():
    result = diagnose(None, "Allocation of 5000000000 exceeds 10% of system memory.")
    assert (result["failed_bytes"], result["cause"]) == (None, None)
    assert any("mere warning" in sentence and "4.7 GiB" in sentence for sentence in result["explanation"])


def test_the_command_needs_no_model_and_no_framework():
    code = "import sys; sys.modules.update(tensorflow=None, onnx=None); from floodmark.cli import main; main()"
    command = [sys.executable, "-c", code, "diagnose", "--log", "-", "--json"]
    result = json.loads(subprocess.run(command, input=oom(3, 5), capture_output=True, text=True, check=True).stdout)
    assert (result["failed_bytes"], result["device"], result["cause"]) == (3 * 5 * 4, "gpu", None)


def test_damaged_logs_give_a_diagnosis_or_a_clear_error():
    done = 0
    for log in mutations(oom(32, 50, 20, node="lift/MatMul") + "\nLimit: 1000000\nInUse: 5", 300):
        with suppress(FloodmarkError):
            done += bool(str(floodmark.diagnose(log=log + "\n")))
    assert done > 100


@pytest.mark.parametrize(
    ("name", "size", "cause", "words"),
    [
        ("executor", 500 * 100 * 20_000 * 4, None, "had 14.0 GiB of the card"),
        ("xla", 42_762_862_080, None, "needs 39.8 GiB even with recomputation"),
        ("dataset", 2**19 * 32 * 32 * 4, "dataset", "copied whole to the GPU"),
        ("onnxruntime", 4096 * 1024 * 1024 * 4, None, "the card's if the session uses one"),
    ],
)
def test_the_runtimes_own_logs_from_a_stub_gpu(name, size, cause, words):
    found = floodmark.diagnose(log=Path(__file__).parents[1] / "frontends" / "data" / "logs" / f"{name}.txt")
    assert (found.failed_bytes, found.cause) == (size, cause)
    assert words in " ".join(found.to_dict()["explanation"])
