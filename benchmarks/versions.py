"""A short set of steps, beside real runs on the installed TensorFlow and Keras. It fails if the median is over 2%.

Usage: python -m benchmarks.versions        .ci/check-versions runs it in the environments that people have
"""

import statistics
import sys

import floodmark
from benchmarks.keras_runs import MODELS, measure

CASES = [
    ("reference.py:small_cnn", "training", 256),
    ("reference.py:wide_mlp", "training", 256),
    ("reference.py:big_embedding", "training", 64),
    ("reference.py:vocabulary_sparse", "training", 16),
    ("reference.py:transformer", "training", 16),
    ("reference.py:bidirectional_gru", "training", 32),
    ("reference.py:unet", "inference", 8),
    ("reference.py:mobilenet_v2", "inference", 16),
    ("keras_2.py:convolutions", "training", 64),
    ("keras_2.py:tagger", "training", 64),
]

if __name__ == "__main__":
    errors = []
    for name, mode, batch in CASES:
        report = floodmark.analyze(str(MODELS / name), mode=mode, batch=batch).to_dict()
        errors.append(report["peak_bytes"] / measure(str(MODELS / name), mode, batch)["bytes"] - 1)
        print(f"{errors[-1]:+7.1%}  {name} {mode}; {report['runtime_version']}", flush=True)
    median = statistics.median(map(abs, errors))
    print(f"Median error {median:.1%}, worst {max(errors, key=abs):+.1%}")
    sys.exit(median > 0.02)
