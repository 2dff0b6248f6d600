import numpy as np

from programs.use_fastembed import PARAGRAPHS, load


def results():
    vectors = iter(load().embed(PARAGRAPHS, batch_size=4, parallel=2))
    # Yielding here has the workers looked at while they live.
    yield "first", next(vectors)
    yield "rest", np.stack(list(vectors))
