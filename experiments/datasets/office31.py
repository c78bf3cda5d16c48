"""Office-31: the same 31 kinds of object in three domains, as images or as frozen features."""

import hashlib
import io
import itertools
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from experiments.datasets.archives import read_files
from experiments.datasets.cache import cached
from experiments.datasets.lookup import find
from kdjax.errors import InputError
from kdjax.models.pretrained import load_resnet
from kdjax.models.resnet import ResNet

DOMAINS = ("amazon", "dslr", "webcam")
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_ORIGIN = "https://people.eecs.berkeley.edu/~jhoffman/domainadapt/"
_SIZE, _CROP = 256, 224
_BATCH = 8

Backbone = tuple[ResNet, dict[str, Any]]
_Files = dict[PurePosixPath, bytes]


class Office31(NamedTuple):
    """One domain, in order of class and file name."""

    x: np.ndarray  # Images or features.
    y: np.ndarray  # Class names.
    groups: np.ndarray  # Equal for copies of one image: keep them on one side of a split.


def load_office31(domain: str, *, per_class: int | None = None) -> Office31:
    """A domain's images, as uint8 `[rows, 256, 256, 3]`: all, or the first `per_class` of each."""
    return _decode(_read(domain, per_class))


def office31_features(
    domain: str, *, backbone: Backbone | None = None, per_class: int | None = None
) -> Office31:
    """A frozen network's pooled features for the rows of `load_office31`, computed once.

    `backbone` is a model and its variables. The default is ImageNet's ResNet-50, which gives
    2,048 features and is loaded only if they are not in the cache.
    """
    files = _read(domain, per_class)

    def compute() -> dict[str, np.ndarray]:
        rows = _decode(files)
        return rows._replace(x=_embed(rows.x, *(backbone or load_resnet())))._asdict()

    return Office31(**cached(f"office31-{domain}", _cache_inputs(files, backbone), compute))


def prepare_images(images: np.ndarray) -> np.ndarray:
    """The central 224×224 pixels of uint8 images, scaled as ImageNet models expect."""
    top, left = ((size - _CROP) // 2 for size in images.shape[-3:-1])
    centre = images[..., top : top + _CROP, left : left + _CROP, :]
    return ((centre / 255 - IMAGENET_MEAN) / IMAGENET_STD).astype(np.float32)


def _read(domain: str, per_class: int | None) -> _Files:
    if domain not in DOMAINS:
        raise InputError(f"Office-31 has no domain {domain!r}: choose from {', '.join(DOMAINS)}.")
    if per_class is not None and per_class < 1:
        raise InputError(f"per_class must be at least 1, not {per_class}.")
    source = find(f"office31/{domain}", f"office31/{domain}.tar.gz", origin=_ORIGIN)
    files = read_files(source, "images/*/*.jpg")
    classes = itertools.groupby(files, key=lambda path: path.parent.name)
    return {path: files[path] for _, paths in classes for path in list(paths)[:per_class]}


def _decode(files: _Files) -> Office31:
    from PIL import Image

    images = np.empty((len(files), _SIZE, _SIZE, 3), np.uint8)
    for row, (path, content) in enumerate(files.items()):
        try:
            image = Image.open(io.BytesIO(content), formats=["JPEG"]).convert("RGB")
        except OSError as error:
            raise InputError(f"Office-31's {path} is not a whole JPEG image.") from error
        images[row] = np.asarray(image.resize((_SIZE, _SIZE), Image.Resampling.BILINEAR))
    groups, _ = pd.factorize(np.array([hashlib.sha256(image.data).hexdigest() for image in images]))
    return Office31(images, np.array([path.parent.name for path in files]), groups)


def _embed(images: np.ndarray, model: ResNet, variables: dict[str, Any]) -> np.ndarray:
    apply = jax.jit(model.apply)
    features = []
    for start in range(0, len(images), _BATCH):
        # The last batch repeats the last image to keep its shape, and so its compilation.
        batch = images.take(range(start, start + _BATCH), axis=0, mode="clip")
        features.append(np.asarray(apply(variables, prepare_images(batch)).features))
    return np.concatenate(features)[: len(images)]


def _cache_inputs(files: _Files, backbone: Backbone | None) -> Iterator[bytes]:
    yield repr((_SIZE, _CROP, IMAGENET_MEAN, IMAGENET_STD)).encode()
    for path, content in files.items():
        yield from (path.parent.name.encode(), content)
    if backbone is not None:
        model, variables = backbone
        yield repr(model).encode()
        yield from (np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(variables))
