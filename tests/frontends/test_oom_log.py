import textwrap
from contextlib import suppress

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from onnx import TensorProto, helper

from floodmark import FloodmarkError
from floodmark.analyzer.hardware.devices import GPU, HOST
from floodmark.frontends.logs.reading import parse_log, text_of_log
from tests.frontends.mutations import mutations

OOM = "OOM when allocating tensor with shape"
ON = "on /job:localhost/replica:0/task:0/device:"
BFC = "W bfc_allocator.cc:479] Allocator (GPU_0_bfc) ran out of memory trying to allocate"
OPTIONAL = f"{BFC} 3.10GiB with freed_by_count=0. The caller indicates that this is not a failure, but may mean gains."
WARNING = "W cpu_allocator_impl.cc:83] Allocation of 5000000000 exceeds 10% of free system memory."
ARENA = "[E:onnxruntime:] Non-zero status code returned while running Conv node. Name:'/a/Conv' Status Message:"
TORCH = "CUDA out of memory. Tried to allocate"
STAGING = f"Failed copying input tensor {ON}GPU:0 in order to run _EagerConst: Dst tensor is not initialized."

# The log, then its kind, bytes and device.
LOGS = [
    (f"torch.OutOfMemoryError: {TORCH} 1.50 GiB. GPU 0 has a total capacity of 8.00 GiB", "torch", 3 * 2**29, GPU),
    ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 77 bytes. Error code 12", "torch", 77, HOST),
    (f"ResourceExhaustedError (see above for traceback): {OOM}[7,11]", "tensor", 7 * 11 * 4, None),
    (f"{OOM}[7,11] and type half {ON}GPU:1 by allocator GPU_1_bfc", "tensor", 7 * 11 * 2, GPU),
    (f"{OOM}[7,11] and type double {ON}CPU:0 by allocator mklcpu [Op:Mul]", "tensor", 7 * 11 * 8, HOST),
    (f"{OOM}[7,11] and type int64 {ON}GPU:0 by allocator gpu_host_bfc", "tensor", 7 * 11 * 8, HOST),
    (f"{OOM}[] and type float {ON}GPU:0 by allocator GPU_0_bfc", "tensor", 4, GPU),
    ("OOM when allocating tensor of shape [7,11] and type float", "tensor", 7 * 11 * 4, None),
    (f"Ran out of memory trying to allocate 2.00MiB.  See logs.\n{OOM}[1024,1024]", "tensor", 2**20 * 2, GPU),
    (f"{OPTIONAL}\n{WARNING}\n(0) {OOM}[3,5]\n(1) {OOM}[9,9]", "tensor", 3 * 5 * 4, None),
    (f"{OOM}[{2**40},{2**40}]", "tensor", 2**82, None),
    (
        f"{OPTIONAL}\n{BFC} 1.50GiB (rounded to 1610612992)requested by op a/Mul\nfailed to allocate memory",
        "allocator",
        1610612992,
        GPU,
    ),
    (f"{BFC} 1.50GiB.  Current allocation summary follows.", "allocator", 3 * 2**29, GPU),
    (f"{BFC} 2.00GiB (rounded to 2147483648)requested by op _EagerConst\n{STAGING}", "copy", 2**31, GPU),
    (STAGING, "copy", None, GPU),
    ("ResourceExhaustedError: failed to allocate memory [Op:AddV2]", "tensor", None, None),
    (
        f"{BFC} 1.15GiB (rounded to 1234568192)\nOut of memory while trying to allocate 1234567999 bytes.",
        "xla",
        1234567999,
        GPU,
    ),
    ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2.50GiB.", "xla", 5 * 2**29, None),
    ("Failed to allocate request for 1.00GiB (1073741900B) on device ordinal 0", "xla", 1073741900, None),
    ("MemoryError: Unable to allocate array with shape (7, 11) and data type bool", "array", 77, HOST),
    ("Unable to allocate 654. MiB for an array with shape (26187,) and data type <U20", "array", 26187 * 80, HOST),
    (f"{ARENA} Failed to allocate memory for requested buffer of size 4096", "onnxruntime", 4096, None),
    (f"{ARENA} Available memory of 0 is smaller than requested bytes of 4096", "onnxruntime", 4096, None),
    (f"{ARENA} bad allocation", "onnxruntime", None, HOST),
    (f"{ARENA} CUDA failure 2: out of memory ; GPU=0", "onnxruntime", None, GPU),
    ("failed to allocate 3.00G (3221225472 bytes) from device: CUDA_ERROR_OUT_OF_MEMORY", "library", 3 * 2**30, GPU),
    (
        "Failed to allocate device memory of 1.00MiB (1048570 bytes): RESOURCE_EXHAUSTED: : CUDA_ERROR_OUT_OF_MEMORY",
        "library",
        1048570,
        GPU,
    ),
    ("Could not create cudnn handle: CUDNN_STATUS_ALLOC_FAILED", "library", None, GPU),
    (f"{WARNING}\nKilled", "killed", None, HOST),
    (f"{TORCH} more than 1EB memory.", "torch", 2**60, GPU),
    ("HIP out of memory. Tried to allocate 978.00 MiB. GPU 0 has", "torch", 978 * 2**20, GPU),
    ("MPS backend out of memory (MPS allocated: 13.55 GB). Tried to allocate 1.50 GB on", "torch", 3 * 2**29, GPU),
    ("RuntimeError: CUDA error: out of memory", "torch", None, GPU),
    ("RESOURCE_EXHAUSTED: Attempting to allocate 196.00M. That was not possible.", "xla", 196 * 2**20, GPU),
    ("Ran out of memory in memory space hbm. Used 55.25G of 31.25G hbm.", "xla", 221 * 2**28, GPU),
    ("RESOURCE_EXHAUSTED: [0] Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY", "card", None, GPU),
    ("cuMemAllocAsync failed to allocate 4097 bytes: CUDA_ERROR_OUT_OF_MEMORY", "allocator", 4097, GPU),
    ("[ErrorCode:RuntimeException] while running Add node. Status Message: bad allocation", "onnxruntime", None, HOST),
    ("OrtException: Error code - ORT_FAIL - message: bad allocation", "onnxruntime", None, HOST),
    ("Can't create a session. failed to allocate a buffer of size 786156820.", "onnxruntime", 786156820, HOST),
    (f"{ARENA} Exception(3) tid(4304) 8007000E Not enough memory resources", "onnxruntime", None, GPU),
    ("onnxruntime::CudaCall CUBLAS_STATUS_ALLOC_FAILED ; expr=cublasCreate(&handle_);", "library", None, GPU),
    ("165376/296960 [=====>....] - ETA: 365s - loss: 2.1371Killed", "killed", None, HOST),
    ("Epoch 1/3\n\u5df2\u6740\u6b7b", "killed", None, HOST),
    ("train.sh: Zeile 3: 71 Get\xf6tet python train.py", "killed", None, HOST),
    ("zsh: killed python train.py", "killed", None, HOST),
    ("slurmstepd: error: Detected 1 oom_kill event in StepId=6.0.", "killed", None, HOST),
    ("Could not create cudnn handle: NOT_INITIALIZED\nPossibly insufficient driver version: 4", "driver", None, GPU),
    ("Can't reduce memory use below 10.00GiB by rematerialization (only reduced to 12.50GiB)", "warning", None, GPU),
    ("terminate called after throwing an instance of 'std::bad_alloc'", "process", None, HOST),
    ("RuntimeError: cuda runtime error (2) : out of memory at THCStorage.cu:58", "torch", None, GPU),
    ("$ Torch: not enough memory: you tried to allocate 0GB. Buy new RAM!", "torch", None, HOST),
    ("Out of memory allocating 4,096 bytes (allocated so far: 8,192 bytes).", "allocator", 4096, GPU),
    ("Requested amount of GPU memory (4096 bytes) could not be allocated.", "allocator", 4096, GPU),
    ("NCCL WARN Cuda failure 'out of memory'", "card", None, GPU),
    ("FatalError: the device is out of memory", "allocator", None, GPU),
    ("RuntimeError: unable to write to file </torch_7_12>", "shared_memory", None, HOST),
    (WARNING, "warning", None, HOST),
    (OPTIONAL, "warning", None, GPU),
]


