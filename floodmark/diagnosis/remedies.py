"""What to do next, in the words of the log's framework and of its card's maker."""

from collections.abc import Iterator

from floodmark.analyzer.hardware.devices import HOST, Device
from floodmark.diagnosis import words
from floodmark.diagnosis.finding import Finding
from floodmark.diagnosis.reasons import Reason, is_in_pieces
from floodmark.frontends.logs.failure import Activity, Failure, Framework, Platform

# In each table, None is for any other.
_ByFramework = dict[Framework | None, str]

_LESS: _ByFramework = {
    "torch": "Lower the batch size or the input's size. Then try torch.autocast and torch.utils.checkpoint, "
    "or torch.no_grad() where nothing is trained.",
    "tensorflow": "Lower the batch size or the input's size. Then try "
    'keras.mixed_precision.set_global_policy("mixed_float16").',
    "jax": "Lower the batch size or the input's size. Then try jax.checkpoint, bfloat16, and jit's donate_argnums.",
    "onnxruntime": "Lower the batch size or the input's size, and run fewer sessions or requests at once.",
    "vllm": "Lower max_model_len, raise gpu_memory_utilization, or use a quantized model.",
    None: "Lower the batch size or the input's size, or use a smaller model.",
}
_LESS_IN_TORCH: dict[Activity | None, str] = {
    "weights": "Load the weights in float16 or bfloat16, quantize them, or use a smaller model.",
    "update": "Use an optimizer with less state (8-bit Adam, SGD), train fewer weights (LoRA), or pass foreach=False.",
    "pinning": "Give the DataLoader pin_memory=False, or fewer workers.",
    "attention": "Shorten the sequence, or shrink the image or the batch. "
    "Where the scores are written out, use scaled_dot_product_attention, in half precision.",
}
_LEFTOVERS: _ByFramework = {
    "torch": "look for tensors kept from earlier steps: store loss.item() or x.detach(), and del earlier models",
    "tensorflow": "look for models built earlier in the process, which stay until keras.backend.clear_session()",
    "jax": "look in jax.live_arrays() for arrays kept from earlier steps",
    "onnxruntime": "look for other sessions in the process, and set arena_extend_strategy to kSameAsRequested",
    None: "look for results or models kept from earlier steps",
}
_TAKE_LESS: _ByFramework = {
    "tensorflow": "Set TF_FORCE_GPU_ALLOW_GROWTH=true in each program on the card, so that it takes only what it uses.",
    "jax": "Set XLA_PYTHON_CLIENT_PREALLOCATE=false, so that JAX takes only what it uses, and hide the card from any "
    "other framework in the process.",
    "vllm": "To share the card, lower gpu_memory_utilization.",
}
_STREAM: _ByFramework = {
    "torch": "a torch.utils.data.Dataset that reads one sample at a time",
    "tensorflow": "a keras.utils.PyDataset or tf.data",
    None: "a generator or numpy.memmap",
}
_WORKSPACE: _ByFramework = {
    "torch": "Run the convolution on a part of the batch at a time, or set torch.backends.cudnn.benchmark = True, "
    "which skips algorithms that do not fit. A newer PyTorch may choose better.",
    "onnxruntime": "Set cudnn_conv_use_max_workspace to 0, and cudnn_conv_algo_search to HEURISTIC.",
    "tensorflow": "Set TF_CUDNN_WORKSPACE_LIMIT_IN_MB, or lower the batch size.",
    None: "Run the convolution on a part of the batch at a time.",
}
_MORE_RAM: dict[Platform | None, str] = {
    "slurm": "Ask for more with #SBATCH --mem. sacct -o MaxRSS,ReqMem shows what the job used.",
    "scheduler": "Ask for more memory when you submit the job.",
    "kubernetes": "Raise the container's resources.requests.memory and resources.limits.memory.",
    "container": "Raise the container's limit, as with docker run --memory.",
    "ray": "Run fewer tasks at once, by raising num_cpus for each, or use a larger node.",
    "kaggle": "Kaggle's RAM is fixed, and a GPU does not add to it: del arrays that are no longer needed.",
    "colab": "Choose a high-RAM runtime, or del arrays that are no longer needed.",
}
_FIXED: dict[Reason | None, str] = {
    "padding": "Reshape the padded arrays, so that the last axis is a multiple of 128 and the one before it of 8.",
    "corrupt_size": "Check the input's shape and the model's file, and update the runtime: it may be a bug.",
    "paging_file": "Use fewer worker processes (num_workers=0), close other programs, or enlarge the paging file "
    "under System > Advanced system settings > Performance.",
    "shared_memory": "Start the container with --shm-size=8g or --ipc=host. In Kubernetes, mount an emptyDir with "
    "medium: Memory at /dev/shm.",
}
_GIVE_THE_MODEL = "To see what fills the memory, add the program: floodmark diagnose train.py --log FILE"
_FOR_WEIGHTS = "Use fewer or narrower weights, or train with less state for each. A smaller batch helps little."
_ADVISE = "floodmark advise ranks the changes that would help, each with its saving and its code."
_NOTICEABLE = 0.03  # of the card, unused in pieces


