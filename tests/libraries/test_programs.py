"""Programs of Transformers, Lightning and torchrun, against arithmetic."""

from textwrap import dedent

import pytest

import floodmark
from tests.backends.programs import analyze, stages
from tests.libraries.sizes import CACHE_PER_TOKEN, PARAMETERS, WORDS

LOADS = """
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments
model = AutoModelForCausalLM.from_pretrained("tiny")
"""


def test_trainer_meets_the_longest_batch_a_late_callback_and_the_pile_of_its_evaluation(tmp_path):
    code = """
    def pad(rows):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True)
        return {"input_ids": ids, "labels": ids}
    class Thaw(TrainerCallback):
        def on_step_begin(self, args, state, control, **others):
            if state.global_step == 777:
                model.requires_grad_(True)
    rows = [{"input_ids": [1] * (900 if at == 4321 else 10)} for at in range(5000)]
    optimizer = torch.optim.AdamW(model.parameters())
    model.model.layers.requires_grad_(False)
    arguments = TrainingArguments("out", gradient_accumulation_steps=4, max_steps=10**6, eval_strategy="epoch")
    Trainer(
        model, arguments, pad, rows, rows[:1003], compute_metrics=lambda found: {"n": len(found.predictions)},
        callbacks=[Thaw()], optimizers=(optimizer, None),
    ).train()
    """
    report = analyze(tmp_path, LOADS + dedent(code), stage=1)
    assert report["complete"]
    assert [(kind, batch) for kind, _, batch in stages(report)] == [("training", 8), ("evaluation", 8)]
    assert report["peak_bytes"] > 3 * 8 * 900 * WORDS * 4  # the logits, their softmax and a gradient
    assert report["breakdown"]["optimizer_state"] == pytest.approx(2 * 4 * PARAMETERS, abs=512)
    logits = 1003 * 10 * WORDS * 4
    assert 2 * logits < report["stages"][1]["peak_bytes"] < 2.2 * logits + 3 * 4 * PARAMETERS


def test_advice_is_an_argument_at_its_line(tmp_path):
    code = """
    ids = torch.ones(1024, dtype=torch.long)
    arguments = TrainingArguments(
        "out",
        gradient_accumulation_steps=2,
        per_device_train_batch_size=16,
        fp16=True, gradient_checkpointing=True, optim="adamw_8bit",
    )
    import peft
    model = peft.get_peft_model(model, peft.LoraConfig())
    Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}] * 999).train()
    """
    (tmp_path / "train.py").write_text(LOADS.lstrip() + dedent(code).lstrip())
    best = floodmark.advise("train.py", device="T4").to_dict()["advice"][0]
    assert best["code"].splitlines() == [
        "per_device_train_batch_size=8,  # in TrainingArguments, at line 8",
        "gradient_accumulation_steps=4,  # in TrainingArguments, at line 7",
    ]
    assert best["line"] == 8


def test_a_window_bounds_the_cache_and_beams_multiply_it(tmp_path):
    code = """
    import json, torch
    from transformers import MistralConfig, MistralForCausalLM
    sizes = {name: x for name, x in json.load(open("tiny/config.json")).items() if name != "model_type"}
    model = MistralForCausalLM(MistralConfig(**sizes, sliding_window=1000)).cuda()
    ids = torch.ones((2, 5), dtype=torch.long, device="cuda")
    assert model.generate(ids, num_beams=3, max_new_tokens=9000).shape[1] <= 9005
    """
    report = analyze(tmp_path, code, stage=2)
    whole = 2 * 3 * 1000 * CACHE_PER_TOKEN
    assert report["complete"]
    assert report["breakdown"]["cache"] == pytest.approx(1.5 * whole, rel=0.002)  # one of two layers is there twice


def test_a_model_that_would_spill_does_not_fit_and_importing_diffusers_compiles_nothing(tmp_path):
    code = """
    import torch
    from diffusers import UNet2DConditionModel
    from transformers import AutoModelForCausalLM
    model = AutoModelForCausalLM.from_pretrained("tiny", vocab_size=20_000_000, device_map="auto")
    with torch.no_grad():
        model(torch.ones((1, 1), dtype=torch.long, device=model.device))
    """
    report = analyze(tmp_path, code)
    assert report["fits"] is False
    assert [gap["kind"] for gap in report["gaps"]] == ["offload"]
    assert not any("torch.compile" in warning for warning in report["warnings"])


def test_lightning_counts_what_its_skipped_batches_keep(tmp_path):
    code = """
    import lightning as L, torch
    class Net(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.kept = torch.nn.Linear(8, 4096), []
        def training_step(self, x):
            y = self.layer(x)
            self.kept.append(y.detach())
            return y.sum()
        def on_train_epoch_end(self):
            assert len(self.kept) == 5000
            self.kept.clear()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())
    L.Trainer(accelerator="gpu", max_epochs=300).fit(Net(), torch.utils.data.DataLoader(torch.ones(320_000, 8), 64))
    """
    report = analyze(tmp_path, code)
    assert report["complete"]
    assert report["breakdown"]["activations"] == pytest.approx(5000 * 64 * 4096 * 4, rel=0.002)


@pytest.mark.parametrize(("kind", "shares", "copies"), [("ddp", 1, 2), ("fsdp", 4, 1)])
def test_a_rank_holds_its_buckets_or_its_shards(tmp_path, kind, shares, copies):
    code = """
    import os, sys, torch
    from torch.distributed.fsdp import fully_shard
    torch.distributed.init_process_group("nccl")
    rank = int(os.environ["LOCAL_RANK"])
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(32)))
    if sys.argv[1] == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model.to(rank), device_ids=[rank])
    for part in (*model, model) if sys.argv[1] == "fsdp" else ():
        fully_shard(part)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(1000):
        model(torch.ones(2, 2048, device=rank)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    """
    report, share = analyze(tmp_path, code, gpus=4, args=[kind]), 32 * 2048 * 2048 * 4 // shares
    assert (report["complete"], report["batch"], report["parameters"]) == (True, 8, 32 * 2048 * 2048)
    assert report["breakdown"]["optimizer_state"] == pytest.approx(2 * share, abs=512)
    assert report["breakdown"]["weights"] == share
    assert report["breakdown"]["gradients"] == pytest.approx(copies * share, rel=0.13)  # FSDP's last layer is whole
