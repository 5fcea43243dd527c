"""Embeds image files with a pretrained model, in Transformers or ONNX Runtime."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from torch.utils.data import DataLoader

from benchmarks.peer.inputs import ImageDataset, list_images

_DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}


class ImageEncoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        is_siglip = "siglip" in model
        model_class = transformers.SiglipVisionModel if is_siglip else transformers.AutoModel
        self.network = model_class.from_pretrained(model)

    def forward(self, pixels):
        return torch.nn.functional.normalize(self.network(pixels).pooler_output.float())


def load_forward_function(model, output_stem, mode):
    """Returns a function from pixels to vectors. The warm-up round exports float32 ONNX."""
    if mode in _DTYPES:
        dtype = _DTYPES[mode]
        encoder = ImageEncoder(model).to(dtype)
        return lambda pixels: encoder(pixels.to(dtype)).numpy()
    onnx_file = Path(output_stem).with_name(f"{Path(model).name}.onnx")
    if not onnx_file.exists():
        torch.onnx.export(
            ImageEncoder(model),
            (torch.zeros(8, 3, 224, 224),),
            onnx_file,
            verbose=False,
            input_names=["x"],
            dynamic_axes={"x": {0: "batch"}},
        )
    session = onnxruntime.InferenceSession(onnx_file)
    return lambda pixels: session.run(None, {"x": pixels.numpy()})[0]


def make_embedding_round(model, data, output_stem, mode):
    transformers.logging.set_verbosity_error()
    forward = load_forward_function(model, output_stem, mode)
    processor = transformers.AutoImageProcessor.from_pretrained(model)
    dataset = ImageDataset(
        list_images(data), lambda image: processor(image, return_tensors="pt").pixel_values[0]
    )

    @torch.inference_mode()
    def run_round():
        outputs = [forward(pixels) for pixels, _ in DataLoader(dataset, 8)]
        np.save(output_stem, np.concatenate(outputs))
        return len(dataset), {}

    return run_round


if __name__ == "__main__":
    make_embedding_round(*sys.argv[1:])()