def remedies(failure: Failure, device: Device, finding: Finding, has_model: bool) -> Iterator[str]:
    reason = finding.reason
    if finding.cause == "dataset":
        stream = _pick(_STREAM, failure)
        yield f"Stream it with {stream}, and keep it in a narrow type: integers, not one-hot rows."
        if reason == "small_share":
            yield from _for_card(failure, finding)
    elif reason in _FIXED:
        yield _FIXED[reason]
        if reason == "shared_memory" and failure.framework == "torch":
            yield "Or lower the DataLoader's num_workers. With 0 it needs no shared memory."
    elif has_model and finding.culprit:
        yield from (_FOR_WEIGHTS if finding.cause in ("weights", "optimizer_state") else _less(failure), _ADVISE)
    elif reason == "warning":
        yield _less(failure) if failure.compiled else "If the program ran on, do nothing. If not, paste its last lines."
    elif reason == "limit":
        yield f"Raise or remove {failure.limit}."
    elif reason == "workspace":
        yield _pick(_WORKSPACE, failure)
    elif device == HOST:
        yield from _for_ram(failure, finding)
    else:
        yield from _for_card(failure, finding)
    is_open = finding.cause is None and reason in (None, "full", "request_too_large", "killed", "job_limit")
    if is_open and not has_model and not failure.space:
        yield _GIVE_THE_MODEL


def _for_ram(failure: Failure, finding: Finding) -> Iterator[str]:
    if finding.reason == "killed" and failure.platform is None:
        yield "To be sure, look for 'Out of memory' in dmesg, or for OOMKilled in the container's status."
    if failure.platform in _MORE_RAM:
        yield _MORE_RAM[failure.platform]
    if finding.cause == "weights":
        yield "Hold one model at a time, load it in a narrower type, or add RAM or swap."
    elif finding.cause == "environment":
        yield "Look for data held in RAM, other processes, a container's limit, or models built in a loop."
    elif failure.in_worker:
        yield "Lower num_workers, prefetch_factor or the batch size, and keep the samples' index in a NumPy array."
    elif finding.cause == "inputs":
        yield "Use a smaller batch, or queue fewer of them."
    elif failure.framework == "onnxruntime":
        yield _less(failure)
    else:
        yield "Use less RAM: read the data in batches in place of all at once, and lower the batch size or the workers."


