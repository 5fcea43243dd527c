"""External model formats: timm, Transformers, official MoCo v3 checkpoints and ONNX."""
