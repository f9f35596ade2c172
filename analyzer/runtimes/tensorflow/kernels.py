"""Which of TensorFlow's kernels share or overwrite an input's buffer. The same on a CPU and a GPU.

File names are those of tensorflow/core/kernels.
"""

from math import prod

from floodmark.analyzer.graph.ops import Graph, Op, Shape, Tensor
from floodmark.analyzer.graph.verify import apply_rule
from floodmark.analyzer.units import HANDLE, byte_size

_ALIGNMENT = 64

_ALWAYS_VIEWS = frozenset(
    "Identity IdentityN Reshape Squeeze ExpandDims StopGradient PreventGradient EnsureShape Bitcast CheckNumerics "
    "ReadVariableOp DestroyTemporaryVariable AssignAdd".split()
)
# These hand their input on when they find nothing to do.
_VIEWS_AT_SAME_SIZE = frozenset("Tile BroadcastTo Pad PadV2 Sum Mean Max Min Prod All Any Slice StridedSlice".split())

# forward_input_or_allocate_output in cwise_ops_common.h, numeric_op.h and each op's own file.
_OVERWRITES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(
        "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Digamma Erf Erfc Erfinv Exp Expm1 Floor Inv Invert Lgamma "
        "Log Log1p LogicalNot Neg Reciprocal Rint Round Rsqrt Sigmoid Sign Sin Sinh Sqrt Square Tan Tanh Relu Relu6 "
        "LeakyRelu Elu Selu Softplus Softsign Softmax LogSoftmax BiasAdd ZerosLike OnesLike ClipByValue Snapshot "
        "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 _FusedBatchNormEx _UnaryOpsComposition "
        "TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin "
        "TensorStridedSliceUpdate MatrixBandPart MatrixSetDiagV3".split(),
        (0,),
    ),
    **dict.fromkeys(
        "Add AddV2 Sub Mul MulNoNan Div RealDiv DivNoNan FloorDiv FloorMod Mod TruncateDiv Pow Maximum Minimum "
        "SquaredDifference Atan2 Xdivy Xlogy Xlog1py LogicalAnd LogicalOr BitwiseAnd BitwiseOr BitwiseXor LeftShift "
        "RightShift ReluGrad Relu6Grad LeakyReluGrad EluGrad SeluGrad SoftplusGrad SoftsignGrad TanhGrad SigmoidGrad "
        "SqrtGrad RsqrtGrad ReciprocalGrad InvGrad".split(),
        (0, 1),
    ),
    "Select": (1, 2),
    "SelectV2": (1, 2),
    "DepthwiseConv2dNativeBackpropFilter": (1,),
}
_CROSS_ENTROPIES = ("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")


def mark_sharing(graph: Graph) -> None:
    """Fill in each op's views, forwards and list effects."""
    apply_rule(_mark_op, graph.walk())
    _mark_variables(graph)


def _mark_op(op: Op) -> None:
    if op.body is not None or _mark_container(op):
        return
    views = {index: index if op.type == "IdentityN" else 0 for index in range(len(op.outputs))}
    if op.inputs and _is_view(op) and all(_fits_in(op.outputs[y], op.inputs[x]) for y, x in views.items()):
        op.plan.views = views
    elif forwards := _forwards(op):
        op.plan.forwards = forwards


def _fits_in(view: Tensor, source: Tensor) -> bool:
    """False only in a graph whose sizes were edited."""
    return view.nbytes <= source.nbytes or source.dtype == HANDLE


def _mark_container(op: Op) -> bool:
    """list_kernels.h: a list holds its elements by reference, and only stacking or unstacking copies them."""
    match op.type:
        case "TensorListPushBack":
            op.plan.packs = (0, 1)
        case "TensorListSetItem":
            op.plan.packs = (2,) if op.attrs.get("list_length") == 1 else (0, 2)
        case "OptionalFromValue":
            op.plan.packs = tuple(range(len(op.inputs)))
        case "AddN" | "AddV2" if "full_list" in op.attrs:
            op.plan.views = {0: op.attrs["full_list"][0]}  # each sum takes the place of an element
        case "AddN" | "AddV2" if op.outputs[0].dtype == HANDLE:
            op.plan.packs = tuple(range(len(op.inputs)))
        case "TensorListPopBack" | "OptionalGetValue":
            op.plan.unpacks = True
        case "TensorListGetItem":
            op.plan.views = {0: 0}
        case "TensorListFromTensor":
            _give_storage(op.outputs[0], op.inputs[0].shape, op.inputs[0].dtype)
        case "ZerosLike" if "full_list" in op.attrs:
            _give_storage(op.outputs[0], *op.attrs["full_list"][1:])
        case _:
            return False
    return True


