"""What making a Keras model's weights asks of TensorFlow's pool, ahead of the first step."""

from floodmark.analyzer.hardware.devices import GPU, Card, Device
from floodmark.analyzer.memory.allocator import Pool
from floodmark.analyzer.schedule.execution import Execution
from floodmark.analyzer.schedule.timeline import Lifetime, Timeline

_NOTABLE = 1.1
_TEMPORARIES = 2  # random numbers are drawn, scaled and shifted, each into a tensor of its own


def temporaries_to_create(life: Lifetime) -> int:
    return _TEMPORARIES * (life.category == "weights" and len(life.tensor.shape) > 1 and "float" in life.tensor.dtype)


def create_residents(timeline: Timeline, device: Device, pool: Pool, smallest: int = 0) -> None:
    """A matrix lands behind its temporaries, which leave a hole. Sizes below `smallest` are not pooled."""
    residents = [life for life in timeline.lifetimes if life.op is None and life.device == device]
    for life in sorted(residents, key=lambda life: life.category != "weights"):
        if life.size >= smallest:
            temporaries = pool.allocate(life.size, temporaries_to_create(life))
            pool.allocate(life.size, life.count)
            pool.free(temporaries)


def with_creation_noted(execution: Execution, card: Card) -> Execution:
    """It is a warning where it is why the step does not fit."""
    pool = Pool()
    create_residents(execution.timeline, GPU, pool)
    if pool.size > _NOTABLE * execution.timeline.peak(GPU):
        is_cause = pool.size + execution.demands[GPU].reserve > card.memory_bytes
        (execution.warnings if is_cause else execution.assumptions).append(
            "Building the model needs more than the step: making a weight takes three times its size for a moment."
        )
    return execution
