"""Train a small network on handwritten digits, each batch shared out over the ranks.

    clique run -n 4 examples/digits.py [--device cpu|cuda]

Every rank computes the gradient of its share of a batch, and one all-reduce adds the shares up.
At the end each rank repeats the training alone, and checks that the weights agree to rounding.
It needs scikit-learn for the data, which the `test` and `examples` extras have. `--device cuda`
needs the `cuda12` or `cuda13` extra.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.datasets import load_digits  # type: ignore[import-untyped]

import clique_client as clique

Array = Any  # NumPy's or CuPy's.

PIXELS, HIDDEN, CLASSES = 64, 32, 10
SHAPES = [(PIXELS, HIDDEN), (HIDDEN,), (HIDDEN, CLASSES), (CLASSES,)]
TRAINING_IMAGES = 1536
BATCH = 128
LEARNING_RATE = 0.5
# Sharing a batch out changes only the order of float32 additions, which moves a weight by about
# 1e-6. One lost gradient moves it by about 1e-2.
TOLERANCE = 1e-4


def layers(flat: Array) -> list[Array]:
    """Views of the layers in one flat array, which lets one call reduce the whole gradient."""
    views, start = [], 0
    for shape in SHAPES:
        end = start + int(np.prod(shape))
        views.append(flat[start:end].reshape(shape))
        start = end
    return views


def forward(xp: Any, weights: Array, images: Array) -> tuple[Array, Array]:
    """The hidden layer's activations, and each digit's probability."""
    w1, b1, w2, b2 = layers(weights)
    hidden = xp.tanh(images @ w1 + b1)
    scores = hidden @ w2 + b2
    odds = xp.exp(scores - scores.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def backward(xp: Any, weights: Array, images: Array, targets: Array, gradient: Array) -> None:
    """Write the gradient of the cross-entropy, summed over the images."""
    hidden, probabilities = forward(xp, weights, images)
    output_error = probabilities - targets
    hidden_error = output_error @ layers(weights)[2].T * (1 - hidden * hidden)
    w1, b1, w2, b2 = layers(gradient)
    w1[...], b1[...] = images.T @ hidden_error, hidden_error.sum(axis=0)
    w2[...], b2[...] = hidden.T @ output_error, output_error.sum(axis=0)


def train(
    xp: Any,
    images: Array,
    targets: Array,
    epochs: int,
    share: slice = slice(None),
    add_up: Callable[[Array], object] | None = None,
) -> Array:
    """Gradient descent on `share` of every batch; `add_up` brings in the other shares."""
    count = sum(int(np.prod(shape)) for shape in SHAPES)
    weights = xp.asarray(np.random.default_rng(1).normal(0, 0.1, count).astype(np.float32))
    gradient = xp.empty_like(weights)
    for _ in range(epochs):
        for start in range(0, len(images), BATCH):
            batch = slice(start, start + BATCH)
            backward(xp, weights, images[batch][share], targets[batch][share], gradient)
            if add_up is not None:
                add_up(gradient)
            weights -= LEARNING_RATE / BATCH * gradient
    return weights


def array_library(device: str, rank: int) -> Any:
    """NumPy, or CuPy on this rank's GPU. Ranks share GPUs when there are too few."""
    if device == "cpu":
        return np
    try:
        import cupy

        cupy.cuda.Device(rank % cupy.cuda.runtime.getDeviceCount()).use()
    except (ImportError, RuntimeError) as error:
        sys.exit(f"--device cuda needs CuPy and a GPU: {error}")
    return cupy


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on scikit-learn's digits across the ranks.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--epochs", type=int, default=15)
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")

    pixels, digits = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(digits))
    pixels, digits = pixels[order] / 16, digits[order]

    with clique.init() as comm:
        xp = array_library(options.device, comm.rank)
        images = xp.asarray(pixels.astype(np.float32))
        targets = xp.asarray(np.eye(CLASSES, dtype=np.float32)[digits])
        lesson = images[:TRAINING_IMAGES], targets[:TRAINING_IMAGES], options.epochs
        share = slice(BATCH * comm.rank // comm.size, BATCH * (comm.rank + 1) // comm.size)
        weights = train(xp, *lesson, share, comm.all_reduce)
        comm.synchronize()

    difference = float(abs(weights - train(xp, *lesson)).max())
    if not difference <= TOLERANCE:
        sys.exit(f"rank {comm.rank}: weights are {difference:.1e} from those of one process")
    if comm.rank == 0:
        guesses = forward(xp, weights, images[TRAINING_IMAGES:])[1].argmax(axis=1)
        accuracy = np.mean(np.array(guesses.tolist()) == digits[TRAINING_IMAGES:])
        print(f"ranks: {comm.size}, device: {options.device}, held-out accuracy: {accuracy:.1%}")
        print(f"weights match those of one process: largest difference {difference:.1e}")


if __name__ == "__main__":
    main()
