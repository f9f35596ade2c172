"""`diagnose` on logs alone. Each is rebuilt in its runtime's wording, and the reasons are model-labelled."""

import html
import json
import random
import re
import textwrap

import pytest
from rich.console import Console

import floodmark
from floodmark.analyzer.units import GIB, format_bytes
from tests.floodmark.schemas import validate


def torch(asked, capacity, free, tensors, cached, process=None, api="CUDA"):
    own = f"Including non-PyTorch memory, this process has {process:.2f} GiB memory in use. " if process else ""
    return (
        f"torch.OutOfMemoryError: {api} out of memory. Tried to allocate {asked:.2f} GiB. GPU 0 has a total capacity "
        f"of {capacity:.2f} GiB of which {free:.2f} GiB is free. {own}Of the allocated memory {tensors:.2f} GiB is "
        f"allocated by PyTorch, and {cached:.2f} GiB is reserved by PyTorch but unallocated."
    )


def older_torch(asked, capacity, free, tensors, cached, says_cached=False):
    last = f"{cached:.2f} GiB cached" if says_cached else f"{tensors + cached:.2f} GiB reserved in total by PyTorch"
    return (
        f"RuntimeError: CUDA out of memory. Tried to allocate {asked:.2f} GiB (GPU 0; {capacity:.2f} GiB total "
        f"capacity; {tensors:.2f} GiB already allocated; {free:.2f} GiB free; {last})"
    )


def mps(tensors, other):
    figures = f"MPS allocated: {tensors} GB, other allocations: {other} GB, max allowed: 12.00 GB"
    return f"MPS backend out of memory ({figures}). Tried to allocate 1.50 GB on private pool."


def tensorflow(rows, limit, in_use, more=""):
    """A row is 1 MiB."""
    return (
        f"{more}\nLimit: {int(limit * GIB)}\nInUse: {int(in_use * GIB)}\nOOM when allocating tensor with "
        f"shape[{rows},262144] and type float on /job:localhost/replica:0/task:0/device:GPU:0 by allocator GPU_0_bfc"
    )


def jax(unit):
    return f"""XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9.00{unit}.
BufferAssignment stats:
     parameter allocation: 1.00{unit}
     maybe_live_out allocation: 2.00{unit}
     preallocated temp allocation: 9.00{unit}
     total allocation: 12.00{unit}
Peak buffers:
\tBuffer 1:
\t\tSize: 4.00{unit}
\t\tOperator: op_name="jit(step)/jit(main)/mix/exp[a=1]" source_file="/app/net.py" source_line=12
\t\tShape: f32[64,128,128]
\tBuffer 2:
\t\tSize: 1.00{unit}
\t\tEntry Parameter Subshape: f32[16,128,128]"""


def tpu(padding):
    return (
        "Ran out of memory in memory space hbm. Used 20.00G of 15.50G hbm.\nLargest program allocations in hbm:\n"
        f"1. Size: 8.00G\nShape: f32[4096,4096,2]{{2,1,0}}\nExtra memory due to padding: {padding}G"
    )


FULL = torch(0.5, 24, 0.1, 23, 0.25)
FRAME = '  File "torch/{}", line 9, in {}\n'.format
DRIVER = "RuntimeError: CUDA error: out of memory"
NO_HANDLE = "jax.errors: Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR\nMemory usage: {} bytes free, "
NO_BUFFER = "Error allocating device buffer: Attempting to allocate 64.00M. That was not possible. There are {} free."
BACK_OFF = "tensorflow/rocm_driver.cc:1] failed to allocate {} ({} bytes) from device: HIP_ERROR_OutOfMemory"
ASYNC = (
    "Allocation on device 0 would exceed allowed memory. (out of memory)\nCurrently allocated : {} GiB\nRequested : "
    "1.00 GiB\nDevice limit : 12.00 GiB\nFree (according to CUDA): 0 bytes\nPyTorch limit (set by user-supplied memory "
    "fraction)\n: 17179869184.00 GiB"
)
ENV = "environment"

