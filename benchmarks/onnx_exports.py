"""Write the exports that the ONNX benchmarks use.

Usage: python -m benchmarks.onnx_exports FOLDER torch|keras|derived|store

`torch` needs torch, transformers and onnxscript; `keras` needs tensorflow and tf2onnx; `derived` needs onnxruntime
and sympy, and the other two done. Files that exist are kept. Those in FOLDER/unseen were not looked at until the
first version of the rules was finished. Those in FOLDER/later were made after the second, and those in
FOLDER/full_size have their published widths and depths. `store` packs them all into benchmarks/data/onnx, for
benchmarks.accuracy.
"""

import lzma
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks.records import DATA, recorded

Writers = Iterator[tuple[str, Callable[[Path], object]]]

TORCH = {
    "seen": "mlp_dyn vgg_ts skips_ts generator_ts lstm_ts rnn_ts bert_ts t5_ts llama_ts llama_dyn resnet_ts "
    "convnext_ts efficientnet_ts swin_ts vit_dyn wav2vec_ts",
    "unseen": "skips_dyn gru_ts distilbert_ts distilbert_dyn albert_ts deberta_ts neox_dyn opt_ts regnet_ts "
    "convnext_dyn mobilenet_dyn segformer_ts whisper_dyn",
    "later": "roberta_ts qwen_ts roberta_dyn23 gpt2_ts gpt2_dyn mpnet_ts poolformer_ts mobilevit_ts",
    "full_size": "resnet50_ts convnext_tiny_ts vit_base_ts bert_base_ts distilbert_base_ts",
}
LIGHT = {
    "seen": "bvlc_alexnet densenet121 inception_v1 shufflenet",
    "unseen": "inception_v2 resnet50 squeezenet zfnet512",
}


