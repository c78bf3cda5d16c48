import itertools
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy import ndimage, signal

from kdjax.errors import InputError
from kdjax.models.pretrained import load_resnet
from kdjax.models.resnet import ResNet

CONFIG = {"depths": [1, 1], "hidden_sizes": [4, 6], "embedding_size": 4, "layer_type": "basic"}
STEM = "resnet.embedder.embedder"
FIRST, SECOND = (f"resnet.encoder.stages.{stage}.layers.0" for stage in (0, 1))
KERNELS = {
    STEM: (4, 3, 7, 7),
    f"{FIRST}.layer.0": (4, 4, 3, 3),
    f"{FIRST}.layer.1": (4, 4, 3, 3),
    f"{SECOND}.layer.0": (6, 4, 3, 3),
    f"{SECOND}.layer.1": (6, 6, 3, 3),
    f"{SECOND}.shortcut": (6, 4, 1, 1),
}
NORM = ("weight", "bias", "running_mean", "running_var")
IMAGES = np.random.default_rng(0).normal(size=(3, 24, 18, 3)).astype(np.float32)


@pytest.fixture
def weights():
    """A tiny checkpoint's arrays, in PyTorch's names and layout."""
    rng = np.random.default_rng(1)
    arrays = {"classifier.1.weight": rng.normal(size=(5, 6)), "classifier.1.bias": rng.random(5)}
    for unit, shape in KERNELS.items():
        arrays[f"{unit}.convolution.weight"] = rng.normal(scale=0.3, size=shape)
        for name in NORM:
            arrays[f"{unit}.normalization.{name}"] = rng.uniform(0.5, 1.5, shape[0])
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def save(folder, weights, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    save_file(weights, folder / "model.safetensors")
    return folder


def scipy_features(weights, image):
    def unit(name, x, stride=1):
        maps = [
            sum(signal.correlate2d(*pair, mode="same") for pair in zip(x, kernel, strict=True))
            for kernel in weights[f"{name}.convolution.weight"]
        ]
        scale, bias, mean, var = (weights[f"{name}.normalization.{n}"][:, None, None] for n in NORM)
        return (np.array(maps)[:, ::stride, ::stride] - mean) / np.sqrt(var + 1e-5) * scale + bias

    x = unit(STEM, image.transpose(2, 0, 1), 2).clip(0)
    x = ndimage.maximum_filter(x, (1, 3, 3), mode="constant")[:, ::2, ::2]
    x = (x + unit(f"{FIRST}.layer.1", unit(f"{FIRST}.layer.0", x).clip(0))).clip(0)
    y = unit(f"{SECOND}.layer.1", unit(f"{SECOND}.layer.0", x, 2).clip(0))
    return (unit(f"{SECOND}.shortcut", x, 2) + y).clip(0).mean(axis=(1, 2))


def test_default_has_resnet50s_size():
    image = jax.ShapeDtypeStruct((2, 224, 224, 3), np.float32)
    init = ResNet().clone(outputs=1000).init_with_output
    outputs, variables = jax.eval_shape(init, jax.random.key(0), image)
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == 25_557_032
    assert variables["params"]["head"]["kernel"].shape == (2048, 1000)
    assert (outputs.logits.shape, outputs.features.shape) == ((2, 1000), (2, 2048))


def test_checkpoint_matches_scipy(tmp_path, weights):
    model, variables = load_resnet(str(save(tmp_path, weights)))
    outputs = jax.jit(model.apply)(variables, IMAGES)
    features = np.array([scipy_features(weights, image) for image in IMAGES])
    logits = features @ weights["classifier.1.weight"].T + weights["classifier.1.bias"]
    np.testing.assert_allclose(outputs.features, features, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(outputs.logits, logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layer_type", ["bottleneck", "basic"])
@pytest.mark.slow
def test_matches_pytorch_in_evaluation_and_training(tmp_path, layer_type):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        depths=[2, 1], hidden_sizes=[8, 16], embedding_size=4, layer_type=layer_type, num_labels=5
    )
    original = transformers.ResNetForImageClassification(config).requires_grad_(False)
    # Fresh normalisation layers are all alike, which would hide a mix-up between them.
    for tensor in itertools.chain(original.parameters(), original.buffers()):
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
    original.save_pretrained(tmp_path)
    model, variables = load_resnet(tmp_path)

    apply = jax.jit(model.apply, static_argnames=["train", "mutable"])
    for train in (False, True):
        expected = original.train(train)(torch.from_numpy(IMAGES).permute(0, 3, 1, 2)).logits
        outputs, state = apply(variables, IMAGES, train=train, mutable="batch_stats")
        np.testing.assert_allclose(outputs.logits, expected.numpy(), rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(
            state["batch_stats"]["stem"]["norm"]["mean"],
            original.state_dict()[f"{STEM}.normalization.running_mean"].numpy(),
            rtol=1e-5,
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "gelu"}, "needs hidden_act='relu'"),
        ({"hidden_sizes": [4, 8]}, "contradicts config.json"),
        ({"depths": [2, 1]}, "it has no .*stages.0.layers.1"),
    ],
)
def test_config_must_fit_the_weights(tmp_path, weights, changes, message):
    with pytest.raises(InputError, match=message):
        load_resnet(save(tmp_path, weights, **changes))


def test_no_weight_is_silently_dropped(tmp_path, weights):
    with pytest.raises(InputError, match="no place for the weight extra"):
        load_resnet(save(tmp_path, weights | {"extra": np.zeros(1)}))


def test_only_whole_safetensors_are_read(tmp_path, weights):
    path = save(tmp_path, weights) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="damaged"):
        load_resnet(tmp_path)
    path.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"has no model\.safetensors"):
        load_resnet(tmp_path)


def test_a_name_is_asked_of_the_hub(tmp_path, weights, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    save(tmp_path, weights)

    def download(repository, name):
        if repository != "someone/tiny":
            raise FileNotFoundError(repository)
        return str(tmp_path / name)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    model, _ = load_resnet("someone/tiny")
    assert model == ResNet(outputs=5, depths=(1, 1), widths=(4, 6), stem=4, bottleneck=False)
    with pytest.raises(InputError, match="in a folder, and pass that"):
        load_resnet("someone/absent")
