import shutil
import struct
from pathlib import Path

import pytest
import tensorflow_datasets as tfds
from array_record.python.array_record_data_source import ArrayRecordDataSource

import moco_jax
import retrieval_jax as rj
from tests.examples import encode_image, make_moco_config, make_tar, make_test_image, run_python
from tests.retrieval_jax.base.fake_gcs import serve_fake_gcs
from tests.retrieval_jax.data.source_files import read_records
from tests.retrieval_jax.data.tfds_datasets import write_tfds_dataset


@pytest.fixture(scope="module")
def prepared_directory(shapes_directory, tmp_path_factory):
    """A TFDS_DATA_DIR with the dataset `shapes`: 30 images in `train` and 18 in `test`."""
    directory = tmp_path_factory.mktemp("tfds")
    paths_by_split = {
        "train": list(shapes_directory.glob("*/0?.png")),
        "test": list(shapes_directory.glob("*/1?.png")),
    }
    write_tfds_dataset(directory, paths_by_split, class_names=["red", "green", "blue"])
    return directory


@pytest.fixture(autouse=True)
def _tfds_environment(prepared_directory, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(prepared_directory))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)


def test_a_split_has_the_original_files_and_supports_slicing(shapes_directory):
    expected = {(path.parent.name, path.read_bytes()) for path in shapes_directory.glob("*/1?.png")}
    assert {(record.label, record.data) for record in read_records("tfds:shapes/test")} == expected
    assert len(rj.open_source("tfds:shapes/train[:10]+test")) == 28


@pytest.mark.eight_devices
def test_training_and_evaluation_read_tfds(tmp_path):
    # With this bank size, the step is that of `trained_workdir` and shares its compilation.
    config = make_moco_config("tfds:shapes/train", {"monitor.bank_size": 48, "data.workers": 1})
    moco_jax.train(config, tmp_path / "run")
    metrics = rj.evaluate("tfds:shapes/train", "tfds:shapes/test", tmp_path / "run")
    assert metrics["gallery_size"] == 30
    assert metrics["queries_scored"] == 18
    assert metrics["recall@1"] == 1


def test_reading_does_not_import_tensorflow_even_if_it_is_installed(tmp_path):
    """A fake package takes TensorFlow's place, so the test does not depend on the environment."""
    marker_path = tmp_path / "imported"
    (tmp_path / "tensorflow").mkdir()
    (tmp_path / "tensorflow/__init__.py").write_text(f"open('{marker_path}', 'w').close()")
    code = f"""
import os, sys
sys.path.insert(0, "{tmp_path}")
import retrieval_jax as rj
source = rj.open_source("tfds:shapes/test")
assert len(source[0].data) > 0
assert source.get_labels().null_count == 0
assert not os.path.exists("{marker_path}"), "TensorFlow was imported"
import tensorflow
"""
    run_python("-c", code)
    assert marker_path.exists()  # The last line shows that an import would have been detected.


@pytest.mark.tensorflow
def test_imagenet_is_prepared_from_its_archives(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    images_by_class = {
        class_name: encode_image(make_test_image(seed=seed), "JPEG")
        for seed, class_name in enumerate(["n01440764", "n01443537"])
    }
    class_tars = {
        f"{class_name}.tar": make_tar({f"{class_name}_1.JPEG": data})
        for class_name, data in images_by_class.items()
    }
    (tmp_path / "ILSVRC2012_img_train.tar").write_bytes(make_tar(class_tars))
    validation_images = {"ILSVRC2012_val_00000001.JPEG": images_by_class["n01440764"]}
    (tmp_path / "ILSVRC2012_img_val.tar").write_bytes(make_tar(validation_images))
    flags = ["--name=imagenet2012", f"--archives={tmp_path}"]
    output = run_python("-m", "retrieval_jax", "prepare-tfds", *flags)
    assert "tfds:imagenet2012/validation has 1 images" in output
    records = read_records("tfds:imagenet2012/train")
    assert {record.label: record.data for record in records} == images_by_class


def test_a_dataset_in_a_bucket_is_read_by_concurrent_threads(prepared_directory, monkeypatch):
    code = f"""
import pathlib, threading
import retrieval_jax as rj
from retrieval_jax.base.paths import to_path
from retrieval_jax.data.stream import iterate_training_batches

local_directory = pathlib.Path("{prepared_directory}")
for path in local_directory.glob("shapes/*/*"):
    to_path(f"gs://bucket/tfds/{{path.relative_to(local_directory)}}").write_bytes(path.read_bytes())

def get_thread_name(record, rng):
    return {{"thread": threading.current_thread().name}}

source = rj.open_source("tfds:shapes/train")
batch, _ = next(iterate_training_batches(source, get_thread_name, batch_size=30, seed=0))
assert len(set(batch["thread"])) > 4
"""
    with serve_fake_gcs() as (_, environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("TFDS_DATA_DIR", "gs://bucket/tfds")
        run_python("-c", code)


def convert_to_tfrecord(dataset_directory):
    """Writes the TFRecord framing directly, because TFDS needs TensorFlow to write that format."""
    for shard_path in dataset_directory.glob("*.array_record*"):
        tfrecord_path = Path(str(shard_path).replace(".array_record", ".tfrecord"))
        with tfrecord_path.open("wb") as file:
            for data in ArrayRecordDataSource(str(shard_path)):
                file.write(struct.pack(f"<QI{len(data)}sI", len(data), 0, data, 0))
        shard_path.unlink()
    info_path = dataset_directory / "dataset_info.json"
    info_path.write_text(info_path.read_text().replace('"array_record"', '"tfrecord"'))


def test_tfrecord_and_array_record_give_the_same_records(prepared_directory, tmp_path, monkeypatch):
    expected = list(rj.prepare("tfds:shapes/train[3:]", tmp_path / "from_array_record"))
    assert len(expected) == 27
    tfrecord_directory = shutil.copytree(prepared_directory, tmp_path / "tfds")
    convert_to_tfrecord(tfrecord_directory / "shapes/1.0.0")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tfrecord_directory))
    assert list(rj.prepare("tfds:shapes/train[3:]", tmp_path / "from_tfrecord")) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tfds:imagenet2012/train", "prepare-tfds --name=imagenet2012"),
        ("tfds:shapes/validation", "its splits are train, test"),
        ("tfds:shapes", "NAME/SPLIT"),
    ],
)
def test_an_unavailable_dataset_or_split_is_rejected_with_the_fix(name, message):
    with pytest.raises(rj.UserError, match=message):
        rj.open_source(name)
