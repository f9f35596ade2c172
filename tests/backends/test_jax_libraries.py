"""Flax and optax."""

import pytest

from tests.backends.programs import analyze

WIDTH = 32768  # made for real, the weights and their state would take 48 GiB
PARAMETERS = 4 * (WIDTH + 1) * WIDTH
LINEN = """
import flax.linen as nn, jax, numpy as np, optax
from flax.training.train_state import TrainState
model, x = nn.Sequential([nn.Dense(32768) for _ in range(4)]), np.zeros((8, 32768), "float32")
state = TrainState.create(apply_fn=model.apply, params=INIT(jax.random.key(0), x), tx=optax.adam(0.1))
@jax.jit
def step(state, x):
    return state.apply_gradients(grads=jax.grad(lambda weights: model.apply(weights, x).sum())(state.params))
for _ in range(100):
    state = step(state, x)
"""
NNX = """
import numpy as np, optax
from flax import nnx
model = nnx.Sequential(*(nnx.Linear(32768, 32768, rngs=nnx.Rngs(0)) for _ in range(4)))
optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
@nnx.jit
def step(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda model: model(x).sum())(model))
for _ in range(100):
    step(model, optimizer, np.zeros((8, 32768), "float32"))
"""


@pytest.mark.parametrize(
    "code", [LINEN.replace("INIT", "model.init"), LINEN.replace("INIT", "jax.jit(model.init)"), NNX]
)
def test_weights_are_never_made_and_the_state_counts_as_that(tmp_path, code):
    pytest.importorskip("flax")
    report = analyze(tmp_path, code)
    assert (report["parameters"], report["complete"], report["fits"]) == (PARAMETERS, True, False)
    assert report["breakdown"]["optimizer_state"] == pytest.approx(2 * 4 * PARAMETERS, abs=64)


def test_a_cause_names_the_module(tmp_path):
    pytest.importorskip("flax")
    code = """
import flax.linen as nn, jax, numpy as np
class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.MultiHeadDotProductAttention(8)(nn.Dense(64)(x))
model, x = Encoder(), np.zeros((4, 2048, 16), "float32")
jax.jit(jax.grad(lambda weights, x: model.apply(weights, x).sum()))(model.init(jax.random.key(0), x), x)
"""
    text = " ".join(analyze(tmp_path, code)["explanation"])
    assert "The attention softmax in Encoder.MultiHeadDotProductAttention_0 is the cause" in text
    assert "batch 4 x heads 8 x steps 2,048 x steps 2,048 x 4 bytes" in text
