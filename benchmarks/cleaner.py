"""Measures the label cleaner's time and quality on generated embeddings with 10% label noise."""

import time

import numpy as np

from landmark_jax.cleaning import compute_neighbor_support, flag_label_noise
from retrieval_jax.base.vectors import l2_normalize


def generate_labeled_vectors(image_count, rng, dimension=384):
    """Generates classes of 25 images, in superclasses of 20 classes.

    Returns:
      vectors: float32 [image_count, dimension], of unit length.
      labels: int [image_count], about 10% of them drawn at random.
      is_mislabeled: bool [image_count].
    """
    true_labels = np.arange(image_count) // 25
    spectrum = np.arange(1, dimension + 1, dtype=np.float32) ** -0.5
    is_noisy = rng.random(image_count) < 0.1
    labels = np.where(is_noisy, rng.integers(true_labels.max() + 1, size=image_count), true_labels)
    vectors = sum(
        rng.standard_normal((groups.max() + 1, dimension), np.float32)[groups]
        for groups in (true_labels // 20, true_labels, np.arange(image_count))
    )
    return l2_normalize(vectors * spectrum), labels, labels != true_labels


def main():
    print("| Images | Seconds | Precision | Recall |\n|---|---|---|---|")
    for image_count in (6000, 20_000, 60_000, 200_000):
        rng = np.random.default_rng(0)
        vectors, labels, is_mislabeled = generate_labeled_vectors(image_count, rng)
        start_time = time.perf_counter()
        is_flagged = flag_label_noise(
            compute_neighbor_support(vectors, labels, np.bincount(labels))
        )
        seconds = time.perf_counter() - start_time
        precision = is_mislabeled[is_flagged].mean()
        recall = is_flagged[is_mislabeled].mean()
        print(f"| {image_count:,} | {seconds:.1f} | {precision:.3f} | {recall:.3f} |", flush=True)


if __name__ == "__main__":
    main()