def facts(failure):
    return failure.kind, failure.request.size, failure.device


@pytest.mark.parametrize("case", LOGS, ids=lambda case: case[1])
def test_each_form_is_read_however_it_is_pasted(case, tmp_path):
    log, *expected = case
    wrapped = textwrap.indent(textwrap.fill(log, 30, break_long_words=False, break_on_hyphens=False), "> ")
    (tmp_path / "log").write_bytes(
        f"\x1b[31m{log}\x1b[0m".replace(" ", "\xa0").replace("\n", "\r\n\r\n").encode("utf-16")
    )
    assert (
        facts(parse_log(log))
        == facts(parse_log(wrapped))
        == facts(parse_log(text_of_log(tmp_path / "log")))
        == tuple(expected)
    )


@pytest.mark.parametrize("case", LOGS, ids=lambda case: case[1])
def test_each_form_is_read_at_any_terminal_width_and_behind_any_prefix(case):
    log, *expected = case
    for width in range(40, 121):
        rows = (line[at : at + width].rstrip() for line in log.split("\n") for at in range(0, len(line), width))
        assert facts(parse_log("\n".join(rows))) == tuple(expected), width
    for prefix in ("trainer-1  | ", "[rank0]: ", "2025-01-01T10:00:00.123Z ", "# "):
        wrapped = textwrap.fill(log, 30, break_long_words=False, break_on_hyphens=False)
        assert facts(parse_log(textwrap.indent(wrapped, prefix))) == tuple(expected), prefix


