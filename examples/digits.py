"""Train a small network on scikit-learn's handwritten digits, save it, and load it into a new one."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import hilt

Images = NDArray[np.float32]
Labels = NDArray[np.int64]

PIXELS, HIDDEN, CLASSES = 64, 32, 10
EPOCHS, BATCH, LEARNING_RATE = 20, 32, 0.3


class Network:
    """One hidden layer, which starts at random."""

    def __init__(self) -> None:
        self.w1 = hilt.Variable(hilt.random.normal([PIXELS, HIDDEN], stddev=0.1), name="w1")
        self.b1 = hilt.Variable(hilt.zeros([HIDDEN]), name="b1")
        self.w2 = hilt.Variable(hilt.random.normal([HIDDEN, CLASSES], stddev=0.1), name="w2")
        self.b2 = hilt.Variable(hilt.zeros([CLASSES]), name="b2")
        self.variables = [self.w1, self.b1, self.w2, self.b2]

    def __call__(self, images: Images) -> hilt.Tensor:
        """Return each image's score for each digit."""
        hidden = hilt.nn.relu(hilt.matmul(images, self.w1) + self.b1)
        return hilt.matmul(hidden, self.w2) + self.b2

    def accuracy(self, images: Images, labels: Labels) -> float:
        """Return the share of the images that it reads correctly."""
        return float(np.mean(hilt.argmax(self(images), axis=1).numpy() == labels))


def train(network: Network, images: Images, labels: Labels) -> None:
    """Fit the network by gradient descent, and print the loss now and then."""

    # The loss, its gradients and the updates are traced into one compiled graph.
    @hilt.function
    def step(images: Images, labels: Labels) -> hilt.Tensor:
        with hilt.GradientTape() as tape:
            losses = hilt.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=network(images))
            loss = hilt.reduce_mean(losses)
        for variable, gradient in zip(network.variables, tape.gradient(loss, network.variables), strict=True):
            variable.assign_sub(LEARNING_RATE * gradient)
        return loss

    shuffler = np.random.default_rng(0)
    for epoch in range(1, EPOCHS + 1):
        batches = np.array_split(shuffler.permutation(len(images)), len(images) // BATCH)
        loss = np.mean([step(images[batch], labels[batch]).numpy() for batch in batches])
        if epoch % 5 == 0:
            print(f"epoch {epoch:2}: loss {loss:.3f}")


def main(path: Path) -> None:
    """Train and save a network, and print the accuracy of a new one before and after it loads the file."""
    pixels, digits = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        pixels.astype(np.float32) / 16, digits, random_state=0
    )
    hilt.random.set_seed(0)

    network = Network()
    train(network, images, labels)
    print(f"trained:  {network.accuracy(test_images, test_labels):.1%} of unseen digits are right")
    hilt.save_variables(path, network.variables)

    fresh = Network()
    print(f"new:      {fresh.accuracy(test_images, test_labels):.1%}")
    hilt.load_variables(path, fresh.variables)
    print(f"reloaded: {fresh.accuracy(test_images, test_labels):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, help="where to save it (default: a temporary file)")
    parser.add_argument("--device", default="cpu", help="where to train, such as cuda or wgpu")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, hilt.device(arguments.device):
        main(arguments.path or Path(folder, "digits.safetensors"))
