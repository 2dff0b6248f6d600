"""Continue one prompt in several ways. The prompt is read once, and each continuation forks that stream.

MODEL is a decoder with a KV cache: an ONNX file, a folder, or a repository on Hugging Face. It may be
quantised, or use onnxruntime's fused operators. To make one:
optimum-cli export onnx --model distilbert/distilgpt2 --task text-generation-with-past distilgpt2

If the tokenizer comes with a chat template, PROMPT is a user's message, and each continuation is a reply.
"""

import argparse
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

import chat
import hilt
import hub


def open_stream(sess: hilt.Session) -> hilt.Stream:
    """Return a stream whose state is the cache, which starts empty."""
    caches = {
        name: tensor for name, tensor in sess.graph.inputs.items() if name.startswith("past_key_values")
    }
    empty = {}
    for name, cache in caches.items():
        _, heads, _, size = cache.shape
        if heads is None or size is None:
            sys.exit(f"error: the model does not say how many heads {name} has, or their size")
        empty[name] = np.zeros((1, heads, 0, size), cache.dtype.as_numpy_dtype)
    state = {name: name.replace("past_key_values", "present") for name in caches}
    # Only the last token's logits come back to the host.
    return sess.stream(sess.graph.outputs["logits"][0, -1], state=state, initial=empty)


def step(stream: hilt.Stream, graph: hilt.Graph, seen: int, tokens: list[int]) -> NDArray[Any]:
    """Feed `tokens` to a stream that has `seen` some, and return the logits of the next."""
    feeds = {
        "input_ids": [tokens],
        "attention_mask": np.ones((1, seen + len(tokens)), np.int64),
        "position_ids": [list(range(seen, seen + len(tokens)))],
        "use_cache_branch": [seen > 0],
    }
    return np.asarray(stream.step({name: value for name, value in feeds.items() if name in graph.inputs}))


def main() -> None:
    """Print the continuations, one to a line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--count", type=int, default=3, help="continuations (default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=30, help="at most, in each (default: %(default)s)")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 is greedy (default: %(default)s)")
    parser.add_argument("--tokenizer", help="its folder or repository (default: the model's)")
    parser.add_argument("--raw", action="store_true", help="continue PROMPT as it is, with no chat template")
    parser.add_argument("--weights", choices=["int8", "int4"], help="quantise the model as it loads")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    source, random = arguments.tokenizer or arguments.model, np.random.default_rng(0)
    graph, tokenizer = hub.graph(arguments.model, arguments.weights), hub.tokenizer(source)
    turn = None if arguments.raw else chat.turn(hub.folder(source, *chat.FILES), tokenizer, arguments.prompt)
    prompt, ends = turn or (tokenizer.encode(arguments.prompt).ids, set())
    if not prompt or "logits" not in graph.outputs:
        parser.error("this needs a prompt that is not empty, and a model that gives logits")
    with hilt.Session(graph, device=arguments.device) as sess:
        trunk = open_stream(sess)
        first = step(trunk, graph, 0, prompt)
        for _ in range(arguments.count):
            branch, tokens, logits = trunk.fork(), list(prompt), first
            for _ in range(arguments.tokens):
                # The largest logit plus Gumbel noise is a draw from the softmax.
                token = int(np.argmax(logits + arguments.temperature * random.gumbel(size=logits.shape)))
                if token in ends:
                    break
                logits = step(branch, graph, len(tokens), [token])
                tokens.append(token)
            print(repr(tokenizer.decode(tokens[len(prompt) :] if turn else tokens)))


if __name__ == "__main__":
    main()
