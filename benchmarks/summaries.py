"""What is lost by giving a model as its summary: python -m benchmarks.summaries

Each model prints its summary, and the peak from that text is compared with the peak from the model itself.
"""

import os
from statistics import median

import floodmark
from benchmarks.models import further
from floodmark.frontends.backends.tensorflow.weightless import weightless
from floodmark.frontends.keras.environment import isolated

BATCH = 16
MODELS = (
    "trashnet vgg16 conv_autoencoder text_conv1d volume_cnn stacked_lstm simple_rnn recurrent_dropout_gru "
    "vision_transformer causal_decoder two_towers normalised_mlp separable_segmenter"
)


def printed_summary(name: str) -> str:
    lines: list[str] = []
    with isolated(), weightless():
        getattr(further, name)().summary(print_fn=lambda line, **_: lines.append(line))
    return "\n".join(lines)


def main() -> None:
    os.environ["COLUMNS"] = "120"  # Keras fits its table to the terminal
    errors, covered = [], 0
    for name in MODELS.split():
        truth = floodmark.analyze(getattr(further, name), batch=BATCH).peak_bytes
        report = floodmark.analyze(printed_summary(name), batch=BATCH)
        low, high = (size / truth - 1 for size in report.peak_range_bytes)
        errors.append(report.peak_bytes / truth - 1)
        covered += low <= 0.001 and high >= -0.001
        print(f"{name:24}{errors[-1]:+8.1%}   range {low:+.0%} to {high:+.0%}", flush=True)
    close = sum(abs(error) <= 0.1 for error in errors)
    print(f"Of {len(errors)}: {close} within 10%, {covered} within the range; median {median(map(abs, errors)):.1%}.")


if __name__ == "__main__":
    main()
