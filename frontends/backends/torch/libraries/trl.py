"""TRL. Its trainers derive from Transformers', and take their adapters themselves."""

from functools import partial
from importlib import import_module
from typing import Any

from floodmark.frontends.backends.torch.libraries.calls import Calls, by_name
from floodmark.frontends.tracing.patching import Original, do_nothing, when_imported


def watch(calls: Calls) -> None:
    for name in ("SFT", "DPO"):
        when_imported(f"trl.trainer.{name.lower()}_trainer", f"{name}Trainer.__init__", partial(_made, calls))
    when_imported("trl.trainer.base_trainer", "_BaseTrainer._send_telemetry", do_nothing)
    when_imported("trl.trainer.base_trainer", "_BaseTrainer.create_model_card", do_nothing)


def _made(calls: Calls, original: Original, /, *arguments: object, **options: Any) -> None:
    call = by_name(original, *arguments, **options)
    given = call.arguments
    if (rank := calls.follower.asked("lora")) and not (
        given.get("peft_config") or hasattr(given["model"], "peft_config")
    ):
        given["peft_config"] = import_module("peft").LoraConfig(
            r=rank, target_modules="all-linear", task_type="CAUSAL_LM"
        )
    original(*call.args, **call.kwargs)
