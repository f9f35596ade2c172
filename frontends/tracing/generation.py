"""The lengths of a generation and the edit that chunks its prefill, for KerasHub and ONNX alike."""

from dataclasses import dataclass

from floodmark.analyzer.errors import UnboundDimensionError
from floodmark.analyzer.settings import Edit, Settings


@dataclass(frozen=True)
class PrefillInChunks(Edit):
    tokens: int


def tokens_asked(settings: Settings, prompt: int | None = None, new_tokens: int | None = None) -> tuple[int, int]:
    """The prompt and the new tokens. The arguments are those of a program's own call."""
    asked = {"prompt": settings.sizes.prompt or prompt, "new-tokens": settings.sizes.new_tokens or new_tokens}
    if missing := [name for name, count in asked.items() if count is None]:
        flags = " ".join(f"--{name} N" for name in missing)
        raise UnboundDimensionError(f"A generation needs its lengths, in tokens. Add {flags}.", missing)
    return asked["prompt"] or 0, asked["new-tokens"] or 0
