"""Kernels that are made of other operators. They are run as those, so that each of their steps is recorded."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as functional

from floodmark.frontends.backends.torch import faking, internals

Kernel = Callable[..., Any]
ON_CARD: dict[Any, Kernel] = {}  # the functions for which a card has kernels of its own
IN_PYTHON: set[str] = set()  # the libraries whose kernels for CUDA make their tensors in Python
OF_LIBRARIES: dict[str, Kernel] = {}  # by a namespace, what is given each of its operators and their arguments
_OF_PADDING, _LONGEST_FUSED = 1, 1024  # a type of mask, and a number of scores


@cache
def kernel_of(operator: Any, is_faked: bool, is_on_card: bool) -> Kernel | None:
    name = operator.overloadpacket.__name__
    if operator.namespace in OF_LIBRARIES:
        return partial(OF_LIBRARIES[operator.namespace], operator)
    if is_on_card and operator in ON_CARD:
        return ON_CARD[operator]
    if is_on_card and operator.namespace in IN_PYTHON:
        return internals.cuda_kernel(operator)
    if is_on_card and operator is torch.ops.aten.binary_cross_entropy_with_logits.default:
        return partial(internals.run_generic_kernel, operator)
    if internals.is_composite(operator):  # it comes whole where autograd is off, as in inference mode
        return partial(internals.decompose, operator)
    return _pack if is_faked and name == "_pack_padded_sequence" else _OF_TRANSFORMERS.get(name)


def _pack(x: Any, lengths: Any, is_batch_first: bool) -> Any:
    """Lengths that only a real run knows are taken to be the longest."""
    x = x.transpose(0, 1) if is_batch_first else x
    with internals.unwatched():
        lengths = torch.full(lengths.shape, len(x), device="cpu") if faking.is_fake(lengths) else lengths
        batch_sizes = (lengths[:, None] > torch.arange(int(lengths.max()), device="cpu")).sum(0)
        total = int(batch_sizes.sum())
    return x.contiguous().flatten(0, 1)[:total].clone(), batch_sizes


def _attention(query: Any, key: Any, value: Any, width: int, heads: int, *others: Any) -> Any:
    """nn.MultiheadAttention in eval mode. It builds all its scores, unless a card can take a fused kernel."""
    given = [*others, *[None, True, True, None][len(others) - 4 :]]
    weight, bias, out_weight, out_bias, mask, needs_weights, averages, mask_type = given
    shape = *query.shape[:2], heads, -1
    if faking.is_on_card(query) and mask is None and not needs_weights and width // heads % 8 == 0:
        parts = [x.view(shape).transpose(1, 2) for x in functional.linear(query, weight, bias).chunk(3, -1)]
        y = functional.scaled_dot_product_attention(*parts).transpose(1, 2).reshape(query.shape)
        return functional.linear(y, out_weight, out_bias), None
    parts = functional.linear(query, weight).view(*shape[:2], 3, *shape[2:]).permute(2, 0, 3, 1, 4).contiguous()
    scores = parts[0] @ parts[1].mT
    if mask is not None:  # or else the softmax is in place
        scores = _masked_softmax(scores, mask, mask_type)
    scores = scores if needs_weights else None
    y = functional.linear(parts[0].transpose(1, 2).reshape(query.shape), out_weight, out_bias)
    return y, scores.mean(1) if scores is not None and averages else scores


def _masked_softmax(scores: Any, mask: Any, mask_type: int | None) -> Any:
    """A card's fused kernel takes rows of up to 1,024 scores. Longer ones are masked in a copy (SoftMax.cu)."""
    dense = mask.new_empty(scores.shape if mask_type != _OF_PADDING else mask.shape, dtype=torch.bool)
    if not faking.is_on_card(scores) or scores.shape[-1] <= _LONGEST_FUSED:
        return scores.softmax(-1)
    unused = torch.empty_like(scores)
    result = scores.clone().softmax(-1)
    del unused, dense
    return result


def _encoder_layer(x: Any, width: int, heads: int, *others: Any) -> Any:
    """nn.TransformerEncoderLayer in eval mode, after aten/src/ATen/native/transformers/transformer.cpp."""
    projections, norms_first, norms, (up, up_bias, down, down_bias) = others[:4], others[5], others[7:11], others[11:15]
    mask, mask_type = (*others[15:], None, None)[:2]
    y = functional.layer_norm(x, [width], *norms[:2]) if norms_first else x
    y = _attention(y, y, y, width, heads, *projections, mask, False, True, mask_type)[0].add_(x)
    before = y = y if norms_first else functional.layer_norm(y, [width], *norms[:2])
    y = functional.layer_norm(y, [width], *norms[2:]) if norms_first else y
    y = functional.linear(functional.linear(y, up, up_bias), down, down_bias).add_(before)
    return y if norms_first else functional.layer_norm(y, [width], *norms[2:])


_OF_TRANSFORMERS: dict[str, Kernel] = {
    "_native_multi_head_attention": _attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    # nn.TransformerEncoder drops the padding in eval mode. There may be none.
    "_nested_tensor_from_mask_left_aligned": lambda *_, **__: True,
    "_nested_tensor_from_mask": lambda x, *_, **__: x.clone(),
    "to_padded_tensor": lambda x, *_, **__: x.clone(),
}