@pytest.mark.parametrize("following", ["During handling", "user@box:~$ ls", "2025-01-01 10:00:00", "12/100 [==>"])
def test_the_longest_line_is_not_joined_to_a_line_of_its_own(following):
    arrays = "MemoryError: Unable to allocate 1.00 KiB for an array with shape (7, 37) and data type float32"
    assert parse_log(f"{arrays}\n{following}").request.size == 7 * 37 * 4
    assert parse_log(f"{ARENA} Failed for requested buffer of size 4096\n{following}").request.size == 4096


def test_the_allocators_figures_may_have_units():
    failure = parse_log(f"Limit:     13.25GiB\nInUse:      512.00MiB\nMaxInUse:  1B\n{OOM}[7,11]")
    assert (failure.pool, failure.usage.in_use) == (53 * 2**28, 2**29)


def test_real_errors_of_numpy_tensorflow_and_onnx_runtime_are_read():
    shape = (2**25, 2**25)  # more than any address space
    with pytest.raises(MemoryError) as from_numpy:
        np.zeros(shape, "float32")
    with pytest.raises(tf.errors.ResourceExhaustedError) as from_tensorflow, tf.device("CPU"):
        tf.fill(shape, 1.0)
    x, y = helper.make_tensor_value_info("x", TensorProto.INT64, [2]), helper.make_empty_tensor_value_info("y")
    graph = helper.make_graph([helper.make_node("ConstantOfShape", ["x"], ["y"], "fill")], "g", [x], [y])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    with pytest.raises(Exception, match="allocate") as from_onnx_runtime:
        session.run(None, {"x": np.array(shape)})
    failures = [parse_log(text_of_log(error.value)) for error in (from_numpy, from_tensorflow, from_onnx_runtime)]
    assert [facts(failure)[:2] for failure in failures] == [
        (kind, 2**52) for kind in ("array", "tensor", "onnxruntime")
    ]
    assert (failures[1].device, failures[2].node) == (HOST, "fill")


def test_a_real_error_of_xla_is_read():
    @tf.function(jit_compile=True, autograph=False)
    def fill(value):
        return tf.fill((2**25, 2**25), value)

    with pytest.raises(tf.errors.ResourceExhaustedError) as error, tf.device("CPU"):
        fill(tf.constant(1.0))
    assert facts(parse_log(text_of_log(error.value))) == ("xla", 2**52, HOST)


def test_the_pool_the_card_and_the_node_are_read():
    log = f"""Created device /device:GPU:0 with 300 MB memory:  -> device: 0, name: Tesla T4, pci bus id: 0
    Limit:      314572800
    InUse:      300000000
    MaxInUse:   310000000
    {OOM}[7,11] and type float {ON}GPU:0 by allocator GPU_0_bfc
    [[{{{{node model/head/MatMul}}}}]]"""
    failure = parse_log(log)
    assert (failure.pool, failure.usage.in_use, failure.card) == (314572800, 300000000, "Tesla T4")
    assert failure.node == "model/head/MatMul"


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("Epoch 1/3\nloss: 0.1", "no failed allocation"),
        ("RESOURCE_EXHAUSTED: Quota exceeded", "no failed allocation"),
        ("absent file.log", "Cannot read"),
        (None, "must be a file"),
    ],
)
def test_what_is_no_log_is_refused(log, words):
    with pytest.raises(FloodmarkError, match=words):
        parse_log(text_of_log(log))


def test_damaged_logs_give_a_failure_or_a_clear_error():
    read = 0
    for log, *_ in LOGS:
        for changed in mutations(log, 100):
            with suppress(FloodmarkError):
                read += (parse_log(changed).request.size or 0) >= 0
    assert read > 500


@pytest.mark.parametrize(
    "rest",
    [
        " (GPU 0; 8.00 GiB total capacity; 5.00 GiB already allocated; 512.00 MiB free; 6.00 GiB reserved in total by",
        ". GPU 0 has a total capacity of 8.00 GiB of which 512.00 MiB is free. Process 7 has 7.50 GiB memory in use. "
        "Of the allocated memory 5.00 GiB is allocated by PyTorch, and 1.00 GiB is reserved by PyTorch but",
    ],
)
def test_pytorch_had_what_it_held_and_what_was_free(rest):
    failure = parse_log(f"{TORCH} 2.00 GiB{rest}")
    assert (failure.usage.capacity, failure.usage.in_use, failure.pool) == (
        8 * 2**30,
        5 * 2**30,
        6 * 2**30 + 512 * 2**20,
    )
