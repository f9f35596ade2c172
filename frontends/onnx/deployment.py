"""A folder of ONNX files: which of them are loaded together, and what its config files say."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from floodmark.analyzer.errors import FloodmarkError
from floodmark.analyzer.graph.gaps import Gap

_VARIANT = re.compile(r"([_.-](b?fp?16|bf16|u?int[48]|q[48](f16)?|bnb4|quant(ized)?|optimized|O[1-4]|q?u?int8_\w+))+$")
# The keys of genai_config.json that change its memory and are not modelled, with the values at which they do not.
_NOT_MODELLED = {
    "pipeline": None,
    "sliding_window": None,
    "engine": None,
    "vision": None,
    "speech": None,
    "num_return_sequences": 1,
}
_REPLACED_BY_MERGED = ("_model", "_with_past_model")


@dataclass
class Deployment:
    paths: list[Path]
    assumptions: list[str] = field(default_factory=list)
    positions: int = 0  # the longest sequence that a config allows
    is_genai: bool = False  # it is run by onnxruntime-genai
    shares_buffer: bool = False  # past and present are one buffer, allocated ahead
    default_length: int = 0  # of that buffer, unless the caller sets max_length
    head_size: int = 1  # where the config tells it
    beams: int = 1
    chunk: int = 0  # the tokens of the prompt that go through at a time
    gaps: list[Gap] = field(default_factory=list)


def deployment_at(path: Path) -> Deployment:
    """`path` is a folder, or one file, which is then loaded alone."""
    folder = path if path.is_dir() else path.parent
    genai = _config(folder / "genai_config.json")
    model, search = (section if isinstance(section := genai.get(key), dict) else {} for key in ("model", "search"))
    names = list(_values_under("filename", model))
    if wrong := [name for name in names if not isinstance(name, str) or "\0" in name]:
        raise FloodmarkError(
            f"{folder / 'genai_config.json'} has {wrong[0]!r:.40} as a filename. Write a file's name there, in quotes."
        )
    named = [folder / name for name in dict.fromkeys(names)]
    if not path.is_dir():
        found = Deployment([path])
    elif named:
        found = Deployment(named)
    else:
        found = _loaded_together(onnx_files(folder))
    if set(named) & set(found.paths):
        found.is_genai, found.shares_buffer = True, search.get("past_present_share_buffer") is True
        found.beams, found.chunk = _count(search, "num_beams") or 1, _count(search, "chunk_size")
        found.head_size = _count({"size": next(_values_under("head_size", model), 0)}, "size") or 1
        found.shares_buffer &= found.beams == 1 or model.get("type") == "whisper"
        for key in (x for x, usual in _NOT_MODELLED.items() if any(y and y != usual for y in _values_under(x, genai))):
            problem = f"genai_config.json sets {key}, which changes its memory and is not modelled."
            found.gaps.append(Gap("unmodelled", f"{problem} Take that out to get a verdict."))
        found.positions, found.default_length = _count(model, "context_length"), _count(search, "max_length")
    elif path.is_dir():
        found.positions = _count(_config(folder / "config.json"), "max_position_embeddings")
    return found


def _values_under(key: str, config: object) -> Iterator[Any]:
    waiting = [config]
    for part in waiting:
        if isinstance(part, dict):
            yield from [part[key]] if key in part else ()
        waiting += part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()


def onnx_files(folder: Path) -> list[Path]:
    """A repository on the Hugging Face hub has them one folder down, and a diffusion pipeline one in each folder."""
    of_pipeline = sorted(folder.glob("*/*.onnx")) if (folder / "model_index.json").is_file() else []
    return sorted(folder.glob("*.onnx")) or sorted(folder.glob("onnx/*.onnx")) or of_pipeline


def _loaded_together(paths: list[Path]) -> Deployment:
    """One form of each model; a merged decoder stands for the two that it was made from."""
    forms: dict[str, Path] = {}
    for path in sorted(paths, key=lambda path: bool(_VARIANT.search(path.stem))):
        forms.setdefault(f"{path.parent.name}/{_VARIANT.sub('', path.stem)}", path)
    for merged in [stem for stem in forms if stem.endswith("_model_merged")]:
        for ending in _REPLACED_BY_MERGED:
            forms.pop(merged.removesuffix("_model_merged") + ending, None)
    kept = sorted(forms.values(), key=lambda path: ("decoder" in path.name, path.name))
    if others := [path.name for path in paths if path not in kept]:
        note = f"Taken for other forms of the same models, and not counted: {', '.join(others)}."
        return Deployment(kept, [f"{note} To size those, give a folder that holds only what is loaded."])
    return Deployment(kept)


def _config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes()) if path.is_file() else {}
    except (ValueError, RecursionError):
        raise FloodmarkError(f"{path} is not valid JSON. Export or download it again.") from None
    return config if isinstance(config, dict) else {}


def _count(config: dict[str, Any], key: str) -> int:
    return value if type(value := config.get(key)) is int and value > 0 else 0