# The log, its reason and cause, and words of the answer.
CASES = [
    (FULL, "full", None, "tensors took 23.0 GiB"),
    (FRAME("nn/modules/module.py", "convert") + FULL, "full", None, "a smaller batch would not help"),
    (FRAME("optim/adam.py", "_init_group") + FULL, "full", None, "less state"),
    (torch(0.5, 24, 0.1, 22, 1.25), "full", None, "expandable_segments"),
    (torch(2, 24, 0.5, 16, 7), "fragmentation", None, "PYTORCH_CUDA_ALLOC_CONF"),
    (torch(2, 24, 0.5, 16, 7, api="HIP"), "fragmentation", None, "PYTORCH_HIP_ALLOC_CONF"),
    (torch(9, 24, 0.5, 16, 7), "full", None, "7.0 GiB was reserved"),  # in one piece it would not fit either
    (older_torch(2, 12, 0.5, 5, 6, says_cached=True), "fragmentation", None, "6.0 GiB was reserved"),
    (older_torch(0.25, 12, 0.1, 2, 0.1), "other_process", ENV, "9.8 GiB was held outside PyTorch"),
    (older_torch(0.25, 4, 0, 2.4, 0.1), "full", None, "1.5 GiB was held outside"),  # a context and a desktop
    (torch(0.25, 24, 0.1, 3, 0.1, 3.5, "HIP"), "other_process", ENV, "rocm-smi"),
    (torch(0.25, 24, 0.1, 3, 0.1, 23.5), "outside_framework", ENV, "another library in this process"),
    (torch(0.25, 24, 0.1, 3, 0.1, 2**34), "other_process", ENV, "20.8 GiB was held outside"),
    (torch(30, 24, 2, 3, 0.1), "request_too_large", None, "The card has 24.0 GiB"),
    (torch(1, 24, 12, 11, 0.1), "refused", ENV, "12.0 GiB was free"),
    (torch(1, 24, 1.05, 22, 0.1), "full", None, "Lower the batch"),
    (torch(5, 16, 15, 0, 0, api="XPU"), "refused", ENV, "4 GiB or more"),
    (torch(1, 6, 0, 9, 0.1), "full", None, "moved some to RAM"),
    ("CUDA out of memory. Tried to allocate 1.00 GiB (GPU 0; 12.00 GiB total capacity;", None, None, "does not show"),
    (ASYNC.format("11.25"), "full", None, "11.3 GiB"),
    (ASYNC.format("6.50"), None, None, "does not show"),  # the rest may be its own cache
    (mps(10.5, 0.5), "full", None, "WATERMARK"),
    (mps(3, 8), "outside_framework", None, "other buffers 8.0 GiB"),
    ("RuntimeError: Invalid buffer size: 30.00 GB", "request_too_large", None, "Metal"),
    (FRAME("autograd/graph.py", "run_backward") + DRIVER, None, None, "backward pass"),
    (FRAME("cuda/__init__.py", "_lazy_init") + DRIVER, "library", ENV, "first opened the card"),
    (FRAME("utils/data/_utils/pin_memory.py", "pin_memory") + DRIVER, None, None, "pin_memory=False"),
    ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "library", None, "index"),
    ("RuntimeError: Unable to find a valid cuDNN algorithm to run convolution", None, None, "the log does not say"),
    (tensorflow(2048, 9.7, 9), "full", None, "9.0 GiB of it was in use"),
    (tensorflow(2048, 9.7, 6), "fragmentation", None, "cuda_malloc_async"),
    (tensorflow(2048, 9.7, 3, f"Total bytes in pool: {4 * GIB}"), "small_share", ENV, "another process"),
    (tensorflow(20_000, 9.7, 1), "request_too_large", None, "had 9.7 GiB"),
    (tensorflow(512, 1.7, 1.5, "device: 0, name: Tesla T4, pci"), "small_share", ENV, "1.7 GiB of the card's"),
    (BACK_OFF.format("6.00GiB", 6 * GIB), "library", ENV, "rocm-smi"),
    (BACK_OFF.format("64.00TiB", 2**46), "driver", ENV, "No card is that large"),
    (NO_HANDLE.format(2**20), "library", ENV, "XLA_PYTHON_CLIENT_PREALLOCATE"),
    (NO_HANDLE.format(2**33), "driver", ENV, "though there was room"),
    (jax("GiB"), None, None, "4.0 GiB for f32[64,128,128], from mix/exp at net.py:12. Next: 1.0 GiB"),
    (jax("MiB"), "already_full", None, "jax.live_arrays()"),
    (tpu("7.50"), "padding", None, "Padding takes 7.5 GiB"),
    (tpu("0.10"), "full", None, "Each TPU core has 15.5 GiB"),
    (
        "Ran out of memory in memory space vmem. Used 20.00M of 16.00M vmem.",
        "request_too_large",
        None,
        "blocks smaller",
    ),
    (
        "TensorCore Hbm usage: 9.00G, SparseCore Hbm usage 8.00G, exceeding available bytes: 15.00G",
        "full",
        None,
        "17.0",
    ),
    (FULL.partition("memory. ")[2], "full", None, "23.0 GiB"),
    (FRAME("nn/modules/conv.py", "_conv_forward") + torch(30, 24, 20, 3, 0), "request_too_large", None, "benchmark"),
    (NO_BUFFER.format("10.00M"), "full", None, "10.0 MiB was free"),
    (NO_BUFFER.format("900.00M"), "fragmentation", None, "900.0 MiB was free"),
    ("ValueError: No available memory for the cache blocks.", "full", "cache", "max_model_len"),
    ("DataLoader worker (pid 7) is killed by signal: Bus error.", "shared_memory", ENV, "--shm-size"),
    ("DataLoader worker (pid 7) is killed by signal: Killed.", "killed", None, "num_workers"),
    ("OSError: [WinError 1455] The paging file is too small", "paging_file", ENV, "enlarge the paging file"),
    (
        "Job 5 exceeded memory limit (9437184 > 8388608), being killed",
        "job_limit",
        None,
        "9.0 GiB, and the limit is 8.0",
    ),
    ("Last State: Terminated\n  Reason: OOMKilled\nLimits:\n  memory: 6Gi", "job_limit", None, "limit is 6.0 GiB"),
    ("The node was low on resource: memory. Container a was using 7340032Ki,", "killed", None, "using 7.0 GiB"),
    ("Out of memory: Killed process 7 (python) total-vm:99999999kB, anon-rss:3145728kB", "killed", None, "3.0 GiB"),
    ("Your notebook tried to allocate more memory than is available.", "killed", None, "Kaggle"),
    ("exitcode  : -9 (pid: 7)", "killed", None, "most likely"),
]
# What an answer may say only to a log of that framework or maker.
OWN_WORDS = {
    ("framework", "tensorflow"): r"keras|tensorflow|\bTF_",
    ("framework", "torch"): "torch|DataLoader",
    ("framework", "jax"): r"jax|XLA_PYTHON",
}


