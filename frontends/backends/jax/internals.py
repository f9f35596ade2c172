"""The private names of JAX that floodmark uses. tests/backends/test_jax*.py run each."""

from jax._src.nn import functions, initializers

from floodmark.frontends.tracing.patching import Hook

CUDNN_ATTENTION: Hook = functions, "cudnn_dot_product_attention"  # which jax.nn.dot_product_attention calls
DRAWS: Hook = initializers, "random"  # the module with which they draw
