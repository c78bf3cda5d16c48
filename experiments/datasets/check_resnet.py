"""Compare the Flax ResNet with its PyTorch original, on real weights.

    python -m experiments.datasets.check_resnet [HUB_NAME_OR_FOLDER]

Needs torch and transformers, and Office-31 for its photographs.
"""

import argparse

import jax
import numpy as np

from experiments.datasets.office31 import load_office31, prepare_images
from kdjax.models.pretrained import load_resnet

TOLERANCE = 1e-3


def torch_logits(source: str, images: np.ndarray) -> np.ndarray:
    import torch
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained(source, use_safetensors=True).eval()
    with torch.no_grad():
        return model(torch.from_numpy(images).permute(0, 3, 1, 2)).logits.numpy()


def flax_logits(source: str, images: np.ndarray) -> np.ndarray:
    model, variables = load_resnet(source)
    # Accelerators otherwise round convolutions to fewer bits than PyTorch does on the CPU.
    with jax.default_matmul_precision("highest"):
        return np.asarray(jax.jit(model.apply)(variables, images).logits)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare the Flax ResNet with PyTorch's.")
    parser.add_argument("source", nargs="?", default="microsoft/resnet-50")
    source = parser.parse_args().source

    images = prepare_images(load_office31("dslr", per_class=1).x)
    ours, theirs = flax_logits(source, images), torch_logits(source, images)
    difference = np.abs(ours - theirs).max()
    agreed = np.sum(ours.argmax(axis=1) == theirs.argmax(axis=1))
    print(f"Largest difference: {difference:.1e}, in logits of up to {np.abs(theirs).max():.1f}")
    print(f"Same top class: {agreed} of {len(images)} images")
    if not difference <= TOLERANCE:
        raise SystemExit(f"The logits differ by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
