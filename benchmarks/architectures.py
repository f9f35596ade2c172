"""Sizes architectures of Transformers from their default configs, and holds each to the library's count of parameters.

Usage: python -m benchmarks.architectures [--every N] [TYPE ...]
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers

import floodmark

_MODES = {
    "inference": {},
    "generation": {"prompt": 256, "new_tokens": 512},
    "training": {"mode": "training"},
}
# A kind, and then each one's class and the way in which it is run.
_TABLE = """
dense LlamaForCausalLM:generation MistralForCausalLM:generation Qwen2ForCausalLM:inference Qwen3ForCausalLM:generation
dense Gemma2ForCausalLM:training Gemma3ForCausalLM:generation Phi3ForCausalLM:training GPT2LMHeadModel:training
dense GPTNeoXForCausalLM:inference OPTForCausalLM:generation BloomForCausalLM:generation FalconForCausalLM:inference
dense BertForMaskedLM:training DebertaV2ForSequenceClassification:training ModernBertForMaskedLM:training
dense LongformerForMaskedLM:inference MambaForCausalLM:generation
experts MixtralForCausalLM:generation Qwen2MoeForCausalLM:inference Qwen3MoeForCausalLM:training
experts OlmoeForCausalLM:training DeepseekV3ForCausalLM:generation GptOssForCausalLM:generation
experts SwitchTransformersForConditionalGeneration:inference
encoder-decoder T5ForConditionalGeneration:training BartForConditionalGeneration:generation MarianMTModel:inference
encoder-decoder PegasusForConditionalGeneration:training M2M100ForConditionalGeneration:generation
vision ViTForImageClassification:training ResNetForImageClassification:training SwinForImageClassification:training
vision ConvNextForImageClassification:inference Dinov2Model:training SegformerForSemanticSegmentation:inference
vision CLIPModel:training VideoMAEForVideoClassification:inference LlavaForConditionalGeneration:generation
vision DetrForObjectDetection:inference
speech WhisperForConditionalGeneration:training Wav2Vec2ForCTC:training HubertForSequenceClassification:inference
speech ASTForAudioClassification:training WavLMModel:inference
"""
CASES = [(kind, *x.split(":")) for kind, *row in map(str.split, _TABLE.strip().splitlines()) for x in row]


def _answers(case: tuple[str, str, str], folder: str, parameters: int) -> bool:
    try:
        report = floodmark.analyze(folder, device="H100", **_MODES[case[2]]).to_dict()
    except floodmark.FloodmarkError as error:
        print(*case, error, flush=True)
        return False
    gaps = [gap["reason"] for gap in report["gaps"]]
    print(*case, f"{report['peak_bytes'] / 2**30:.2f} GiB", report["parameters"], parameters, *gaps, flush=True)
    return report["parameters"] == parameters and report["complete"]


def _saved(name: str, root: str) -> tuple[str, int]:
    kind = getattr(transformers, name)
    config = kind.config_class(architectures=[name])
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    config.save_pretrained(folder := f"{root}/{name}")
    with torch.device("meta"):
        return folder, kind(config).num_parameters()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--every", type=int, default=1)
    given = parser.parse_intermixed_args()
    cases = [x for x in CASES if not given.words or any(word in x[1] for word in given.words)][:: given.every]
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(2) as pool:
        right = sum(pool.map(_answers, cases, *zip(*(_saved(name, root) for _, name, _ in cases), strict=True)))
    print(f"{right} of {len(cases)} are answered in full, with the library's own count of parameters.")
    raise SystemExit(right < 0.9 * len(cases))
