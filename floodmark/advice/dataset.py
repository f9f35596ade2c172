"""Advice on the arrays that are held in RAM."""

from collections.abc import Iterator

from floodmark.advice.change import Change
from floodmark.analysis import Analysis

_STREAM = """\
# Write each array to disk once, in parts if need be: np.lib.format.open_memmap("x.npy", "w+", dtype, shape).
import keras
import numpy as np

class FromDisk(keras.utils.PyDataset):
    def __init__(self, *files, batch_size={batch}):
        super().__init__()
        self.files, self.batch_size = files, batch_size

    def __len__(self):
        return -(-len(np.load(self.files[0], mmap_mode="r")) // self.batch_size)

    def __getitem__(self, index):
        rows = slice(index * self.batch_size, (index + 1) * self.batch_size)
        return tuple(np.array(np.load(file, mmap_mode="r")[rows]) for file in self.files)

# Then: model.fit(FromDisk("x.npy", "y.npy"))"""

_MAP = """\
import numpy as np

x = np.load("x.npy", mmap_mode="r")  # read from disk as it is used; run one slice of it at a time"""

_BY_BATCH = """\
def results_of_each_batch(model, x, batch_size):
    # Loop over this in place of predict. Write each result to disk, or keep only what you need, such as argmax(-1).
    for start in range(0, len(x), batch_size):
        yield model.predict_on_batch(x[start : start + batch_size])"""


def changes(analysis: Analysis) -> Iterator[Change]:
    if analysis.step.host.results:
        title, cost = "Handle the results batch by batch", "they are never all in memory"
        yield Change("results", title, cost, 1, _BY_BATCH, lambda settings: settings.having(collects=False))
    if analysis.settings.host.dataset or analysis.step.host.dataset:
        code = _MAP if analysis.step.origin.framework == "onnx" else _STREAM.format(batch=analysis.batch)
        title, cost = "Stream the dataset from disk", "time to read each batch"
        yield Change("stream", title, cost, 1, code, lambda settings: settings.having(streamed=True))
