"""Holds programs of Transformers, TRL, Accelerate, Lightning and torchrun to their runs on the stub GPU.

Usage: python -m benchmarks.libraries [check|record|calculators|cost] [--every N] [WORD ...]

check        compares the programs in library_programs with their records, and fails past the manual's bounds.
record       measures them anew, every step of them, on a stub A100.
calculators  asks `accelerate estimate-memory` and hf-mem about those that load a model from the hub.
cost         times large models, beside one step under PyTorch's MemTracker.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import floodmark
from benchmarks.records import Record, chosen, write
from benchmarks.stub_runs import on_stub

PROGRAMS = Path(__file__).with_name("library_programs")
# What each calculator is told of a program: its model, the type, whether all of it trains, the batch and the length.
_FOR_CALCULATORS = {
    "pretrained_trains": ("openai-community/gpt2", "float32", True, 8, 512),
    "trainer_pads": ("distilbert/distilbert-base-uncased", "float32", True, 16, 339),
    "sft_lora": ("HuggingFaceTB/SmolLM2-135M-Instruct", "float32", False, 4, 720),
    "qlora": ("openai-community/gpt2", "int4", False, 2, 128),
    "pretrained_answers": ("HuggingFaceTB/SmolLM2-135M-Instruct", "float16", False, 16, 2012),
    "generate_static": ("distilbert/distilgpt2", "int8", False, 24, 127),
}
_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16", "vocab_size": 128256}
_LLAMA |= {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_WIDTHS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
_LARGE = {"8 G": (4096, 14336, 32, 32), "70 G": (8192, 28672, 80, 64)}
_FINE_TUNING = """import sys, torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
ids = torch.ones(2048, dtype=torch.long)
arguments = TrainingArguments("out", per_device_train_batch_size=1, max_steps=100_000, report_to="none")
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}] * 100_000).train()
"""
_TRACKED = """import sys, torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM
with FakeTensorMode(allow_non_fake_inputs=True):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(sys.argv[1]))
    optimizer, tracker, ids = torch.optim.AdamW(model.parameters()), MemTracker(), torch.ones((1, 2048)).long()
    tracker.track_external(model, optimizer)
    with tracker:
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
"""


def _ranks(program: str) -> int:
    return int(found[1]) if (found := re.match(r"ranks(\d+)", program)) else 1


def record() -> None:
    def measure(file: Path) -> Record:
        found = on_stub(["--card", "A100"], "measure_torch.py", "--ranks", _ranks(file.stem), file)
        assert found["ran"], file
        sizes = {name: found[name] for name in ("allocated_bytes", "requested_bytes", "reserved_bytes")}
        return {"program": file.stem, "set": file.parent.name, **sizes}

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), ThreadPoolExecutor(2) as pool:
        write("stub_libraries", list(pool.map(measure, sorted(PROGRAMS.glob("*/*.py")))))


def _error(case: Record) -> float:
    file = PROGRAMS / case["set"] / f"{case['program']}.py"
    report = floodmark.analyze(file, device="A100", gpus=_ranks(case["program"])).to_dict()
    error, gaps = report["peak_bytes"] / case["allocated_bytes"] - 1, [gap["reason"] for gap in report["gaps"]]
    print(" ".join([f"{error:+7.1%}", case["program"], *gaps, "\n"]), end="", flush=True)
    return error if report["complete"] else -1.0


def check(cases: list[Record]) -> bool:
    with ThreadPoolExecutor(2) as pool:
        errors = list(pool.map(_error, cases))
    median = statistics.median(map(abs, errors))
    print(f"{len(errors)} programs: median {median:.2%}; {min(errors):+.1%} to {max(errors):+.1%}")
    return median <= 0.02 and max(map(abs, errors)) <= 0.1


def _output(name: str, *arguments: object) -> str:
    command = [str(Path(sys.executable).with_name(name)), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def calculators(cases: list[Record]) -> bool:
    for case in (case for case in cases if case["program"] in _FOR_CALCULATORS):
        name, dtype, trains, batch, length = _FOR_CALCULATORS[case["program"]]
        table = _output("accelerate", "estimate-memory", name, "--library_name", "transformers", "--dtypes", dtype)
        number, unit = re.findall(r"([\d.]+) ([KMG])B", table)[2 if trains else 1]
        sizes = "--batch-size", batch, "--max-model-len", length
        theirs = json.loads(_output("hf-mem", "--model-id", name, "--json-output", "--experimental", *sizes))
        answers = float(number) * 1024 ** " KMG".index(unit), theirs["total_memory"]
        print(
            "accelerate {:+.0%}, hf-mem {:+.0%}, ours".format(*(x / case["allocated_bytes"] - 1 for x in answers)),
            end="",
        )
        _error(case)
    return True


def _cost(*arguments: object) -> str:
    """Of a command and all its children: their time on the CPU, and the RAM of the largest."""
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    said, (_, status, used) = process.stderr.read(), os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 1) and b"Traceback" not in said, said
    return f"{used.ru_utime + used.ru_stime:.0f} s and {used.ru_maxrss / 2**20:.2f} GiB"


def cost(_: list[Record]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(_FINE_TUNING)
        for name, widths in _LARGE.items():
            Path(folder, "config.json").write_text(json.dumps(_LLAMA | dict(zip(_WIDTHS, widths, strict=True))))
            ours = "-m", "floodmark", "analyze", "--device", "H100"
            print(f"{name}, a generation by its folder:", _cost(*ours, folder, "--prompt", 8000, "--new-tokens", 8000))
            print(f"{name}, 100,000 updates:", _cost(*ours, f"{folder}/train.py", "--", folder))
            print(f"{name}, one step under MemTracker:", _cost("-c", _TRACKED, folder), flush=True)
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("job", choices=("check", "record", "calculators", "cost"))
    parser.add_argument("words", nargs="*")
    parser.add_argument("--every", type=int, default=1)
    given = parser.parse_intermixed_args()
    if given.job == "record":
        raise SystemExit(record())
    picked = [case for _, case in chosen("stub_libraries", given.words)][:: given.every]
    raise SystemExit(not {"check": check, "calculators": calculators, "cost": cost}[given.job](picked))
