import numpy as np
import pytest

from kdjax.data import datafile
from kdjax.data.files import read_data_file
from kdjax.errors import InputError


def test_a_prepared_set(tmp_path, monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    # Preparing a set, unlike reading one, may look for its description in TFDS's cloud bucket.
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))

    class Pets(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.10.0")

        def _info(self):
            features = {
                "size": tfds.features.Tensor(shape=(2,), dtype=np.float32),
                "kind": tfds.features.ClassLabel(names=["dog", "cat"]),
            }
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("size", "kind"),
            )

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples([0, 1]), "test": self._generate_examples([-1])}

        def _generate_examples(self, kinds):
            for kind in kinds:
                yield kind + 1, {"size": np.float32([kind, 5]), "kind": kind}

    Pets(data_dir=tmp_path, file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    (tmp_path / "pets" / "1.9.0").mkdir()

    train, test = read_data_file("tfds:pets"), read_data_file("tfds:pets:test")
    assert dict(zip(train.labels, train.x.tolist(), strict=True)) == {"dog": [0, 5], "cat": [1, 5]}
    assert (test.x.tolist(), test.spellings) == ([[-1, 5]], {})
    assert len(read_data_file("tfds:pets:train[:1]").x) == 1
    with pytest.raises(InputError, match="Cannot read the split 'dev'"):
        read_data_file("tfds:pets:dev")
    with pytest.raises(InputError, match="tfds build absent"):
        read_data_file("tfds:absent")
    monkeypatch.setattr(datafile, "MAX_BYTES", 15)
    with pytest.raises(InputError, match="past the limit"):
        read_data_file("tfds:pets")
