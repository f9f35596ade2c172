"""Trainer, and all that derive from it. Two updates stand for all, and three batches for an evaluation."""

import contextlib
from collections.abc import Iterator
from functools import partial
from math import inf
from typing import Any

import numpy as np
import torch

from floodmark.analyzer.graph.step import Library
from floodmark.analyzer.units import MIB, format_bytes
from floodmark.frontends.backends.torch import internals
from floodmark.frontends.backends.torch.libraries import peft
from floodmark.frontends.backends.torch.libraries.calls import Calls, by_name
from floodmark.frontends.backends.torch.libraries.transformers.generation import describe
from floodmark.frontends.programs.loops.libraries import LibraryLoop
from floodmark.frontends.programs.stages import current_place
from floodmark.frontends.programs.values import arrays
from floodmark.frontends.tracing.patching import Original, do_nothing, replaced, when_imported, wrapped
from floodmark.frontends.tracing.streams import length_of

_TRAINER, _UPDATES, _BATCHES = "transformers.trainer", 2, 2
_SIZES = "per_device_train_batch_size", "per_device_eval_batch_size", "max_length"
_ARGUMENTS = (
    *_SIZES,
    *"gradient_accumulation_steps gradient_checkpointing bf16 fp16 optim eval_accumulation_steps".split(),
)
_LEFT_OUT = "_save_checkpoint", "_load_from_checkpoint", "init_hf_repo", "push_to_hub", "create_model_card"


def watch(calls: Calls) -> None:
    when_imported("transformers.training_args", "TrainingArguments.__post_init__", partial(_arguments, calls))
    when_imported(_TRAINER, "Trainer.__init__", partial(_made, calls))
    when_imported(_TRAINER, "Trainer.train", partial(_train, calls))
    when_imported(_TRAINER, "Trainer.evaluation_loop", partial(_evaluate, calls))
    for name in _LEFT_OUT:
        when_imported(_TRAINER, f"Trainer.{name}", do_nothing)


def _arguments(calls: Calls, original: Original, arguments: Any) -> None:
    calls.note_places(*_ARGUMENTS)
    own = vars(arguments)
    own |= {name: calls.sizes.constant(name, own[name]) for name in _SIZES if name in own}
    own |= {name: value for name, value in calls.edited().items() if name in _ARGUMENTS}
    original(arguments)


def _made(calls: Calls, original: Original, /, *arguments: object, **options: object) -> None:
    calls.note_places("peft_config")
    call = by_name(original, *arguments, **options)
    if (rank := calls.follower.asked("lora")) and call.arguments.get("model") is not None:
        call.arguments["model"] = peft.with_adapters(call.arguments["model"], rank)
    original(*call.args, **call.kwargs)


def _library(calls: Calls, trainer: Any, batch_argument: str) -> Library:
    own = {name: getattr(x, "value", x) for name, x in vars(trainer.args).items() if name in _ARGUMENTS}
    own |= {"peft_config": hasattr(trainer.model, "peft_config"), "task_type": peft.task_of(trainer.model)}
    kind = next(x for x in type(trainer).__mro__ if x.__module__.startswith(("transformers.", "trl.")))
    return calls.library(kind.__name__, batch_argument, **own, **describe(trainer.model))


def _train(
    calls: Calls, original: Original, trainer: Any, resume_from_checkpoint: Any = None, *others: Any, **named: Any
) -> Any:
    follower, args = calls.follower, trainer.args
    follower.begin_dry_run()
    follower.stages.assume(
        f"Two updates of the training at {current_place()} stand for all, at the longest batch that its data can make."
    )
    training, handler = _Training(calls, trainer), trainer.callback_handler
    most = args.max_steps * args.gradient_accumulation_steps if args.max_steps > 0 else inf
    with contextlib.ExitStack() as undo:
        undo.callback(follower.finish_step)  # while its optimizer is alive
        undo.enter_context(follower.loaders.at_their_longest(most))
        undo.enter_context(wrapped((trainer, "training_step"), training.step))
        for name in ("on_epoch_begin", "on_step_end", "on_epoch_end", "on_evaluate"):
            undo.enter_context(wrapped((handler, name), getattr(training, name)))
        return original(trainer, None, *others, **named)  # a checkpoint changes no size


