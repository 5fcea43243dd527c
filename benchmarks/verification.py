"""Times the verification of shortlists against a plain OpenCV loop, and scores both.

Each query's shortlist is its own item and random others. Both sides start from extracted features,
use all cores, and alternate after every query.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

import retrieval_jax as rj
from retrieval_jax.base.machine import get_usable_core_count
from retrieval_jax.data.images import decode_image
from retrieval_jax.verification.features import extract_features
from retrieval_jax.verification.verifier import verify_shortlist

OPENCV_MIN_INLIERS = 12
THREADS = ThreadPoolExecutor(get_usable_core_count())


def extract_opencv_features(data):
    """Returns the positions and RootSIFT descriptors of 500 keypoints, at a long side of 512."""
    image = decode_image(data, 512).convert("L")
    image.thumbnail((512, 512))
    keypoints, descriptors = cv2.SIFT_create(500).detectAndCompute(np.asarray(image), None)
    return cv2.KeyPoint_convert(keypoints), np.sqrt(descriptors / descriptors.sum(1, keepdims=True))


def count_opencv_inliers(query, item, is_mutual):
    matcher = cv2.BFMatcher()
    pairs = [
        (best.queryIdx, best.trainIdx)
        for best, second in matcher.knnMatch(query[1], item[1], k=2)
        if best.distance < 0.9 * second.distance
    ]
    if is_mutual and pairs:  # Only the keypoints that passed the ratio test are matched back.
        reverse_matches = matcher.match(item[1][[index for _, index in pairs]], query[1])
        checked = zip(pairs, reverse_matches, strict=True)
        pairs = [pair for pair, reverse in checked if reverse.trainIdx == pair[0]]
    if len(pairs) < 3:
        return 0
    query_indices, item_indices = np.transpose(pairs)
    _, inlier_mask = cv2.estimateAffine2D(
        query[0][query_indices], item[0][item_indices], ransacReprojThreshold=10, maxIters=200
    )
    inlier_count = int(inlier_mask.sum())
    return inlier_count if inlier_count >= OPENCV_MIN_INLIERS else 0


def make_opencv_verifier(is_mutual):
    def verify_items(query, items):
        return list(THREADS.map(lambda item: count_opencv_inliers(query, item, is_mutual), items))

    return verify_items


def verify_items(query, items):
    return [result.support if result else 0 for result in verify_shortlist(query, items)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gallery", required=True, help="a directory with one image per object")
    parser.add_argument("--queries", required=True, help="photos of them, under the same names")
    parser.add_argument("--shortlist", type=int, default=100)
    args = parser.parse_args()
    rj.tune_process()
    cv2.setNumThreads(1)  # A thread per pair is faster than OpenCV's threads within a pair.

    gallery = rj.open_source(args.gallery)
    queries = rj.open_source(args.queries)
    images = [source[index].data for source in (gallery, queries) for index in range(len(source))]
    start = time.perf_counter()
    blobs = list(THREADS.map(extract_features, images))
    print(
        f"Extraction takes {1000 * (time.perf_counter() - start) / len(images):.0f} ms per image."
    )
    opencv_features = list(THREADS.map(extract_opencv_features, images))
    verifiers = {
        "retrieval-jax": (verify_items, blobs),
        "OpenCV, ratio test": (make_opencv_verifier(is_mutual=False), opencv_features),
        "OpenCV, ratio test and mutual": (make_opencv_verifier(is_mutual=True), opencv_features),
    }

    rng = np.random.default_rng(0)
    results = {name: [] for name in verifiers}
    true_rows = gallery.find_rows(queries.get_ids().to_pylist())
    for query_index, true_row in enumerate(true_rows, len(gallery)):
        other_rows = rng.permutation(np.setdiff1d(np.arange(len(gallery)), true_row))
        rows = [true_row, *other_rows[: args.shortlist - 1]]
        for name, (verify, features) in verifiers.items():
            start = time.perf_counter()
            true_score, *others = verify(features[query_index], [features[row] for row in rows])
            seconds = time.perf_counter() - start
            results[name].append((seconds, true_score > max(others), np.count_nonzero(others)))

    print("| Verifier | Median ms per shortlist | Recall@1 | Wrong items verified per query |")
    for name, rows in results.items():
        seconds, is_correct, wrong_counts = np.transpose(rows)
        cells = (
            f"{1000 * np.median(seconds):.0f} | {is_correct.mean():.2f} | {wrong_counts.mean():.2f}"
        )
        print(f"| {name} | {cells} |")


if __name__ == "__main__":
    main()
