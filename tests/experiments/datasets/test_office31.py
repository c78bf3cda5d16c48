import jax
import numpy as np
import pytest
from PIL import Image

from experiments.datasets import load_office31, office31, office31_features, prepare_images
from kdjax.errors import InputError
from kdjax.models.resnet import ResNet

COLOURS = {
    "bike/1.jpg": (200, 30, 30),
    "bike/2.jpg": (30, 200, 30),
    "bike/3.jpg": (200, 30, 30),
    "mug/1.jpg": (30, 30, 200),
    "mug/2.jpg": (90, 90, 90),
}


@pytest.fixture
def images(local):
    folder = local / "office31/dslr/images"
    for name, colour in COLOURS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 30), colour).save(folder / name)
    Image.new("L", (300, 300), 90).save(folder / "mug/2.jpg")
    return folder


@pytest.fixture(scope="module")
def backbone():
    model = ResNet(outputs=2, depths=(1,), widths=(8,), stem=8, bottleneck=False)
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 8, 8, 3), np.float32))
    variables = jax.tree.map(lambda s: rng.normal(size=s.shape).astype(s.dtype), shapes)
    return model, variables | {"batch_stats": jax.tree.map(np.exp, variables["batch_stats"])}


def test_images_are_resized_labelled_and_grouped(images):
    x, y, groups = load_office31("dslr")
    assert (x.shape, x.dtype) == ((5, 256, 256, 3), np.uint8)
    np.testing.assert_allclose(x.mean(axis=(1, 2)), list(COLOURS.values()), atol=2)
    assert y.tolist() == ["bike", "bike", "bike", "mug", "mug"]
    assert groups.tolist() == [0, 1, 0, 2, 3]
    np.testing.assert_array_equal(load_office31("dslr", per_class=1).x, x[[0, 3]])


def test_preparation_keeps_the_centre_and_scales_it():
    image = np.zeros((1, 256, 256, 3), np.uint8)
    image[:, 16:240, 16:240] = 255
    white = np.broadcast_to([2.2489, 2.4286, 2.64], (1, 224, 224, 3))
    np.testing.assert_allclose(prepare_images(image), white, atol=1e-4)


def test_features_are_the_backbones_and_are_kept(images, backbone, monkeypatch):
    monkeypatch.setattr(office31, "_BATCH", 2)
    monkeypatch.setattr(office31, "load_resnet", lambda: backbone)
    model, variables = backbone
    rows = load_office31("dslr")
    expected = jax.jit(model.apply)(variables, prepare_images(rows.x)).features
    features = office31_features("dslr")
    np.testing.assert_allclose(features.x, expected, rtol=1e-4, atol=1e-4)
    np.testing.assert_equal(features[1:], rows[1:])

    monkeypatch.delattr(office31, "load_resnet")
    np.testing.assert_equal(office31_features("dslr"), features)


def test_cache_follows_the_weights_and_the_images(images, backbone):
    model, variables = backbone
    first = office31_features("dslr", backbone=backbone, per_class=1)
    doubled = model, jax.tree.map(lambda leaf: 2 * leaf, variables)
    assert not np.allclose(office31_features("dslr", backbone=doubled, per_class=1).x, first.x)
    (images / "bike/1.jpg").unlink()
    changed = office31_features("dslr", backbone=backbone, per_class=1)
    assert np.isclose(changed.x, first.x).all(axis=1).tolist() == [False, True]


def test_faults_are_named(images):
    with pytest.raises(InputError, match=r"put it at .*webcam"):
        load_office31("webcam")
    with pytest.raises(InputError, match="amazon, dslr, webcam"):
        load_office31("A")
    (images / "mug/1.jpg").write_text("not an image")
    with pytest.raises(InputError, match=r"mug/1\.jpg"):
        load_office31("dslr")


def test_real_dslr(data_dir):
    x, y, _ = load_office31("dslr")
    assert (len(x), len(set(y)), y[0]) == (498, 31, "back_pack")
