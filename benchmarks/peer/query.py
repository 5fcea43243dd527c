"""Searches once: timm embeds an image, and stored vectors are ranked by inner product."""

import sys

import numpy as np

from benchmarks.peer.inputs import ImageDataset, embed_dataset, load_timm_model

if __name__ == "__main__":
    model, items_file, query_file, mode = sys.argv[1:]
    encoder, transform = load_timm_model(model, mode)
    items = np.load(items_file)
    (query,) = embed_dataset(encoder, ImageDataset([query_file], transform), mode)
    scores = items["vectors"] @ query
    print(*items["ids"][np.argsort(-scores)[:10]], sep="\n")