def _give_storage(handle: Tensor, shape: Shape, dtype: str) -> None:
    handle.shape, handle.dtype, handle.nbytes = shape, dtype, byte_size(shape, dtype)


def _is_view(op: Op) -> bool:
    if op.type in _ALWAYS_VIEWS:
        return True
    if not op.outputs:
        return False
    source, result = op.inputs[0], op.outputs[0]
    if op.type in _VIEWS_AT_SAME_SIZE and prod(source.shape) == prod(result.shape):
        return True
    match op.type:
        case "Cast":
            return source.dtype == result.dtype
        case "Pack" | "AddN":
            return len(op.inputs) == 1
        case "Transpose" if op.inputs[1].value is not None:  # transpose_op.cc: only axes of size 1 move
            moved = [axis for axis in op.inputs[1].value.tolist() if source.shape[axis] != 1]
            return moved == sorted(moved)
        case "Unpack":
            return op.attrs.get("axis", 0) in (0, -len(source.shape)) and _rows_are_aligned(source)
        case "Slice" | "StridedSlice" | "SplitV":
            return all(_takes_whole_rows(source, y) for y in op.outputs) and _has_unit_strides(op)
    return False


def _takes_whole_rows(source: Tensor, part: Tensor) -> bool:
    """ops_util.h: a slice along the first axis shares the buffer, if each row starts on an aligned address."""
    return source.shape[1:] in (part.shape[1:], part.shape) and _rows_are_aligned(source)


def _rows_are_aligned(tensor: Tensor) -> bool:
    return bool(tensor.shape and tensor.shape[0]) and (tensor.nbytes // tensor.shape[0]) % _ALIGNMENT == 0


def _has_unit_strides(op: Op) -> bool:
    if op.type != "StridedSlice":
        return True
    strides = op.inputs[3].value
    return strides is not None and bool((strides == 1).all()) and op.attrs.get("shrink_axis_mask", 0) <= 1


def _forwards(op: Op) -> dict[int, tuple[int, ...]]:
    if op.type in _CROSS_ENTROPIES:
        return {1: (0,)}  # the gradient overwrites the logits
    candidates = range(len(op.inputs)) if op.type == "AddN" else _OVERWRITES.get(op.type, ())
    if not candidates:
        return {}
    result = op.outputs[0]
    return {
        0: tuple(i for i in candidates if (op.inputs[i].dtype, op.inputs[i].nbytes) == (result.dtype, result.nbytes))
    }


def _mark_variables(graph: Graph) -> None:
    """training_op_helpers.h: an update copies a variable that is still being read. Once a variable has been gathered
    from or scattered to, each read copies it instead."""
    ops = [op for op in graph.ops if op.inputs]
    sparse = {op.inputs[0] for op in ops if op.type.startswith(("ResourceGather", "ResourceScatter"))}
    for op in ops:
        if op.type == "ReadVariableOp" and op.plan.views:
            op.plan.views, op.plan.access = ({}, None) if op.inputs[0] in sparse else (op.plan.views, "read")
        elif op.type in ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"):
            op.plan.access = "update"


def keep_constants(graph: Graph) -> None:
    """A Const kernel owns its tensor for as long as the function exists, so a step allocates nothing for it."""
    for op in graph.walk():
        if op.type == "Const" and op.outputs:
            tensor = op.outputs[0]
            device = tensor.device or op.plan.device
            graph.inputs.append(Tensor(tensor.name, tensor.shape, tensor.dtype, "scratch", op.layer, device))
            tensor.count = 0