def answer(log, **options):
    return floodmark.diagnose(log=log + "\n", **options)


def conclusion(log):
    result = answer(log).to_dict()
    return [result[key] for key in ("failed_bytes", "device", "framework", "reason", "cause", "figures", "buffers")]


@pytest.mark.parametrize(("log", "reason", "cause", "words"), CASES, ids=lambda value: str(value)[:20])
def test_the_figures_give_the_reason_and_the_advice_is_for_that_log(log, reason, cause, words):
    found = answer(log)
    result = found.to_dict()
    validate(result, "diagnose")
    text = " ".join(result["explanation"])
    assert (found.reason, result["reason"], result["cause"]) == (reason, reason, cause)
    assert words in text
    for (key, owner), own in OWN_WORDS.items():
        assert result[key] == owner or not re.search(own, text, re.IGNORECASE)
    assert result["vendor"] in ("nvidia", None) or not re.search("nvidia|CUDA", text)
    assert result["next_steps"] and str(found).startswith(result["explanation"][0][:60])


def prefixed(prefix):
    def paste(log):
        lines = (textwrap.fill(line, 60, break_long_words=False, break_on_hyphens=False) for line in log.split("\n"))
        return textwrap.indent("\n".join(lines), prefix)

    return paste


PASTES = {
    "logged": prefixed("2025-03-04 10:00:00,123 - ERROR - "),
    "ranked": prefixed("(Worker pid=7) ERROR 03-04 10:00:00 [core.py:70] "),
    "journal": prefixed("Mar  4 10:00:00 box python[7]: "),
    "glog": prefixed("E0304 10:00:00.123456 77 train.py:28] "),
    "srun": prefixed(" 3: "),
    "kaggle": prefixed("81.5s 12 "),
    "boxed": lambda log: re.sub("(?m)$", " \u2502", prefixed("\u2502 ")(log)),
    "json": lambda log: json.dumps({"message": log.replace('"', "")}),
    "html": lambda log: "<p>" + html.escape(log).replace("\n", "<br>") + "</p>",
    "bold": lambda log: "It fails:\n```\n" + re.sub(r"(\d+\.\d+ GiB)", r"**\1**", log) + "\n```",
    "coloured": lambda log: re.sub(r"(\d+)", "\x1b[1;36m\\1\x1b[0m", log),
    "repeated": lambda log: f"{log}\n{log}",
}


