"""JAX: turns jaxprs into graphs, for Keras models, jitted functions and programs."""

from floodmark.frontends.frameworks.backend import Backend

BACKEND = Backend(
    name="jax",
    title="JAX",
    extra="jax",
    versions=((0, 7), (0, 10)),
    process_mib={(0, 10): 385},
    runtimes={"xla": "xla.jax:Jax"},
    libraries=("flax", "optax"),
    own_model="jax.stages:Wrapped",
    device_count_variable="JAX_NUM_CPU_DEVICES",
    growth_settings=(("XLA_PYTHON_CLIENT_PREALLOCATE", "false"), ("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")),
    shards_in_trace=True,
)
