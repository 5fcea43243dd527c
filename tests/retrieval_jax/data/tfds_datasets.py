"""Prepares a small dataset with TFDS itself, without TensorFlow or the network."""

from unittest import mock

import tensorflow_datasets as tfds


def write_tfds_dataset(data_directory, paths_by_split, class_names):
    """Writes the dataset `shapes`. The label of an image file is the name of its directory."""

    class Shapes(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(),
                "label": tfds.features.ClassLabel(names=class_names),
                "file_name": tfds.features.Text(),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            return {name: self._generate_examples(paths) for name, paths in paths_by_split.items()}

        def _generate_examples(self, paths):
            for path in paths:
                example = {"image": path, "label": path.parent.name, "file_name": path.name}
                yield f"{path.parent.name}/{path.name}", example

    with mock.patch.object(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True):
        Shapes(data_dir=data_directory, file_format="array_record").download_and_prepare()
