"""Writes official.pth.tar: a tiny checkpoint in the official MoCo v3 format, with timm's features.

Run it from the checkout, with `python -m`, in an environment with timm.
"""

from pathlib import Path

from tests.retrieval_jax.encoders.timm_reference import make_input_batch, make_seeded_tensor

CHECKPOINT_PATH = Path(__file__).with_name("official.pth.tar")


def main():
    import torch
    from timm.models.vision_transformer import VisionTransformer

    state_dict = {}
    features = {}
    for prefix in ("base_encoder", "momentum_encoder"):
        model = VisionTransformer(8, 4, embed_dim=24, depth=1, num_heads=12, num_classes=0).eval()
        tensors = {
            name: torch.tensor(make_seeded_tensor(prefix + name, tensor.shape))
            for name, tensor in model.state_dict().items()
        }
        model.load_state_dict(tensors)
        tensors["head.0.weight"] = torch.ones(24, 4).T
        tensors["head.1.num_batches_tracked"] = torch.tensor(3)
        state_dict |= {f"module.{prefix}.{name}": tensor for name, tensor in tensors.items()}
        features[prefix] = model(torch.tensor(make_input_batch(8)).permute(0, 3, 1, 2)).tolist()
    checkpoint = {"arch": "vit_small", "state_dict": state_dict, "features": features}
    torch.save(checkpoint, CHECKPOINT_PATH)


if __name__ == "__main__":
    main()
