from pydoc_data.topics import topics

import numpy as np
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

MODEL = "Xenova/all-MiniLM-L6-v2"
PARAGRAPHS = [" ".join(text.split()) for text in topics["execmodel"].split("\n\n")]


def load():
    TextEmbedding.add_custom_model(MODEL, PoolingType.MEAN, True, ModelSource(hf=MODEL), dim=384)
    return TextEmbedding(MODEL, cache_dir="cache", specific_model_path=".")


def results():
    model = load()
    yield "paragraphs", np.stack(list(model.embed(PARAGRAPHS)))
    yield "query", next(iter(model.query_embed("Where is a name looked up?")))
