from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kdjax.data.files import read_data_file
from kdjax.errors import InputError


@pytest.fixture
def save(write):
    def save(name, mode="L", size=(3, 2), colour=9, **options):
        path = Path("pets", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new(mode, size, colour).save(path, **options)

    return save


def test_folders_are_classes(save, write):
    save("dog/a.PNG", "RGB", colour=(1, 2, 3))
    save("cat/b.png")
    save("stray.png", "RGBA", colour=(4, 5, 6, 255))
    for litter in ("cat/._b.png", "cat/Thumbs.db", "notes.txt"):
        write("", f"pets/{litter}")
    with pytest.warns(UserWarning, match=r"not images: 'notes.txt'\.$"):
        rows = read_data_file("pets")
    assert (rows.shape, rows.x.dtype) == ((2, 3, 3), np.uint8)
    assert rows.x[:, 0, 0].tolist() == [[9, 9, 9], [1, 2, 3], [4, 5, 6]]
    assert rows.labels.fillna("-").tolist() == ["cat", "dog", "-"]
    assert rows.ids.tolist() == ["cat/b.png", "dog/a.PNG", "stray.png"]


def test_a_photograph_is_turned_upright(save):
    exif = Image.Exif()
    exif[0x0112] = 6
    save("cat/a.jpg", exif=exif)
    assert read_data_file("pets").shape == (3, 2, 1)


def test_sizes(save):
    save("cat/a.png")
    save("cat/b.png", size=(8, 8))
    with pytest.raises(InputError, match=r"b.png is 8 by 8 pixels.*--image-size"):
        read_data_file("pets")
    assert read_data_file("pets", image_size=4).shape == (4, 4, 1)
    assert read_data_file("pets", None, (5, 6, 3)).shape == (5, 6, 3)
    with pytest.raises(InputError, match="past the limit"):
        read_data_file("pets", image_size=50_000)


@pytest.mark.parametrize(
    ("name", "mode", "message"),
    [("train/cat/a.png", "L", "two folders below"), ("cat/a.png", "I;16", "over 8 bits")],
)
def test_faults(save, name, mode, message):
    save(name, mode)
    with pytest.raises(InputError, match=message):
        read_data_file("pets")


def test_no_images_and_broken_ones(write):
    with pytest.raises(InputError, match="no images"):
        read_data_file(".")
    write("<html>", "a.jpg")
    with pytest.raises(InputError, match=r"Cannot read a\.jpg"):
        read_data_file(".")