@pytest.mark.parametrize("paste", PASTES)
def test_the_way_of_pasting_changes_no_conclusion(paste):
    for log, *_ in CASES:
        plain = log.replace('"', "") if paste == "json" else log
        assert conclusion(PASTES[paste](log)) == conclusion(plain), log


def test_an_error_is_found_in_the_middle_of_a_long_log():
    progress = "step 100: loss 0.25, nothing to allocate\n" * 20_000
    assert conclusion(f"{progress}{FULL}\n{progress}") == conclusion(FULL)


def test_the_options_give_the_size_that_the_log_lacks():
    log = f"DefaultCPUAllocator: can't allocate memory: you tried to allocate {20 * GIB} bytes."
    assert [answer(log, host_memory=size).reason for size in (None, "64GiB", "16GiB")] == [
        None,
        None,
        "request_too_large",
    ]


def test_a_reason_is_true_of_any_card_and_the_same_in_each_wording():
    rng, seen = random.Random(0), set()
    for _ in range(250):
        capacity = rng.choice((4, 8, 16, 24, 80))
        weights = [rng.random() ** 4 for _ in range(4)]
        free, tensors, cached, _ = (int(4 * capacity * weight / sum(weights)) / 4 for weight in weights)
        foreign, asked = capacity - free - tensors - cached, 0.25 + int(5 * capacity * rng.random() ** 4) / 4
        figures = asked, capacity, free, tensors, cached
        result = answer(torch(*figures)).to_dict()
        assert answer(older_torch(*figures)).reason == result["reason"]
        assert {
            "request_too_large": asked > capacity,
            "refused": asked < free,
            "fragmentation": free - 2 < asked <= free + cached,
            "other_process": foreign > 1 and asked < free + foreign,
            "full": asked <= capacity and free - 2 < asked,
        }[result["reason"]], figures
        sizes = {format_bytes(int(size * GIB)) for size in (*figures, foreign)}
        assert set(re.findall(r"\d[\d.]* (?:[KMG]i)?B\b", " ".join(result["explanation"]))) <= sizes
        seen.add(result["reason"])
    assert len(seen) == 5


def test_a_log_s_names_stay_text_and_the_answer_stays_short():
    buffers = (f'Buffer {n}: Size: {99 - n}GiB op_name="{"{0}x" * 99}" Shape: f32[{"9," * 40}9]' for n in range(1, 21))
    log = tensorflow(5, 9.7, 9.69) + f"[[node [red{'x' * 290}]]\nAllocation of 5 exceeds 10% of system memory"
    for found in (answer(log), answer(jax("GiB").split("Peak")[0] + "\n".join(buffers))):
        lines = Console(width=80).render_lines(found._view())
        assert len(lines) <= 30
        assert "[red" in str(found) or "{0}x" in str(found)
