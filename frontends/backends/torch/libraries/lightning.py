"""Lightning, under both its names. Of each of its loops the first rounds and the last run."""

from functools import partial
from math import inf
from typing import Any

from floodmark.analyzer.graph.step import Library
from floodmark.frontends.backends.torch.libraries.calls import Calls
from floodmark.frontends.programs.dry_run import Ended
from floodmark.frontends.programs.loops.libraries import LibraryLoop
from floodmark.frontends.programs.stages import current_place
from floodmark.frontends.tracing.patching import Original, do_nothing, when_imported

_PACKAGES = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_ARGUMENTS = "precision", "accumulate_grad_batches"
_ENDLESS = 1000  # rounds, of a loop that has no limit


def watch(calls: Calls) -> None:
    for package, fabric in _PACKAGES.items():
        for module, name, wrapper in (
            ("trainer.trainer", "Trainer.__init__", _made),
            ("trainer.trainer", "Trainer._run_stage", _run),
            ("loops.training_epoch_loop", "_TrainingEpochLoop.advance", _train),
            ("loops.training_epoch_loop", "_TrainingEpochLoop._should_check_val_fx", _validates),
            ("loops.fit_loop", "_FitLoop.on_advance_end", _end_epoch),
            ("loops.evaluation_loop", "_EvaluationLoop._evaluation_step", _evaluate),
            ("loops.prediction_loop", "_PredictionLoop._predict_step", _evaluate),
        ):
            when_imported(f"{package}.{module}", name, partial(wrapper, calls))
        when_imported(f"{package}.callbacks.early_stopping", "EarlyStopping._run_early_stopping_check", do_nothing)
        when_imported(f"{fabric}.utilities.device_parser", "_sanitize_gpu_ids", partial(_cards, calls))


def _cards(calls: Calls, original: Original, gpus: list[int], *others: object, **options: object) -> object:
    if len(gpus) > (calls.follower.asked("gpus") or 1):
        raise Ended(f"it asks Lightning for {len(gpus)} cards. Pass --gpus {len(gpus)}")
    return original(gpus if len(gpus) > 1 else [0], *others, **options)


def _made(calls: Calls, original: Original, trainer: Any, **options: object) -> None:
    calls.note_places(*_ARGUMENTS)
    calls.follower.asked("gpus")
    original(trainer, **options | {name: x for name, x in calls.edited().items() if name in _ARGUMENTS})


def _library(calls: Calls, trainer: Any) -> Library:
    return calls.library("Lightning", **{name: getattr(trainer, name) for name in _ARGUMENTS})


def _holders(trainer: Any) -> list[object]:
    return [*trainer.lightning_module.modules(), *trainer.callbacks, trainer.predict_loop._predictions]


def _run(calls: Calls, original: Original, trainer: Any) -> object:
    follower = calls.follower
    follower.begin_dry_run()
    follower.stages.assume(
        f"A few rounds of Lightning's loop at {current_place()} stand for all, at its longest batch."
    )
    trainer.fit_loop.floodmark = LibraryLoop(calls.loops, 1, runs_last=bool(_fine_tuners(trainer)))
    most = trainer.max_steps * trainer.accumulate_grad_batches if trainer.max_steps > 0 else inf
    with follower.loaders.at_their_longest(most):
        results = original(trainer)
    follower.finish_step()  # while its optimizer is alive
    return results


def _fine_tuners(trainer: Any) -> list[Any]:
    return [x for x in trainer.callbacks if hasattr(x, "finetune_function")]


