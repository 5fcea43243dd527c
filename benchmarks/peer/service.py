"""A conventional search service: FastAPI, timm's DINOv2-S and FAISS."""

import asyncio
import io
import sys

import faiss
import numpy as np
import timm
import torch
import uvicorn
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from PIL import Image

MAX_BATCH_SIZE = 8


def make_app(index_file, dtype, batching):
    network = timm.create_model("vit_small_patch14_dinov2", img_size=224, num_classes=0)
    network = network.eval().to(dtype)
    index = faiss.read_index(index_file)
    transform = timm.data.create_transform(224, crop_pct=0.875, interpolation="bicubic")
    app = FastAPI()
    pending = []
    batch_lock = asyncio.Lock()

    def decode_image(data):
        image = Image.open(io.BytesIO(data))
        image.draft("RGB", (512, 512))
        return transform(image.convert("RGB"))

    @torch.inference_mode()
    def search_images(images):
        vectors = torch.nn.functional.normalize(network(torch.stack(images).to(dtype)).float())
        scores, rows = index.search(vectors.numpy(), 10)
        return list(map(_format_response, rows.tolist(), scores.tolist()))

    @app.get("/health")
    def get_health():
        return {}

    @app.post("/search")
    async def handle_search(request: Request):
        data = await request.body()
        if not batching:
            return await run_in_threadpool(lambda: search_images([decode_image(data)])[0])
        result = asyncio.Future()
        pending.append((await run_in_threadpool(decode_image, data), result))
        async with batch_lock:
            if not result.done():
                batch = pending[:MAX_BATCH_SIZE]
                del pending[:MAX_BATCH_SIZE]
                responses = await run_in_threadpool(search_images, [image for image, _ in batch])
                for (_, future), response in zip(batch, responses, strict=True):
                    future.set_result(response)
        return await result

    return app


def write_index(vectors_file, index_file):
    vectors = np.load(vectors_file)
    index = faiss.index_factory(vectors.shape[1], "IVF316,Flat", faiss.METRIC_INNER_PRODUCT)
    index.train(vectors[:30_000])
    index.add(vectors)
    index.nprobe = 24
    faiss.write_index(index, index_file)


def _format_response(rows, scores):
    pairs = zip(rows, scores, strict=True)
    return {"matches": [{"id": str(row), "score": score} for row, score in pairs]}


if __name__ == "__main__":
    if sys.argv[1] == "index":
        write_index(vectors_file=sys.argv[2], index_file=sys.argv[3])
    else:
        index_file, dtype_name, scheduling, port_flag = sys.argv[1:]
        app = make_app(index_file, getattr(torch, dtype_name), batching=scheduling == "batching")
        uvicorn.run(app, port=int(port_flag.removeprefix("--port=")))
