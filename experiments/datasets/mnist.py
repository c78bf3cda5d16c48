"""MNIST, from its IDX files or through tensorflow-datasets, and Fashion-MNIST."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np

from experiments.datasets.lookup import find
from experiments.datasets.rows import Rows
from kdjax.data import read_idx, read_tfds
from kdjax.errors import InputError

MNIST_URL = "https://storage.googleapis.com/cvdf-datasets/mnist"
SHA256 = {
    "train-images-idx3-ubyte": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}
_TFDS_VERSION = "3.0.1"
_DEBIANS_FASHION = Path("/usr/share/datasets/fashion-mnist")


def load_mnist(source: Literal["idx", "tfds"] = "idx") -> tuple[Rows, Rows]:
    """The training and test digits, with uint8 `x` of shape `[rows, 28, 28, 1]`.

    "tfds" reads a set that tensorflow-datasets has prepared. It holds the same images in another
    order, so a split by position, such as the paper's, differs between the two sources.
    """
    if source == "idx":
        return _from_idx("train", _digits_file), _from_idx("t10k", _digits_file)
    if source == "tfds":
        return _from_tfds("train"), _from_tfds("test")
    raise InputError(f'MNIST\'s source is "idx" or "tfds", not {source!r}.')


def load_fashion_mnist() -> tuple[Rows, Rows]:
    """The training and test images of Xiao et al. (2017), in the form of `load_mnist`."""
    return _from_idx("train", _fashion_file), _from_idx("t10k", _fashion_file)


def _digits_file(name: str) -> Path:
    return find(f"mnist/{name}.gz", url=f"{MNIST_URL}/{name}.gz", sha256=SHA256[name])


def _fashion_file(name: str) -> Path:
    origin = "github.com/zalandoresearch/fashion-mnist, or Debian's package dataset-fashion-mnist,"
    return find(f"fashion-mnist/{name}.gz", origin=origin, shipped=_DEBIANS_FASHION / f"{name}.gz")


def _from_idx(part: str, file: Callable[[str], Path]) -> Rows:
    images = _read_idx(file(f"{part}-images-idx3-ubyte"), rank=3)
    labels = _read_idx(file(f"{part}-labels-idx1-ubyte"), rank=1)
    if len(images) != len(labels):
        raise InputError(f"MNIST has {len(images)} {part} images but {len(labels)} labels.")
    return Rows(images[..., np.newaxis], labels.astype(np.int64))


def _read_idx(path: Path, rank: int) -> np.ndarray:
    values = read_idx(path)
    if (values.dtype, values.ndim) != (np.uint8, rank):
        raise InputError(f"{path} is not an IDX file of bytes in {rank} dimensions.")
    return values


def _from_tfds(part: str) -> Rows:
    images, labels, _ = read_tfds(f"mnist/{_TFDS_VERSION}", part)
    return Rows(images, labels)
