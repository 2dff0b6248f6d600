"""Find the lines of a text file that mean most nearly what a query does."""

import argparse
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import CompiledTokenizer, Padding, Truncation

import hilt
import hub

BATCH = 32


def embed(sess: hilt.Session, tokenizer: CompiledTokenizer, texts: list[str]) -> NDArray[Any]:
    """Return a unit vector for each text: the mean of its tokens' states."""
    graph = sess.graph
    weights = hilt.cast(graph.inputs["attention_mask"], hilt.float32)[:, :, None]
    sums = hilt.reduce_sum(graph.outputs["last_hidden_state"] * weights, 1)
    units = sums * hilt.rsqrt(hilt.reduce_sum(sums * sums, 1, keepdims=True))
    vectors = []
    for start in range(0, len(texts), BATCH):
        batch = tokenizer.encode_batch(
            texts[start : start + BATCH], padding=Padding(), truncation=Truncation(256)
        )
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        vectors.append(
            sess.run(units, {name: [getattr(own, fields[name]) for own in batch] for name in graph.inputs})
        )
    return np.concatenate(vectors)


def main() -> None:
    """Print the best lines, each after its cosine similarity."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", metavar="FILE", type=argparse.FileType(encoding="utf-8", errors="replace"))
    parser.add_argument("query", metavar="QUERY")
    parser.add_argument(
        "--model", default="Xenova/all-MiniLM-L6-v2", help="a folder, or a Hugging Face repository"
    )
    parser.add_argument("--top", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    lines = [line.strip() for line in arguments.file if line.strip()]
    graph, tokenizer = hub.graph(arguments.model), hub.tokenizer(arguments.model)
    with hilt.Session(graph, device=arguments.device) as sess:
        vectors = embed(sess, tokenizer, [arguments.query, *lines])
    scores = vectors[1:] @ vectors[0]
    for index in np.argsort(-scores)[: arguments.top]:
        print(f"{scores[index]:.2f}  {lines[index]}")


if __name__ == "__main__":
    main()
