"""Kernels that Transformers would fetch from the hub, or take from flash-attn."""

import os
from functools import partial
from typing import Any

import torch

from floodmark.frontends.backends.torch import internals
from floodmark.frontends.backends.torch.libraries.calls import Calls
from floodmark.frontends.programs.dry_run import Ended
from floodmark.frontends.tracing.patching import Original, when_imported

_FLASH, _MODELS = "transformers.modeling_flash_attention_utils", "transformers.modeling_utils"
_IN_PLACE_OF = "Kernels from the hub are not fetched. PyTorch's own layers count in their place, and may keep more."


def watch(calls: Calls) -> None:
    def enabled(original: Original) -> bool:
        if is_wanted and torch.cuda.is_available():
            calls.follower.stages.assume(_IN_PLACE_OF)
        return False

    def get_kernel(original: Original, name: str, *others: object, **options: object) -> None:
        raise Ended(f"the kernel {name} is on the hub, and is not fetched. Use PyTorch's own function in its place")

    is_wanted = os.environ.get("USE_HUB_KERNELS", "yes").lower() in ("1", "on", "yes", "true")
    os.environ["USE_HUB_KERNELS"] = "0"
    when_imported(_MODELS, "_kernels_enabled", enabled)
    when_imported("kernels", "get_kernel", get_kernel)
    when_imported(_MODELS, "PreTrainedModel._check_and_adjust_attn_implementation", _choose_attention)
    when_imported(_MODELS, "PreTrainedModel._flash_attn_can_dispatch", lambda *_, **__: True)
    when_imported(_FLASH, "_lazy_imports", _flash_functions)


def _choose_attention(original: Original, model: Any, attn_implementation: Any, *others: object, **options: Any) -> Any:
    if "flash" not in str(attn_implementation):
        return original(model, attn_implementation, *others, **options)
    if torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0):
        raise Ended('FlashAttention needs a card of Ampere\'s generation or later. Use attn_implementation="sdpa"')
    return "flash_attention_2"


def _flash_functions(original: Original, *arguments: object, **options: object) -> tuple[Any, ...]:
    """PyTorch has a copy of flash-attn's kernels."""
    module = original.__globals__
    plain = partial(_flash, cu_seqlens_q=None, cu_seqlens_k=None)
    has_cache = "_flash_with_kvcache_fn" in module
    return plain, _flash, *[None] * has_cache, module["_pad_input"], module["_unpad_input"]


def _flash(q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, dropout_p: float = 0.0, **_: object) -> Any:
    lengths = q.shape[-3], k.shape[-3]
    return internals.FLASH_ATTENTION(q, k, v, cu_seqlens_q, cu_seqlens_k, *lengths, dropout_p, False, False)[0]
