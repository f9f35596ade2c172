"""Temporaries of TensorFlow's own CPU kernels. File names are those of tensorflow/core/kernels."""

import os
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from math import prod

from floodmark.analyzer.graph.ops import Op, Shape
from floodmark.analyzer.units import BITS, KIB, MIB

REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "All", "Any")
_WORKING_SET = 30 * MIB  # the cache size that the convolution gradients assume
_SMALL_IMAGE = 256 * KIB  # of work; smaller ones are taken several at a time
_GLIBC_L3_CACHE_SIZE = 194

VOLUME_GRADIENT = "Conv3DBackpropFilterV2"
SPARED_BY_ONEDNN = ("Conv2DBackpropFilter", "Conv2DBackpropInput", "MaxPoolGrad", VOLUME_GRADIENT)


def add_temporaries(op: Op) -> None:
    op.plan.scratch += scratch_bytes(op)
    if op.type == "MaxPoolGrad":  # it pools again, over the first result if nothing else holds that
        op.outputs.append(replace(op.inputs[1], name=f"{op.name}:pooled", category="scratch"))
        op.plan.forwards = {0: (0,), 1: (1,)}


def scratch_bytes(op: Op) -> int:
    rule = _RULES.get(op.type)
    return rule(op) if rule else 0


def _element_bytes(op: Op) -> int:
    return BITS[op.outputs[0].dtype] // 8


def _columns(op: Op, kernel: Shape, whole_images_at_once: Callable[[int], bool]) -> int:
    """The im2col buffer: as many images as fill the working set, and at least one."""
    if any(dilation != 1 for dilation in op.attrs.get("dilations", ())):
        return 0
    pixels, patch, filters = prod(op.inputs[2].shape[1:-1]), prod(kernel[:-1]), kernel[-1]
    work = pixels * patch + pixels * filters + patch * filters
    images = -(-_WORKING_SET // _element_bytes(op) // work) if whole_images_at_once(work) else 1
    return images * pixels * patch * _element_bytes(op)


def _filter_gradient(op: Op) -> int:
    """conv_grad_filter_ops.cc"""
    return _columns(op, op.outputs[0].shape, lambda work: True)


def _input_gradient(op: Op) -> int:
    """conv_grad_input_ops.h: large images are taken one at a time."""
    return _columns(
        op, op.inputs[1].shape, lambda work: op.inputs[2].shape[0] > 1 and work * _element_bytes(op) < _SMALL_IMAGE
    )


def _max_pool_gradient(op: Op) -> int:
    """maxpooling_op.cc notes the place of each maximum as an int64."""
    return 8 * prod(op.inputs[1].shape)


def _product(op: Op) -> int:
    """matmul_op_impl.h multiplies half-precision matrices as float32 copies."""
    copies = 2 * sum(x.nbytes for x in (*op.inputs[:2], op.outputs[0])) if _element_bytes(op) == 2 else 0
    return copies + _packed_panels(op)


def _packed_panels(op: Op) -> int:
    """The BLAS packs panels of both operands for a shallow product of two wide matrices (sizes seen with AVX2)."""
    if len(op.outputs[0].shape) != 2 or not all(op.outputs[0].shape):
        return 0
    rows, columns = op.outputs[0].shape
    depth = prod(op.inputs[0].shape) // rows
    if depth > 256 or min(rows, columns) < 512:
        return 0
    return 4 * max(depth, 128) * (min(columns, 10_000) + 432)


def _volume_columns(op: Op) -> int:
    """conv_grad_filter_ops_3d.cc fills the L3 cache, and does without where that is over 25 times the operands."""
    kernel, volume, gradient = op.outputs[0], op.inputs[0], op.inputs[2]
    voxels, patch, filters = prod(gradient.shape[1:-1]), prod(kernel.shape[:-1]), kernel.shape[-1]
    work = (voxels * patch + voxels * filters + patch * filters) * _element_bytes(op)
    size = -(-l3_cache_bytes() // work) * voxels * patch * _element_bytes(op)
    return size if size <= 25 * (volume.nbytes + kernel.nbytes + gradient.nbytes) else 0


def l3_cache_bytes() -> int:
    """Of this machine's processor, as it reports it to Eigen."""
    try:
        return max(os.sysconf(_GLIBC_L3_CACHE_SIZE), 0) or _WORKING_SET
    except (AttributeError, OSError, ValueError):
        return _WORKING_SET


def _einsum(op: Op) -> int:
    """einsum_op_impl.h copies each operand whose axes are not grouped for a batched product, and then the result."""
    operands, result = op.attrs["equation"].replace("...", ".").split("->")
    terms = operands.split(",")
    if len(terms) != 2:
        return 0
    labels = sorted(dict.fromkeys("".join(terms)), key=lambda label: label != ".")
    shared = [label for label in labels if label in terms[0] and label in terms[1]]
    batch, summed = ("".join(x for x in shared if (x in result) == kept) for kept in (True, False))
    free = ["".join(x for x in labels if x in term and x not in shared) for term in terms]
    copied = [
        tensor
        for tensor, term, own in zip(op.inputs, terms, free, strict=True)
        if term not in (batch + own + summed, batch + summed + own)
    ]
    return sum(x.nbytes for x in copied) + (op.outputs[0].nbytes if result != batch + "".join(free) else 0)


def _reduction(op: Op) -> int:
    """reduction_ops_common.h transposes its input, unless kept and reduced axes form at most three runs."""
    source, axes = op.inputs[0], op.inputs[1].value
    if op.plan.views or axes is None:
        return 0
    reduced = {axis % len(source.shape) for axis in axes.reshape(-1).tolist()}
    runs = len(list(groupby(axis in reduced for axis, size in enumerate(source.shape) if size > 1)))
    return source.nbytes if runs > 3 else 0


_RULES: dict[str, Callable[[Op], int]] = {
    "Conv2DBackpropFilter": _filter_gradient,
    "Conv2DBackpropInput": _input_gradient,
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _product),
    "_FusedMatMul": _packed_panels,
    VOLUME_GRADIENT: _volume_columns,
    "Einsum": _einsum,
    "MaxPoolGrad": _max_pool_gradient,
    **dict.fromkeys(REDUCTIONS, _reduction),
}
