"""A model of Transformers, by its name on the hub or its folder. A program of floodmark's own loads and runs it."""

from __future__ import annotations

import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from floodmark.analyzer.errors import FloodmarkError, UnboundDimensionError
from floodmark.analyzer.graph.step import Mode
from floodmark.analyzer.progress import announce
from floodmark.analyzer.settings import Settings
from floodmark.frontends.frameworks.backend import all_backends
from floodmark.frontends.programs.code.templates import HELPER
from floodmark.frontends.programs.following import Following
from floodmark.frontends.programs.messages import Cell, Job
from floodmark.frontends.source import Offer, Source
from floodmark.frontends.tracing.generation import tokens_asked
from floodmark.frontends.tracing.traces import Traces

if TYPE_CHECKING:
    import networkx as nx

BACKEND = next(backend for backend in all_backends() if "transformers" in backend.libraries)
_NAME = re.compile(
    r"[\w][\w.-]*/(?!.*\.(py|ipynb|onnx|keras|h5|hdf5|json|txt|md|log|pb|pt|pth|zip)$)\w[\w.-]*", re.ASCII
)
_PRECISIONS = "float32", "float16", "bfloat16", "mixed_float16", "mixed_bfloat16"
_INSTALL = 'In floodmark\'s folder, run: pip install ".[transformers]"'


def is_hub_name(given: str) -> bool:
    """A mistyped path is not sent to the hub, as far as that can be told."""
    return bool(_NAME.fullmatch(given)) and not Path(given).parent.is_dir()


def has_transformers() -> bool:
    return BACKEND.is_installed and bool(find_spec("transformers") and find_spec("accelerate"))


class NamedSource(Source):
    framework = BACKEND.name

    def __init__(self, name: str, trust: bool) -> None:
        if not has_transformers():
            subject = f"{name} is" if Path(name).is_dir() else f"There is no file {name!r}. As a name on the hub, it is"
            raise FloodmarkError(
                f"{subject} a model of Transformers, which needs that, Accelerate and PyTorch. {_INSTALL}"
            )
        self._name, self._trust, self._folder, self._graphs = name, trust, Path.cwd(), Traces(self._trace)

    def offer(self, settings: Settings) -> Offer:
        own = {"training": ("lora", "optimizer"), "generation": ("prompt", "new_tokens")}.get(_mode(settings), ())
        limited = {"backend": (BACKEND.name,), "runtime": tuple(BACKEND.runtimes), "precision": _PRECISIONS}
        ways_out = dict.fromkeys(("lora", "optimizer"), "That is for --mode training.") | {
            "precision": f"Use one of: {', '.join(_PRECISIONS)}.",
            "quantize": "bitsandbytes has int8, int4 and nf4.",
        }
        free = "mode", "batch", "dims", "input_shapes", "gpus", "edits", *own
        return Offer("A model of Transformers", free, limited | {"quantize": ("int8", "int4", "nf4")}, ways_out)

    def graph(self, settings: Settings) -> nx.MultiDiGraph[str]:
        """Several cards are each given a share of the batch, and the whole model."""
        return self._graphs.graph(settings.having(mode=_mode(settings), gpus=None, total_batch=None, stage=None))

    def _trace(self, settings: Settings) -> nx.MultiDiGraph[str]:
        if settings.mode == "generation":
            tokens_asked(settings, prompt=settings.sizes.new_tokens)  # a model that listens takes no prompt
        for package, is_needed in (("peft", settings.changes.lora), ("bitsandbytes", settings.changes.quantize)):
            if is_needed and not find_spec(package):
                raise FloodmarkError(f"This needs {package}. {_INSTALL}")
        announce(f"Loading {self._name}")
        code = f"{HELPER}.run_by_name({self._name!a}, {self._trust})"
        job = Job(Path(self._name), (Cell("<model>", code),), replace(settings, backend=BACKEND.name))
        try:
            following = Following(replace(job, sizes=settings.sizes.dims), self._folder)
        except FloodmarkError as error:
            raise _in_plain_words(error, self._name) from None
        outline = following.outline
        if failure := next((gap.reason for gap in outline.gaps if outline.has_failed), None):
            raise _in_plain_words(FloodmarkError(failure), self._name)
        if unknown := [name for name in settings.sizes.dims if name not in outline.constants]:
            own = ", ".join(x for x in outline.constants if not x.startswith("per_device")) or "none in this mode"
            raise FloodmarkError(f"{self._name} has no dimension {unknown[0]!r}. It has: {own}.")
        largest = max(range(len(following.found)), key=lambda at: following.found[at].seen.sizes)
        graph = following.graph(replace(settings, stage=largest + 1))
        graph.graph["dims"] = {x: size for x, size in outline.constants.items() if not x.startswith("per_device")}
        graph.graph["capability_matters"] = True
        return graph


def _mode(settings: Settings) -> Mode:
    return settings.mode or ("training" if settings.changes.lora or settings.changes.optimizer else "inference")


def _in_plain_words(error: FloodmarkError, name: str) -> FloodmarkError:
    """Without the program, which the user never wrote."""
    cause = re.sub(r"^.*? (failed|was ended): |, and what follows was not seen.*", "", str(error), flags=re.DOTALL)
    if "--prompt N" in cause:
        return UnboundDimensionError("A generation needs its lengths, in tokens. Add --prompt N.", ["prompt"])
    return FloodmarkError(f"Cannot size {name}: {cause.rstrip('.')}.")
