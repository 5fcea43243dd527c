"""Names, hashes and random streams that stored data depends on.

The expected values are literals that release 0.2.0 produced (`fixed_shape` is newer). If one
changes, existing workdirs, galleries or packed data no longer open or resume: fix the code, and not
the value.
"""

import hashlib
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import retrieval_jax as rj
from retrieval_jax.base import output_files, workdirs
from retrieval_jax.base.user_code import UserClass
from retrieval_jax.data.augmentation import sample_crop_box
from retrieval_jax.data.preprocessing import Preprocessing
from retrieval_jax.data.readers.file_types import IMAGE_SUFFIXES
from retrieval_jax.data.readers.revisited import open_revisited_benchmark
from retrieval_jax.data.records import compute_file_digest
from retrieval_jax.data.stream import iterate_training_batches
from retrieval_jax.data.subsets import Subset
from tests.examples import make_tar
from tests.retrieval_jax.data.source_files import read_labels, write_files
from tests.retrieval_jax.data.tfds_datasets import write_tfds_dataset


def make_ppm(index):
    """Returns an image file whose bytes depend on no encoder and no random generator."""
    width = 4 + index % 3
    pixels = hashlib.shake_128(bytes([index])).digest(width * 4 * 3)
    return f"P6 {width} 4 255\n".encode() + pixels


# More images than a fingerprint samples.
IMAGES = {f"train/{'ab'[index % 2]}/{index:02d}.ppm": make_ppm(index) for index in range(70)}


def open_directory(directory):
    return rj.open_source(write_files(directory / "images", IMAGES))


def open_literal_directory(directory):
    write_files(directory, IMAGES | {"train/a/@eaDir/thumbnail.ppm": make_ppm(99)})
    return rj.open_source(f"literal:{directory}")


def open_packed(directory):
    return rj.prepare(open_directory(directory), directory / "packed", shard_size=50)


def open_subset(directory):
    return Subset(open_directory(directory), np.array([5, 3, 60], np.int64))


def open_image_file(directory):
    return rj.open_source(write_files(directory, {"0.ppm": make_ppm(0)}) / "0.ppm")


def open_bytes(directory):
    return rj.open_source(make_ppm(0))


def open_manifest(directory):
    manifest = "path,label,id\n1.ppm,b,x\n0.ppm,,y\nmissing.ppm,a,z\n"
    write_files(directory, {"0.ppm": make_ppm(0), "1.ppm": make_ppm(1), "images.csv": manifest})
    return rj.open_source(directory / "images.csv", complete=False)


def open_webdataset(directory):
    first_shard = make_tar({"0.jpg": make_ppm(0), "0.cls": b"3", "1.jpg": make_ppm(1)})
    second_shard = make_tar({"2.jpg": make_ppm(2), "2.json": b'{"label": "a"}'})
    return rj.open_source(write_files(directory, {"0.tar": first_shard, "1.tar": second_shard}))


def open_parquet(directory):
    table = pa.table({"image": [make_ppm(index) for index in range(3)], "label": [7, 8, None]})
    pq.write_table(table, directory / "images.parquet", row_group_size=2)
    return rj.open_source(directory / "images.parquet")


def open_gldv2(directory):
    files = {
        "train.csv": "id,url,landmark_id\n0012e345,u,7\nabcdef01,u,8\n",
        "train/0/0/1/0012e345.jpg": make_ppm(0),
        "train/a/b/c/abcdef01.jpg": make_ppm(1),
    }
    return rj.open_source(write_files(directory, files))


def open_revisited_gallery(directory):
    query = {"easy": [0], "hard": [], "junk": [], "bbx": [1, 1, 4, 3]}
    ground_truth = pickle.dumps({"imlist": ["a", "b"], "qimlist": ["q"], "gnd": [query]})
    images = {f"jpg/{name}.jpg": make_ppm(index) for index, name in enumerate("abq")}
    return rj.open_source(write_files(directory, images | {"gnd_roxford5k.pkl": ground_truth}))


def open_revisited_queries(directory):
    open_revisited_gallery(directory)
    return open_revisited_benchmark(directory).queries


def open_tfds(directory):
    paths = sorted(write_files(directory / "images", IMAGES).glob("*/*/0?.ppm"))
    write_tfds_dataset(directory / "tfds", {"train": paths}, class_names=["a", "b"])
    return rj.open_source("tfds:shapes/train")


