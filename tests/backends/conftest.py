"""These run under .ci/check-backends, once for each backend, where TensorFlow is not installed."""

import os

_BACKEND = os.environ.get("KERAS_BACKEND")
collect_ignore_glob = {"jax": ["test_torch*"], "torch": ["test_jax*"]}.get(_BACKEND, ["*"])
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
