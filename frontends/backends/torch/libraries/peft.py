"""PEFT. Saved adapters are made from their config, as new ones are."""

from functools import partial
from importlib import import_module
from typing import Any

from floodmark.frontends.backends.torch.libraries import hub
from floodmark.frontends.backends.torch.libraries.calls import Calls
from floodmark.frontends.tracing.patching import Original, when_imported

_TASKS = {"CausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM", "SequenceClassification": "SEQ_CLS"}
_TASKS |= {"TokenClassification": "TOKEN_CLS", "QuestionAnswering": "QUESTION_ANS"}


def watch(calls: Calls) -> None:
    when_imported("peft.utils.save_and_load", "load_peft_weights", lambda *_, **__: {})
    when_imported("peft.peft_model", "PeftModel.from_pretrained", _from_pretrained)


def _from_pretrained(original: Original, kind: type, model: Any, model_id: Any, *others: Any, **options: Any) -> Any:
    return hub.fetching(model_id, partial(original, kind, model, model_id, *others, **options))


def task_of(model: Any) -> str | None:
    return next((task for ending, task in _TASKS.items() if type(model).__name__.endswith(ending)), None)


def with_adapters(model: Any, rank: int) -> Any:
    """As --lora asks. The advice prints these lines."""
    if hasattr(model, "peft_config"):
        return model
    peft = import_module("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear", task_type=task_of(model)))