@pytest.mark.parametrize(
    ("open_source", "expected"),
    [
        (open_directory, "95378494d2de8d75"),
        (open_packed, "95378494d2de8d75"),
        (open_literal_directory, "ca5e23a033536443"),
        (open_subset, "97e851221878d6f6"),
        (open_image_file, "313e0913196e05a9"),
        (open_bytes, "df9631ff2d5c8be0"),
        (open_manifest, "d09efd6b99ca2649"),
        (open_webdataset, "cbfd4a38349d3a5e"),
        (open_parquet, "4614f3262f40267a"),
        (open_gldv2, "4695dfcccfa3afe0"),
        (open_revisited_gallery, "114bd2e4037cd27c"),
        (open_revisited_queries, "08d6c4db05248226"),
        (open_tfds, "c98caeac4395f32e"),
    ],
)
def test_source_fingerprints_are_stable(open_source, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    assert open_source(tmp_path).fingerprint == expected


def test_file_digests_are_stable():
    assert compute_file_digest(make_ppm(0)).hex() == "cf7030f7c453f73d59202030e2e38f6c"


def test_the_packed_format_has_stable_file_names_keys_and_columns(tmp_path):
    write_files(tmp_path / "images", {"train/a/corrupt.ppm": b""})
    open_packed(tmp_path)
    manifest = json.loads((tmp_path / "packed/packed.json").read_text())
    file_sizes = manifest.pop("files")
    assert list(file_sizes) == [
        "images-00000.array_record",
        "images-00001.array_record",
        "items.parquet",
    ]
    assert manifest == {
        "format": "retrieval_jax.packed",
        "version": 1,
        "short_side": None,
        "ids_given": False,
        "broken": {"train/a/corrupt.ppm": "not an image in a known format"},
    }
    first_item = pq.read_table(tmp_path / "packed/items.parquet").to_pylist()[0]
    assert first_item == {"id": "train/a/00.ppm", "label": "a", "bytes": 59, "clean": None}


def test_preprocessing_has_stable_json_keys_and_defaults():
    stored = {
        "size": 224,
        "crop_fraction": 0.875,
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
        "interpolation": "bilinear",
        "shape_step": 0,
    }
    assert json.loads(json.dumps(Preprocessing(224, 0.875).to_json())) == stored
    assert Preprocessing.from_json(stored) == Preprocessing(224, 0.875)


def test_preprocessing_stores_a_fixed_shape_under_a_stable_key():
    assert Preprocessing(64, None, fixed_shape=(32, 64)).to_json()["fixed_shape"] == (32, 64)


def test_shape_step_gives_stable_shapes():
    assert Preprocessing(224, None, shape_step=16).shapes == [
        (304, 160),
        (256, 192),
        (224, 224),
        (192, 256),
        (160, 304),
    ]


def test_a_user_class_has_a_stable_field_order_and_trust_marker(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    write_files(tmp_path, {"model.py": "class Model: pass\n"})
    user_class = UserClass.from_reference(f"{tmp_path}/model.py:Model")
    assert list(user_class) == ["model.py", "Model", "class Model: pass\n"]
    assert user_class.digest == "bbcda63d304783528ad026706b59527fe1ffd9add98765c3d84b01d83c081a48"
    assert (tmp_path / "retrieval_jax/trusted" / user_class.digest).exists()


def test_output_file_names_are_stable():
    assert workdirs.DESCRIPTION_FILE == "run.json"
    assert workdirs.METRICS_FILE == "metrics.jsonl"
    assert workdirs.SAMPLES_FILE == "samples.jpg"
    assert workdirs.CHECKPOINTS_DIRECTORY == "checkpoints"
    assert workdirs.TENSORBOARD_DIRECTORY == "tensorboard"
    assert workdirs.STAGES_DIRECTORY == "stages"
    assert output_files.GALLERY_FILE == "gallery.sqlite"
    assert output_files.SNAPSHOT_DIRECTORIES == ("scann", "faiss")
    assert output_files.EMBEDDINGS_HEADER_KEY == b"retrieval_jax"


def test_the_suffixes_that_a_literal_source_selects_are_stable():
    assert " ".join(IMAGE_SUFFIXES) == (
        ".jpg .jpeg .jfif .mpo .png .webp .avif .gif .bmp .tif .tiff .ppm .pgm .heic .heif"
    )


def test_the_training_order_and_augmentation_seeds_are_stable(tmp_path):
    def sample_box(record, rng):
        return {"box": np.array(sample_crop_box(rng, 100, 80, min_area=0.2))}

    stream = iterate_training_batches(
        open_directory(tmp_path),
        sample_box,
        batch_size=6,
        seed=3,
        first_step=12,
        columns={"index": np.arange(70)},
        shard=(1, 2),
        repeats=3,
    )
    batch, _ = next(stream)
    stream.close()
    assert batch["index"].tolist() == [36, 16, 36]
    assert batch["box"].tolist() == [[1, 0, 73, 68], [9, 0, 65, 64], [8, 7, 88, 79]]


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("image", [4, 6, 8, 14, 28, 27, 37, 47, 53, 65]),
        ("class", [17, 23, 27, 31, 37, 41, 45, 47, 49, 53, 63, 65]),
    ],
)
def test_a_seeded_split_is_stable(tmp_path, by, expected):
    rj.split(open_directory(tmp_path), tmp_path / "splits", by=by, seed=1)
    query_ids = read_labels(tmp_path / "splits/queries.csv")
    assert [int(image_id[-6:-4]) for image_id in query_ids] == expected
