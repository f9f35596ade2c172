"""Run a command with a stub GPU in place of the CUDA libraries.

Usage: run.py [--card NAME] [--cards N] [--memory 15GiB] [--context 300MiB] [--trace] -- COMMAND ...

Start it with the Python that holds TensorFlow or onnxruntime-gpu: the names to export are read from them.
"""

import argparse
import hashlib
import importlib.metadata
import mmap
import os
import re
import subprocess
import tempfile
from pathlib import Path

SOURCES = sorted(Path(__file__).parent.glob("*.c"))
CARDS = {  # name, compute capability, multiprocessors, memory
    "V100": ("Tesla V100-SXM2-16GB", 70, 80, "16GiB"),
    "T4": ("Tesla T4", 75, 40, "15GiB"),
    "A100": ("NVIDIA A100-SXM4-40GB", 80, 108, "40GiB"),
    "H100": ("NVIDIA H100 80GB HBM3", 90, 132, "80GiB"),
}
LIBRARIES = """cuda.so.1 cudart.so.12 cudart.so.13 cublas.so.12 cublas.so.13 cublasLt.so.12 cublasLt.so.13 cudnn.so
    cudnn.so.9 cufft.so.11 cufft.so.12 curand.so.10 cusolver.so.11 cusparse.so.12 nvidia-ml.so.1
    nccl.so.2 nvinfer.so.10 nvonnxparser.so.10""".split()
CALLERS = {  # the files that name the CUDA functions which each runtime calls
    "tensorflow": "tensorflow/include/tensorflow/compiler/xla/tsl/cuda/*.inc",
    "onnxruntime-gpu": "onnxruntime/capi/libonnxruntime_providers_cuda.so",
}
FUNCTION = re.compile(rb'[\0"]((?:__)?(?:cu(?:da|blas|dnn|fft|rand|solver|sparse)?|nvml|nccl)[A-Z]\w+)(?=[\0"])')
NOTHING = """#include <stdio.h>
#include <stdlib.h>
#define NOTHING(name) __attribute__((weak)) int name(void) { \\
  static int calls; if (!calls++ && getenv("STUB_GPU_TRACE")) fputs("stub GPU: " #name "\\n", stderr); return 0; }
"""


def size(text: str) -> int:
    number, unit = re.fullmatch(r"([\d.]+)(GiB|MiB|)", text).groups()
    return int(float(number) * {"GiB": 2**30, "MiB": 2**20, "": 1}[unit])


def callers() -> list[Path]:
    installed = [each for each in importlib.metadata.distributions() if each.name in CALLERS]
    return sorted(path for each in installed for path in Path(each.locate_file("")).glob(CALLERS[each.name]))


def functions(path: Path) -> set[str]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return {name.decode() for name in FUNCTION.findall(content)}


def build() -> Path:
    """A folder in which every CUDA library is the same stub, so that they share one card."""
    paths = callers()
    if not paths:
        raise SystemExit("This Python has neither tensorflow nor onnxruntime-gpu.")
    recipe = [path.read_bytes() for path in (*SOURCES, Path(__file__))], [(p, p.stat().st_size) for p in paths]
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "stub_gpu")
    folder = cache / hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=cache))
        names = sorted(set().union(*map(functions, paths)))
        (draft / "nothing.c").write_text(NOTHING + "".join(f"NOTHING({name})\n" for name in names))
        command = ["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", "libstub_gpu.so", "nothing.c"]
        subprocess.run([*command, *(source.resolve() for source in SOURCES)], cwd=draft, check=True)
        for library in LIBRARIES:
            (draft / f"lib{library}").symlink_to("libstub_gpu.so")
        draft.rename(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--card", choices=CARDS, default="T4")
    parser.add_argument("--cards", type=int, choices=range(1, 9), default=1)
    parser.add_argument("--memory", type=size, help="default: the card's")
    parser.add_argument("--context", type=size, default=0, help="memory that is in use from the start; default: none")
    parser.add_argument("--trace", action="store_true", help="name each function that does nothing, on its first call")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()

    name, capability, processors, memory = CARDS[options.card]
    total = options.memory or size(memory)
    settings = {"NAME": name, "CAPABILITY": capability, "PROCESSORS": processors, "BYTES": total}
    settings |= {"FREE_BYTES": max(total - options.context, 0), "CARDS": options.cards}
    settings |= {"TRACE": 1} if options.trace else {}
    os.environ.update({f"STUB_GPU_{key}": str(value) for key, value in settings.items()})
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [str(build()), os.environ.get("LD_LIBRARY_PATH")]))
    os.environ["TF_DISABLE_RZ_CHECK"] = "1"  # TensorFlow's autotuner would check what the kernels wrote
    os.execvp(options.command[0], options.command)


if __name__ == "__main__":
    main()
