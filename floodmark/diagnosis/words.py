"""What each framework and maker calls things."""

from floodmark.analyzer.hardware.devices import HOST, Device
from floodmark.frontends.logs.failure import Failure, Framework, Kind, Platform, Vendor

_FRAMEWORKS: dict[Framework | None, str] = {
    "tensorflow": "TensorFlow",
    "jax": "JAX",
    "torch": "PyTorch",
    "onnxruntime": "ONNX Runtime",
    "vllm": "vLLM",
}
_UNNAMED: dict[Kind, str] = {"xla": "XLA", "tensor": "TensorFlow"}
_MONITORS: dict[Vendor | None, str] = {
    "nvidia": "nvidia-smi",
    "amd": "rocm-smi",
    "intel": "xpu-smi",
    "apple": "Activity Monitor",
    "tpu": "tpu-info",
    "directml": "the Task Manager",
}
PLATFORMS: dict[Platform | None, str] = {
    "slurm": "Slurm",
    "scheduler": "The cluster's scheduler",
    "kubernetes": "Kubernetes",
    "container": "Linux",
    "ray": "Ray",
    "kaggle": "Kaggle",
    "colab": "Colab",
    "kernel": "Linux",
}


def framework(failure: Failure) -> str:
    return _FRAMEWORKS.get(failure.framework) or _UNNAMED.get(failure.kind, "the program")


def monitor(failure: Failure) -> str:
    """The tool that lists a card's processes. Nearly every log that names no maker is of an NVIDIA card."""
    return _MONITORS.get(failure.vendor, "nvidia-smi (or your card's own monitor)")


def memory(failure: Failure, device: Device) -> str:
    if device == HOST:
        return "the host's RAM"
    chip = "TPU" if failure.vendor == "tpu" else "GPU"
    return f"the {chip}'s on-chip {failure.space}" if failure.space else f"the {chip}'s memory"


def capital(sentence: str) -> str:
    return sentence if sentence.startswith("vLLM") else sentence[:1].upper() + sentence[1:]


def listed(parts: list[str]) -> str:
    return f"{', '.join(parts[:-1])}, and {parts[-1]}" if len(parts) > 1 else "".join(parts)
