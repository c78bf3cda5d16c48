"""Saving harms no file that kdjax did not write, and damage to a saved student is noticed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import kdjax
from kdjax import InputError, storage

STORED = Path(__file__).parent / "students"
FORMATS = ["safetensors", "stablehlo", "onnx"]


@pytest.fixture(scope="module")
def student():
    return kdjax.load(STORED / "v1-mlp")


@pytest.fixture(scope="module")
def saved(student, tmp_path_factory):
    student.save(folder := tmp_path_factory.mktemp("saved"))
    return folder


@pytest.fixture(params=["this kdjax", "kdjax 0.1.0"])
def earlier(request, saved, tmp_path):
    source = saved if request.param == "this kdjax" else STORED / "v1-mlp"
    return shutil.copytree(source, tmp_path / "student")


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("weights-20240105.h5", "mine"),
        ("weights-20240105", "mine"),
        ("weights-20240105.json", "{}"),
        ("weights-20240106/model.pt", "mine"),
        ("student.json", '{"name": "Ada", "weights": "weights-20240106"}'),
        ("student.json", "[1]"),
        ("student.json/notes.txt", "mine"),
    ],
)
def test_a_folder_of_the_users_files_is_refused(student, tmp_path, name, text):
    mine = put(tmp_path / name, text)
    with pytest.raises(InputError, match="other files and no student"):
        student.save(tmp_path)
    assert contents(tmp_path) == {mine: text.encode()}


def test_replacing_a_student_removes_only_its_own_weights(student, earlier):
    (old,) = earlier.glob("weights-*")
    backup = shutil.copytree(old, earlier / "weights-20240107")
    names = ["weights-20240105.h5", "weights-20240106/a", f"{old.name}.bak", f"{old.name}/d/a"]
    mine = contents(backup) | {put(earlier / name): b"mine" for name in names}
    (link := old / "ocdbt.process_1").symlink_to(backup / "ocdbt.process_0")
    student.save(earlier)
    assert mine.items() <= contents(earlier).items()
    assert set(old.rglob("*")) == {old / "d", old / "d" / "a", link}
    assert kdjax.load(earlier).classes == student.classes


def test_a_link_is_the_users(student, earlier, tmp_path):
    (old,) = earlier.glob("weights-*")
    old.symlink_to(moved := old.rename(tmp_path / "moved"))
    before = contents(moved)
    kdjax.load(earlier).save(earlier)
    assert old.is_symlink()
    assert contents(moved) == before

    (other := tmp_path / "other").mkdir()
    (other / "student.json").symlink_to(earlier / "student.json")
    with pytest.raises(InputError, match="not one that kdjax wrote"):
        student.save(other)


def test_what_a_killed_save_left_does_not_block_the_next(student, saved, tmp_path):
    (weights,) = saved.glob("weights-*")
    shutil.copytree(weights, tmp_path / "weights-0123abcd.orbax-checkpoint-tmp")
    draft = put(tmp_path / f".kdjax-draft-{'0' * 32}" / "draft").parent
    student.save(tmp_path)
    assert not draft.exists()
    assert kdjax.load(tmp_path).classes == student.classes


def test_every_file_that_orbax_writes_is_known(saved):
    (weights,) = saved.glob("weights-*")
    assert set(storage.array_entries(weights)) == set(weights.rglob("*"))


def test_an_export_replaces_an_export_or_an_empty_file(student, tmp_path):
    path = shutil.copy(STORED / "v1-lstm.safetensors", tmp_path / "model")
    for format in [*FORMATS, "safetensors"]:
        before = path.read_bytes()
        student.export(path, format)
        assert path.read_bytes() != before
    student.export(empty := put(tmp_path / "empty", ""), "safetensors")
    assert kdjax.load(empty).classes == student.classes


def test_an_export_replaces_nothing_else(student, saved, tmp_path):
    put(tmp_path / "data.csv")
    shutil.copy(saved / "student.json", tmp_path)
    shutil.make_archive(tmp_path / "backup", "tar", STORED)
    safetensors.numpy.save_file({"w": np.ones(2)}, tmp_path / "model.safetensors")
    (tmp_path / "link").symlink_to("data.csv")
    before = contents(tmp_path)
    for path in before:
        with pytest.raises(InputError, match="not an export of kdjax"):
            student.export(path, "safetensors")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("url", ["gs://bucket/runs", Path("s3://bucket/runs"), Path("hdfs://")])
def test_a_url_is_refused_at_once(student, blobs, tmp_path, monkeypatch, url):
    def unasked(rows):
        pytest.fail("The teacher was asked.")

    def fit(cache=None, **options):
        teacher = kdjax.Teacher(unasked, [0, 1], name="paid", cache=cache)
        kdjax.fit(blobs[0], teachers=[teacher], method="uhc", **options)

    monkeypatch.chdir(tmp_path)
    for use in (
        student.save,
        kdjax.load,
        kdjax.report.check_folder,
        lambda url: student.export(url, "safetensors"),
        lambda url: fit(checkpoint_dir=url),
        lambda url: fit(cache=url),
    ):
        with pytest.raises(InputError, match="is a URL"):
            use(url)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", ["C:/runs", "runs/gs:/a", "runs-12:30/a", "/gs:/bucket"])
def test_a_colon_alone_makes_no_url(path):
    assert storage.local_path(path) == Path(path)


def assert_flips_are_refused(file, student_path, places):
    whole, rng = file.read_bytes(), np.random.default_rng(0)
    for place in places:
        data = bytearray(whole)
        data[place] ^= 1 << rng.integers(8)
        file.write_bytes(data)
        with pytest.raises(InputError, match=r"damaged|Upgrade"):
            kdjax.load(student_path)
    file.write_bytes(whole)


def spread_over(file, count):
    """Places in a file, but none in the digits of a number that a float does not keep."""
    data = file.read_bytes()
    places = np.linspace(0, len(data) - 1, count).astype(int) if data else []
    return [i for i in places if not data[max(i - 12, 0) : i].isdigit()]


def test_a_flipped_bit_in_a_folder_is_refused(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "student")
    for file in contents(folder):
        count = 200 if file.name == "student.json" else 3
        assert_flips_are_refused(file, folder, spread_over(file, count))
    kdjax.load(folder)


def test_a_flipped_bit_in_a_safetensors_file_is_refused(student, tmp_path):
    student.export(file := tmp_path / "student", "safetensors")
    assert_flips_are_refused(file, file, spread_over(file, 60))


def test_a_description_may_be_edited_on_purpose(saved, tmp_path):
    path = shutil.copytree(saved, tmp_path / "student") / "student.json"
    document = json.loads(path.read_bytes())
    path.write_text(json.dumps(document, indent=4), newline="\r\n")
    kdjax.load(path.parent)
    path.write_text(json.dumps(document | {"classes": ["a", "b"]}))
    with pytest.raises(InputError, match='set its "checksum" to null'):
        kdjax.load(path.parent)
    path.write_text(json.dumps(document | {"classes": ["a", "b"], "checksum": None}))
    assert kdjax.load(path.parent).classes == ("a", "b")
