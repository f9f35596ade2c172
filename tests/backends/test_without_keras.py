"""Programs of plain PyTorch and JAX. CI runs these with Keras uninstalled too."""

import pytest

import floodmark
from tests.backends.programs import analyze, stages

ON_TORCH = """
    import sys, torch
    def build(width=8):
        return torch.nn.Linear(4, width, bias=False)
    if __name__ == "__main__":
        build()(torch.zeros(2, 4)).sum().backward()
        assert "ker" + "as" not in sys.modules
"""
ON_JAX = """
    import sys, jax, jax.numpy as jnp
    def loss(weights, x):
        return (x @ weights["kernel"]).sum()
    if __name__ == "__main__":
        jax.jit(jax.grad(loss))({"kernel": jnp.ones((4, 8))}, jnp.ones((2, 4)))
        assert "ker" + "as" not in sys.modules
"""


@pytest.mark.parametrize(("name", "title", "code"), [("torch", "PyTorch", ON_TORCH), ("jax", "JAX", ON_JAX)])
def test_a_program_is_reported_without_keras_and_takes_no_precision(name, title, code, tmp_path):
    version = pytest.importorskip(name).__version__
    report = analyze(tmp_path, code)
    assert (stages(report), report["parameters"]) == ([("training", 5, 2)], 4 * 8)
    assert (report["runtime_version"], report["warnings"]) == (f"{title} {version}", [])
    with pytest.raises(floodmark.FloodmarkError, match="by hand does not take --precision"):
        analyze(tmp_path, code, precision="bfloat16")


def test_a_function_may_build_a_module_that_is_too_large_to_make(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "model.py").write_text(ON_TORCH.replace("\n    ", "\n"))
    options = {"dims": {"width": 2**36}, "input_shape": [4], "mode": "inference", "batch": 1}
    assert floodmark.analyze(f"{tmp_path / 'model.py'}:build", **options).peak_bytes == 4 * (5 * 2**36 + 4)