class _Training:
    """Trainer's counters are moved on past the updates that are skipped."""

    def __init__(self, calls: Calls, trainer: Any) -> None:
        self._calls, self._trainer = calls, trainer
        self._epochs = LibraryLoop(calls.loops, 1)
        self._updates, self._end = self._epochs, 0  # of this epoch, and the step at which it ends
        self._done, self._loss, self._has_evaluated = 0, None, False

    def step(self, original: Original, /, *arguments: object, **options: object) -> object:
        """Of the batches that one update adds up, only the last finds more than the first does."""
        trainer = self._trainer
        if self._loss is None or trainer.accelerator.sync_gradients:
            with self._calls.follower.one_step(
                _library(self._calls, trainer, _SIZES[0]), trainer.args.train_batch_size
            ):
                self._loss = original(*arguments, **options)
        return self._loss

    def _per_epoch(self) -> int:
        trainer = self._trainer
        batches = length_of(trainer.callback_handler.train_dataloader)
        return int(-(-batches // trainer.args.gradient_accumulation_steps) if batches else trainer.state.max_steps)

    def on_epoch_begin(self, original: Original, args: Any, state: Any, control: Any) -> Any:
        self._end = min(state.global_step + self._per_epoch(), state.max_steps)
        holders = self._trainer, *self._trainer.callback_handler.callbacks
        self._updates = LibraryLoop(self._calls.loops, _UPDATES - self._done, holders)
        return original(args, state, control)

    def on_step_end(self, original: Original, args: Any, state: Any, control: Any) -> Any:
        self._done, self._loss, state.epoch = self._done + 1, None, state.global_step / self._per_epoch()
        control = original(args, state, control)
        state.global_step += self._updates.end_round(self._end - state.global_step)
        control.should_epoch_stop |= state.global_step >= self._end
        control.should_training_stop = False  # as early stopping would have it, from results that are unknown
        return control

    def on_epoch_end(self, original: Original, args: Any, state: Any, control: Any) -> Any:
        state.epoch = state.global_step / (each := self._per_epoch())
        control, left = original(args, state, control), -(-(state.max_steps - state.global_step) // each)
        if self._done >= _UPDATES:
            state.global_step = min(state.global_step + each * self._epochs.end_round(left), state.max_steps)
        state.epoch, control.should_training_stop = state.global_step / each, state.global_step >= state.max_steps
        if control.should_training_stop and args.eval_strategy != "no" and not self._has_evaluated:
            control.should_evaluate = True
        return control

    def on_evaluate(self, original: Original, /, *arguments: Any, **options: object) -> Any:
        stops, self._has_evaluated = arguments[2].should_training_stop, True
        control = original(*arguments, **options)
        control.should_training_stop = stops
        return control


def _evaluate(calls: Calls, original: Original, trainer: Any, dataloader: Any, /, *others: Any, **named: Any) -> Any:
    follower, args, piles = calls.follower, trainer.args, list[Any]()
    follower.begin_dry_run()

    def step(predict: Original, /, *arguments: object, **options: object) -> object:
        with follower.one_step(_library(calls, trainer, _SIZES[1]), args.eval_batch_size):
            results = predict(*arguments, **options)
        if current := follower.current_step():
            current.has_loss = True  # which makes it an evaluation
        return results

    def new_pile(kind: Original, /, *arguments: object, **options: object) -> object:
        piles.append(kind(*arguments, **options))
        return piles[-1]

    with contextlib.ExitStack() as undo:
        undo.enter_context(follower.loaders.at_their_longest())
        undo.enter_context(wrapped((trainer, "prediction_step"), step))
        undo.enter_context(wrapped((__import__(_TRAINER).trainer, "EvalLoopContainer"), new_pile))
        undo.enter_context(replaced((args, "eval_accumulation_steps"), args.eval_accumulation_steps))
        undo.callback(piles.clear)
        undo.callback(follower.finish_step)
        return original(trainer, _Shortened(calls, trainer, dataloader, piles), *others, **named)


class _Shortened:
    """A loader with its first batches and its last. Trainer's piles of results get their size ahead of that one."""

    def __init__(self, calls: Calls, trainer: Any, loader: Any, piles: list[Any]) -> None:
        self._follower, self._trainer, self._loader, self._piles = calls.follower, trainer, loader, piles

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        args, batches = self._trainer.args, iter(self._loader)
        count = length_of(self._loader) or sum(1 for _ in self._loader)
        samples = length_of(self._loader.dataset) or count * args.eval_batch_size * args.world_size
        every = args.eval_accumulation_steps
        if count <= _BATCHES + 1:
            yield from batches
            return
        args.eval_accumulation_steps = every and _BATCHES + 1
        for _ in range(_BATCHES):
            yield next(batches)
        self._follower.finish_step()
        size = sum(self._fill(pile, samples, min(every or count, count)) for pile in self._piles)
        if size >= MIB and not every:
            self._follower.stages.warn(
                f"The evaluation at {current_place()} keeps the results of all {samples:,} samples on the device: "
                f"{format_bytes(size)}, and twice that while it adds a batch. See eval_accumulation_steps."
            )
        self._trainer.accelerator.gradient_state.active_dataloader.remainder = -1  # the piles have no padding
        yield next(batches)

    def _fill(self, pile: Any, samples: int, most_batches: int) -> int:
        """As it is at its fullest, but for one batch. What it has sent to the host by then lies there."""
        if pile.tensors is None:
            return 0
        is_joined = pile.do_nested_concat
        kept = pile.tensors if is_joined else pile.tensors[0]
        rows = len(next(filter(torch.is_tensor, internals.leaves(kept)))) // (_BATCHES if is_joined else 1)
        here = min(rows * most_batches, samples)

        def grown(x: Any) -> Any:
            return self._follower.tensor_like(x, (here - rows, *x.shape[1:]))

        def sent(x: Any) -> Any:
            dtype = np.float32 if x.dtype == torch.bfloat16 else str(x.dtype).removeprefix("torch.")
            return arrays.array((samples - here, *x.shape[1:]), dtype, "the results of the evaluation")

        on_device, on_host = (internals.map_only(torch.Tensor, each, kept) for each in (grown, sent))
        pile.tensors = on_device if is_joined else [on_device]
        pile.arrays = None if here == samples else on_host if is_joined else [on_host]
        return sum(x.nbytes // len(x) * here for x in internals.leaves(kept) if torch.is_tensor(x))