def _batches_left(trainer: Any) -> int:
    """In this epoch, at the end of an update."""
    left = trainer.num_training_batches - trainer.fit_loop.epoch_loop.batch_progress.current.ready
    if trainer.max_steps > 0:
        left = min(
            left, -(-(trainer.max_steps - trainer.global_step) // _steps(trainer)) * trainer.accumulate_grad_batches
        )
    return int(left if left < inf else _ENDLESS)


def _steps(trainer: Any) -> int:
    """Each optimizer's counts as one."""
    return max(len(trainer.optimizers), 1)


def _add(tracker: Any, count: int) -> None:
    vars(tracker).update({name: done + count for name, done in vars(tracker).items()})


def _count_updates(trainer: Any, updates: int) -> None:
    loop = trainer.fit_loop.epoch_loop
    _add(loop.automatic_optimization.optim_progress.optimizer.step.total, updates)
    _add(loop.manual_optimization.optim_step_progress.total, updates * _steps(trainer))


def _train(calls: Calls, original: Original, loop: Any, fetcher: Any) -> None:
    trainer, progress = loop.trainer, loop.batch_progress
    done, each, skipped = progress.current.ready, trainer.accumulate_grad_batches, 0
    if not done or "floodmark" not in vars(loop):
        loop.floodmark = LibraryLoop(calls.loops, 2, _holders(trainer), runs_last=True)
        loop.floodmark_end = done + _batches_left(trainer)
    elif done % each == 0:
        updates = loop.floodmark.end_round(-(-(loop.floodmark_end - done) // each))
        _count_updates(trainer, updates)
        skipped = updates * each
    elif done % each == 1:  # of the batches that one update adds up, only the last finds more than the first does
        skipped = max(min(each - 2, loop.floodmark_end - done - 1), 0)
    for tracker in (progress.total, progress.current):
        _add(tracker, skipped)
    fetcher.fetched += skipped
    if fetcher.length is None and done + skipped + 1 >= loop.floodmark_end:
        fetcher.length = fetcher.fetched  # a stream that is not read to its end
    with calls.follower.one_step(_library(calls, trainer)):
        original(loop, fetcher)


def _validates(calls: Calls, original: Original, loop: Any, fetcher: Any) -> bool:
    """Its turn may have been skipped."""
    trainer = loop.trainer
    is_last = loop.batch_progress.current.ready == vars(loop).get("floodmark_end")
    has_turn = not 0 < trainer.max_steps * trainer.accumulate_grad_batches < trainer.val_check_batch
    return bool(original(loop, fetcher) or (is_last and has_turn and trainer.enable_validation))


def _end_epoch(calls: Calls, original: Original, loop: Any) -> None:
    original(loop)
    trainer, progress = loop.trainer, loop.epoch_progress
    updates = -(-loop.epoch_loop.batch_progress.current.ready // trainer.accumulate_grad_batches)
    left = loop.max_epochs - progress.current.processed if loop.max_epochs >= 0 else inf
    if trainer.max_steps > 0:
        left = min(left, -(-(trainer.max_steps - trainer.global_step) // max(updates * _steps(trainer), 1)))
    if left == inf:
        left, loop.max_epochs = _ENDLESS, progress.current.processed + _ENDLESS
    skipped = loop.floodmark.end_round(max(left, 0)) if trainer.global_step > 1 else 0
    for _ in range(skipped):
        for callback in _fine_tuners(trainer):
            callback.on_train_epoch_start(trainer, trainer.lightning_module)
        for tracker in (progress.total, progress.current):
            _add(tracker, 1)
    _count_updates(trainer, skipped * updates)


def _evaluate(calls: Calls, original: Original, loop: Any, batch: Any, at: int, loader: int, *others: object) -> None:
    trainer, fetcher = loop.trainer, loop._data_fetcher
    if not at:
        loop.floodmark = LibraryLoop(calls.loops, 2, _holders(trainer))
    with calls.follower.one_step(_library(calls, trainer)):
        original(loop, batch, at, loader, *others)
    if (step := calls.follower.current_step()) and not trainer.predicting:
        step.has_loss = True  # which makes it an evaluation
    if (count := loop.max_batches[loader]) < inf and hasattr(fetcher.iterator._iterator, "_idx"):
        skipped = loop.floodmark.end_round(count - at - 1)
        fetcher.iterator._iterator._idx += skipped
        fetcher.fetched += skipped
