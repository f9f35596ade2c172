"""The longest batch, against all that a loader makes."""

import random
from itertools import combinations

import pytest
import torch
from datasets import Dataset
from torch.utils.data import DataLoader

from floodmark.frontends.backends.torch.longest import longest_of


def pad(rows):
    return {name: torch.zeros(len(rows), max(len(row[name]) for row in rows)) for name in rows[0]}


def size(batch):
    return sum(x.numel() for x in batch.values())


@pytest.mark.parametrize("kind", [list, Dataset.from_list])
@pytest.mark.parametrize("seed", range(10))
def test_no_other_batch_is_larger(kind, seed):
    draw = random.Random(seed)
    rows = [{name: [1] * draw.randint(1, 50) for name in ("source", "target")} for _ in range(draw.randint(4, 12))]
    loader = DataLoader(kind(rows), 3, collate_fn=pad)
    found = longest_of(loader, 1, None).batch(lambda indices: pad([rows[at] for at in indices]), [0, 1, 2])
    assert size(found) == max(size(pad(three)) for three in combinations(rows, 3))


def test_data_whose_collator_stacks_is_not_read_through():
    class Pictures:
        reads = 0

        def __len__(self):
            return 10**7

        def __getitem__(self, at):
            self.reads += 1
            return torch.zeros(3, 8, 8), 1

    pictures = Pictures()
    assert not longest_of(DataLoader(pictures, 4), 1, None).samples
    assert pictures.reads < 100
