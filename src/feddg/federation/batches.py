"""Which of a client's images go into each step of a round."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from feddg.federation.options import Training


def round_batches(images: int, training: Training, random: np.random.Generator) -> list[np.ndarray]:
    size = training.batch_size
    # With a fixed step count every batch is whole. A client smaller than a batch keeps its short one.
    whole = (training.drop_last or training.local_steps is not None) and images >= size
    starts = range(0, images - size + 1 if whole else images, size)

    def endless() -> Iterator[np.ndarray]:
        while True:
            order = random.permutation(images)
            yield from (order[start : start + size] for start in starts)

    steps = training.local_steps or training.local_epochs * len(starts)
    batches = islice(endless(), min(steps, training.max_steps or steps))
    # BatchNorm cannot normalise one value, so a lone image goes in twice, augmented two ways.
    return [np.repeat(batch, 2) if len(batch) == 1 else batch for batch in batches]