def export_torch(name: str, path: Path, training: bool = False) -> None:
    """A name that ends in _ts takes the TorchScript exporter, at the opset that Optimum long used; _dyn, dynamo."""
    import torch

    from benchmarks.models.torch_networks import NETWORKS

    torch.manual_seed(0)
    network = NETWORKS[name.rpartition("_")[0]]
    model = network.build().train(training)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.01 * torch.rand_like(weight)  # exporters merge equal tensors
    axes = {axis: size for axis, size in enumerate(network.shape) if isinstance(size, str)}
    if "_dyn" in name:
        options = {"dynamo": True, "dynamic_shapes": (axes,), "external_data": False, "verbose": False}
        options["opset_version"] = 23 if name.endswith("23") else None  # which has Attention and RMSNormalization
    else:
        options = {"dynamo": False, "dynamic_axes": {"x": axes}, "opset_version": 17 if training else 14}
    if training:
        options |= {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    torch.onnx.export(model, (network.example({"batch": 2, "sequence": 24}),), path, input_names=["x"], **options)


def torch_writers() -> Writers:
    for group, names in TORCH.items():
        for name in names.split():
            yield f"{group}/{name}", partial(export_torch, name)
    for case in recorded("onnx_training"):
        name = case["model"].removesuffix(".onnx")
        yield name, partial(export_torch, f"{Path(name).name}_ts", training=True)


def keras_writers() -> Writers:
    import keras
    from keras import layers

    def export(build: Callable[[], keras.Model], path: Path) -> None:
        model = build()
        model(np.ones((1, *model.input_shape[1:])))
        model.export(str(path), format="onnx", verbose=False)

    def recurrent(cell: layers.Layer) -> keras.Model:
        return keras.Sequential([keras.Input((120, 32)), layers.Conv1D(64, 3), cell, layers.Dense(200, "softmax")])

    def attention() -> keras.Model:
        x = keras.Input((128, 64))
        y = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
        return keras.Model(x, layers.Dense(64)(layers.Dense(256, "relu")(y)))

    zoo = {"weights": None, "input_shape": (96, 96, 3)}
    builders = {
        "seen/mobilenet_keras": lambda: keras.applications.MobileNet(alpha=0.5, **zoo),
        "seen/lstm_keras": lambda: recurrent(layers.LSTM(96, return_sequences=True)),
        "seen/attention_keras": attention,
        "unseen/gru_keras": lambda: recurrent(layers.Bidirectional(layers.GRU(96, return_sequences=True))),
        "unseen/mobilenet3_keras": lambda: keras.applications.MobileNetV3Small(**zoo),
    }
    for name, build in builders.items():
        yield name, partial(export, build)


def derived_writers(folder: Path) -> Writers:
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.transformers import float16, optimizer

    class OneBatch(quantization.CalibrationDataReader):
        def __init__(self, source: Path) -> None:
            shape = [dim.dim_value or 1 for dim in onnx.load(source).graph.input[0].type.tensor_type.shape.dim]
            self.batches = iter([{"x": np.random.default_rng(0).random(shape, np.float32)}])

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.batches, None)

    def four_bits(source: Path, path: Path) -> None:
        quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32)
        quantizer.process()
        onnx.save(quantizer.model.model, path)

    def fused(source: Path, path: Path) -> None:
        optimizer.optimize_model(str(source), "bert", 4, 128, opt_level=0).save_model_to_file(str(path))

    kinds = {
        "int8": partial(quantization.quantize_dynamic, op_types_to_quantize=["MatMul", "LSTM"]),
        "qdq": lambda source, path: quantization.quantize_static(source, path, OneBatch(source)),
        "int4": four_bits,
        "fused": fused,
        "half": lambda source, path: onnx.save(
            float16.convert_float_to_float16(onnx.load(source), keep_io_types=True), path
        ),
    }
    derived = {
        "seen": "bert_ts_int8 lstm_ts_int8 resnet_ts_qdq llama_ts_int4 bert_ts_fused bert_ts_half resnet_ts_half",
        "unseen": "opt_ts_int8 regnet_ts_qdq distilbert_ts_int4 distilbert_ts_fused albert_ts_fused distilbert_ts_half",
    }
    light = Path(onnx.__file__).parent / "backend/test/data/light"
    for group, names in derived.items():
        for name in names.split():
            source, _, kind = name.rpartition("_")
            yield f"{group}/{name}", partial(kinds[kind], folder / group / f"{source}.onnx")
        for name in LIGHT[group].split():
            yield f"{group}/{name}_light", partial(shutil.copyfile, light / f"light_{name}.onnx")


def store(folder: Path) -> None:
    """Zeros in place of the large weights pack to nothing, and no prediction reads them."""
    for path in sorted(folder.glob("*/*.onnx")):
        if not path.stem.endswith("_light"):  # those come with onnx
            model = onnx.load(path)
            for item in (*model.graph.node, *(node for function in model.functions for node in function.node)):
                item.ClearField("doc_string")  # exporters write stack traces, with this machine's paths
                traces = [at for at, x in enumerate(item.metadata_props) if x.key.endswith("stack_trace")]
                for at in reversed(traces):
                    del item.metadata_props[at]
            for tensor in _tensors(model.graph):
                if len(tensor.raw_data) > 256 and tensor.data_type not in (tensor.INT64, tensor.BOOL):
                    tensor.raw_data = bytes(len(tensor.raw_data))
                if len(tensor.float_data) > 64:
                    tensor.float_data[:] = [0.0] * len(tensor.float_data)
            (target := DATA / "onnx" / path.parent.name).mkdir(parents=True, exist_ok=True)
            (target / f"{path.name}.xz").write_bytes(lzma.compress(model.SerializeToString(), preset=2))


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield attribute.t
        yield from _tensors(attribute.g)


def main(folder: Path, kind: str) -> None:
    if kind == "store":
        return store(folder)
    writers = {"torch": torch_writers, "keras": keras_writers, "derived": partial(derived_writers, folder)}
    for name, write in writers[kind]():
        path = folder / f"{name}.onnx"
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            try:
                write(path)
            except Exception as error:  # one exporter's failure should not cost the rest
                print(f"FAILED {name}: {str(error)[:300]}", flush=True)
    return None


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
