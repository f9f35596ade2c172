"""Write the deployments that the benchmarks of resident size and of generation use: real exports of public models.

Usage: python -m benchmarks.onnx_published FOLDER [NAME ...]

It needs optimum-onnx, onnxruntime-genai, skl2onnx and the Hugging Face hub. The builder of onnxruntime-genai
needs a later transformers than Optimum does: run it once with each. Folders that exist are kept. Those in
FOLDER/held_out were not looked at until the rules for loading were finished.
"""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def optimum(model: str, task: str, folder: Path) -> None:
    command = ["-m", "optimum.exporters.onnx", "--model", model, "--task", task, str(folder)]
    subprocess.run([sys.executable, *command], check=True)


def genai(precision: str, folder: Path) -> None:
    command = ["-m", "onnxruntime_genai.models.builder", "-m", SMOLLM, "-p", precision, "-e", "cpu", "-o", str(folder)]
    command += ["-c", str(folder.parent / ".cache"), "--extra_options", "hf_token=false"]
    subprocess.run([sys.executable, *command], check=True)


def searching(name: str, folder: Path, **options: int) -> None:
    """One of onnxruntime-genai's, with other options for its search."""
    config = json.loads((shutil.copytree(folder.with_name(name), folder) / "genai_config.json").read_text())
    config["search"] |= options
    (folder / "genai_config.json").write_text(json.dumps(config))


def with_half_logits(name: str, folder: Path) -> None:
    """As an export for a card has them. The builder's own float16 does not run on a CPU."""
    model = onnx.load(path := shutil.copytree(folder.with_name(name), folder) / "model.onnx", load_external_data=False)
    next(node for node in model.graph.node if "logits" in node.output).output[0] = "wide"
    model.graph.node.append(onnx.helper.make_node("Cast", ["wide"], ["logits"], to=onnx.TensorProto.FLOAT16))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    onnx.save(model, path)


def download(repository: str, file: str, folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    content = Path(hf_hub_download(repository, file)).read_bytes()
    folder.mkdir()
    (folder / "model.onnx").write_bytes(content)


def quantized(source: str, folder: Path) -> None:
    """As `floodmark advise` prints it."""
    from onnxruntime.quantization import quantize_dynamic

    folder.mkdir()
    quantize_dynamic(folder.parent / source / "model.onnx", folder / "model.onnx", op_types_to_quantize=["MatMul"])


def four_bit(source: str, folder: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(folder.parent / source / "model.onnx"), block_size=32)
    quantizer.process()
    folder.mkdir()
    onnx.save(quantizer.model.model, folder / "model.onnx")


def external(source: str, folder: Path) -> None:
    folder.mkdir()
    onnx.save(onnx.load(folder.parent / source / "model.onnx"), folder / "model.onnx", save_as_external_data=True)


def chosen(source: str, names: str, folder: Path) -> None:
    folder.mkdir()
    for name in names.split():
        (folder / f"{name}.onnx").hardlink_to(folder.parent / source / f"{name}.onnx")


def forest(kind: str, trees: int, folder: Path) -> None:
    import skl2onnx
    import sklearn.ensemble

    random = np.random.default_rng(0)
    x, y = random.random((8000, 20), np.float32), random.integers(0, 3, 8000)
    fitted = getattr(sklearn.ensemble, kind)(trees, random_state=0).fit(x, y)
    folder.mkdir()
    onnx.save(skl2onnx.to_onnx(fitted, x[:1]), folder / "model.onnx")


EMBEDS, GENERATES, TRANSLATES = "feature-extraction", "text-generation-with-past", "text2text-generation-with-past"
WRITERS: dict[str, Callable[[Path], None]] = {
    "studied/distilgpt2": partial(optimum, "distilbert/distilgpt2", GENERATES),
    "studied/multilingual": partial(optimum, "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", EMBEDS),
    "studied/multilingual_int8": partial(quantized, "multilingual"),
    "studied/multilingual_int8_external": partial(external, "multilingual_int8"),
    "studied/t5": partial(optimum, "google-t5/t5-small", TRANSLATES),
    "studied/t5_merged": partial(chosen, "t5", "encoder_model decoder_model_merged"),
    "studied/t5_split": partial(chosen, "t5", "encoder_model decoder_model decoder_with_past_model"),
    "studied/smollm_genai_int4": partial(genai, "int4"),
    "studied/smollm_genai_beams": partial(searching, "smollm_genai_int4", num_beams=4),
    "studied/smollm_genai_chunks": partial(searching, "smollm_genai_int4", chunk_size=128),
    "studied/smollm_genai_fp16": partial(with_half_logits, "smollm_genai_int4"),
    "studied/resnet": partial(optimum, "microsoft/resnet-50", "image-classification"),
    "studied/resnet_external": partial(external, "resnet"),
    "studied/minilm": partial(download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "studied/minilm_4_bit": partial(four_bit, "minilm"),
    "studied/bert": partial(optimum, "google-bert/bert-base-uncased", EMBEDS),
    "studied/kokoro": partial(download, "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
    "studied/piper": partial(download, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "studied/random_forest": partial(forest, "RandomForestClassifier", 60),
    "held_out/smollm": partial(optimum, SMOLLM, GENERATES),
    "held_out/smollm_genai_fp32": partial(genai, "fp32"),
    "held_out/whisper": partial(optimum, "openai/whisper-tiny", "automatic-speech-recognition-with-past"),
    "held_out/whisper_merged": partial(chosen, "whisper", "encoder_model decoder_model_merged"),
    "held_out/distilbert": partial(optimum, "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "auto"),
    "held_out/distilbert_int8": partial(quantized, "distilbert"),
    "held_out/distilbert_external": partial(external, "distilbert"),
    "held_out/vit": partial(optimum, "google/vit-base-patch16-224", "image-classification"),
    "held_out/wav2vec": partial(optimum, "facebook/wav2vec2-base-960h", "automatic-speech-recognition"),
    "held_out/minilm_int8": partial(download, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "held_out/extra_trees": partial(forest, "ExtraTreesRegressor", 40),
}

if __name__ == "__main__":
    for name, write in WRITERS.items():
        target = Path(sys.argv[1], name)
        if not target.exists() and (target.name in sys.argv[2:] or not sys.argv[2:]):
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                write(target)
            except Exception as error:
                print(f"{name} was not written: {error}")
