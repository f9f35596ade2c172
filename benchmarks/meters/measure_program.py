"""Run a whole program for real.

Usage: measure_program.py FILE.py live|resident

`live` is the most tensor bytes alive at once, on one thread and without oneDNN. `resident` is the process's peak
resident size, with TensorFlow's defaults.
"""

import os
import runpy
import sys
from pathlib import Path

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", KERAS_BACKEND="tensorflow")
if sys.argv[2] == "live":
    from counter import Counter

    counter = Counter()
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
    import tensorflow as tf

    tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.config.threading.set_intra_op_parallelism_threads(1)
    baseline = counter.live
    runpy.run_path(sys.argv[1], run_name="__main__")
    print(counter.peak - baseline)
else:
    runpy.run_path(sys.argv[1], run_name="__main__")
    print(1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]))