def _for_card(failure: Failure, finding: Finding) -> Iterator[str]:
    reason, monitor = finding.reason, words.monitor(failure)
    others = f"Look in {monitor} for another process or notebook on the card, and end it or use another card."
    if failure.space:
        yield "Make the kernel's blocks smaller. A card with more memory would not help."
    elif reason == "driver":
        yield f"Check that {monitor} shows the card as free. Update the driver, or install a build that suits it."
    elif reason == "refused":
        yield from _for_refusal(failure)
    elif reason == "fragmentation":
        yield from filter(None, (_against_fragmentation(failure), "If it still fails, lower the batch size."))
    elif reason == "outside_framework" and failure.vendor == "apple":
        yield "Call torch.mps.empty_cache() between steps, keep the inputs to few shapes, and lower the batch size."
    elif reason == "outside_framework":
        yield "Look for another library in this process that uses the card. Keep it on the CPU, or limit its share."
    elif reason in ("other_process", "small_share", "library"):
        yield others
        if failure.framework in _TAKE_LESS:
            yield _TAKE_LESS[failure.framework]
        elif finding.cause is None:
            yield "If there is none, lower the batch size. To rule out a bad index, run one step on the CPU."
    elif reason in ("already_full", "fits_easily"):
        yield from (others, f"If there is none, {_pick(_LEFTOVERS, failure)}.")
        yield "If there are none, check that the batch and the input's size given here are those that ran."
    elif reason == "leftovers":
        yield words.capital(f"{_pick(_LEFTOVERS, failure)}.")
    else:
        yield from _for_the_program(failure, reason, others)


def _for_the_program(failure: Failure, reason: Reason | None, others: str) -> Iterator[str]:
    yield _less(failure)
    if failure.activity == "convolution" and reason in ("request_too_large", None) and failure.request.size:
        yield f"If the request is far larger than the result, it is the workspace. {_pick(_WORKSPACE, failure)}"
    elif reason == "request_too_large":
        yield "If the size surprises you, check the shapes at that line: it may be an unintended broadcast."
    elif failure.kind == "torch" and is_in_pieces(failure.request.size or 0, failure.usage, _NOTICEABLE):
        yield f"The unused memory would have sufficed, but for fragmentation. {_against_fragmentation(failure)}"
    elif failure.kind != "cache" and failure.activity != "weights":
        yield f"If it fails only after many steps, {_pick(_LEFTOVERS, failure)}."
    if reason == "full" and failure.vendor == "apple" and failure.framework == "torch":
        yield "PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0 lifts the limit, but the Mac may then swap or freeze."
    if reason is None and not failure.program:
        yield others
    if failure.kind == "torch" and failure.request.size is None and failure.vendor == "nvidia" and not failure.activity:
        yield "Under WSL, this error also comes of too little RAM, or of pin_memory=True."


def _for_refusal(failure: Failure) -> Iterator[str]:
    if failure.vendor == "intel":
        yield "Many Intel cards refuse one block of 4 GiB or more: split the tensor, or lower the batch size."
    else:
        yield "On Windows and WSL, the card's memory needs RAM behind it: close programs, or enlarge the paging file."
    yield f"Otherwise look in {words.monitor(failure)} for a process whose use comes and goes, and update the driver."


def _against_fragmentation(failure: Failure) -> str:
    if failure.framework == "torch" and failure.vendor in ("nvidia", "amd"):
        name = "HIP" if failure.vendor == "amd" else "CUDA"
        return f"Set PYTORCH_{name}_ALLOC_CONF=expandable_segments:True (before PyTorch 2.1, max_split_size_mb:128)."
    if failure.framework == "tensorflow" and failure.vendor in ("nvidia", None):
        return "Set TF_GPU_ALLOCATOR=cuda_malloc_async, and keep the batches to one shape."
    return "Keep the batches to one shape, and free large arrays before making others."


def _less(failure: Failure) -> str:
    if failure.kind == "torch" and failure.activity in _LESS_IN_TORCH:
        return _LESS_IN_TORCH[failure.activity]
    return _pick(_LESS, failure)


def _pick(table: _ByFramework, failure: Failure) -> str:
    return table.get(failure.framework, table[None])
