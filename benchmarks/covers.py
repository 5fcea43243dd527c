"""Scores search and recognition on the DVD covers of the Stanford Mobile Visual Search dataset.

`Reference/` has one catalog image of each cover. Each other directory has one camera's photos of
them, under the same file names. For recognition, the covers with even numbers are deleted.
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np

import retrieval_jax as rj
from retrieval_jax.base.defaults import DEFAULT_MODEL


def write_manifest(path, image_paths):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *((x, x.stem) for x in image_paths)])
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    args = parser.parse_args()
    rj.tune_process()
    paths = sorted(args.directory.absolute().glob("*/*.jpg"))
    reference_paths = [path for path in paths if path.parent.name == "Reference"]
    query_paths = [path for path in paths if path not in reference_paths]

    with tempfile.TemporaryDirectory() as directory:
        catalog = write_manifest(Path(directory, "catalog.csv"), reference_paths)
        queries = write_manifest(Path(directory, "queries.csv"), query_paths)
        gallery = rj.index(catalog, Path(directory, "gallery"), args.model, local_features=True)
        for rerank in (False, True):
            recall = rj.evaluate(gallery, queries, rerank=rerank)["recall@1"]
            print(f"recall@1 with rerank={rerank}: {recall:.4f}", flush=True)
        gallery.delete([item.id for item in gallery.items() if int(item.label) % 2 == 0])
        results = gallery.recognize_labels(queries)

    true_labels = np.array([Path(result.query).stem for result in results])
    labels = np.array([result.label or "" for result in results])
    correct_count = np.count_nonzero(labels == true_labels)
    print(f"recognize: recall {correct_count / np.count_nonzero(true_labels.astype(int) % 2):.4f}")
    print(f"recognize: precision {correct_count / np.count_nonzero(labels):.4f}")


if __name__ == "__main__":
    main()
