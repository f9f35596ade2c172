"""Read the memory that XLA's GPU compiler assigns to a Keras step on JAX. Needs jax[cuda12]==0.10.2, and no GPU.

Usage: measure_jax.py FILE.py:FUNCTION training|inference BATCH [GPUS]

The figure is that of one A100. With several, the model is data-parallel, unless its builder sets a distribution.
Keras sees no card here, so it takes neither cuDNN's LSTM nor flash attention.
"""

import json
import os
import sys
from typing import Any

from batches import batch_for, build
from measure_xla_gpu import CARDS


def measure(target: str, mode: str, batch: int, gpus: int) -> int:
    os.environ.update(KERAS_BACKEND="jax", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(gpus))
    os.environ.update(JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1", TF_CPP_MIN_LOG_LEVEL="3")
    import jax
    import keras
    import numpy as np
    from jax.experimental import topologies

    model, trains = build(target), mode == "training"
    data = batch_for(model, mode, batch, jax.ShapeDtypeStruct)
    if trains:
        model._symbolic_build(data_batch=data)
    distribution = keras.distribution.distribution() or keras.distribution.DataParallel()
    cards = topologies.get_topology_desc("gpu", "cuda", target_config=CARDS["A100"], topology=f"1x1x{gpus}").devices
    mesh = jax.sharding.Mesh(np.reshape(cards, distribution.device_mesh.shape), distribution.device_mesh.axis_names)

    def on_cards(x: Any, *axes: str | None) -> Any:
        sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    state = jax.tree.map(
        lambda x: on_cards(x, *getattr(x.sharding, "spec", ())), model._get_jax_state(1, 1, trains, trains)
    )
    data = jax.tree.map(lambda x: on_cards(x, distribution.batch_dim_name), data)
    if trains:
        kept = None, jax.tree.map(lambda x: x.sharding, state)
        step = jax.jit(model.train_step, donate_argnums=0, out_shardings=kept, keep_unused=True)
    else:
        step = jax.jit(lambda *given: model.predict_step(*given)[0], keep_unused=True)
    keras.distribution.set_distribution(None)  # its devices are the CPU's
    stats = step.lower(state, data).compile({"xla_gpu_autotune_level": 0}).memory_analysis()
    outputs = stats.output_size_in_bytes - stats.alias_size_in_bytes
    return int(stats.argument_size_in_bytes + stats.temp_size_in_bytes + outputs)


if __name__ == "__main__":
    print(json.dumps({"bytes": measure(sys.argv[1], sys.argv[2], int(sys.argv[3]), int([*sys.argv, 1][4]))}))
