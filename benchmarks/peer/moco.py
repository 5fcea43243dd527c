"""MoCo v3 in PyTorch, on timm's backbones."""

import copy
import itertools

import timm
import torch
import torch.nn.functional as F
from timm.layers import build_sincos2d_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.constants import MOCO_MODELS
from benchmarks.peer.modes import (
    apply_gradients,
    enable_autocast,
    make_random_images,
    make_step_round,
    prepare_network,
)

TEMPERATURE = 0.2


class MocoTrainer:
    def __init__(self, model, mode, chunk_size=None):
        sizes = MOCO_MODELS[model]
        self.mode = mode
        self.chunk_size = chunk_size
        if sizes.patch_size:
            self.backbone = build_vit(sizes)
            projector_depth = 3
        else:
            self.backbone = timm.create_model(model, num_classes=0)
            projector_depth = 2
        if mode == "library":
            from lightly.loss import NTXentLoss
            from lightly.models.modules import MoCoProjectionHead

            build_head = MoCoProjectionHead
            self.compute_loss = NTXentLoss(TEMPERATURE)
        else:
            build_head = build_mlp_head
            self.compute_loss = compute_infonce_loss
        hidden_width = sizes.hidden_width
        output_width = sizes.output_width
        projector = build_head(
            sizes.width, hidden_width, output_width, num_layers=projector_depth, batch_norm=True
        )
        online = nn.Sequential(self.backbone, projector)
        self.target = prepare_network(copy.deepcopy(online).requires_grad_(False), mode)
        self.online = prepare_network(online, mode)
        predictor = build_head(
            output_width, hidden_width, output_width, num_layers=2, batch_norm=True
        )
        self.predictor = prepare_network(predictor, mode)
        parameters = [*self.online.parameters(), *self.predictor.parameters()]
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(trainable, weight_decay=0.1, fused=True)

    def run_step(self, views, learning_rate, momentum):
        self.optimizer.param_groups[0]["lr"] = learning_rate
        with enable_autocast(self.mode):
            with torch.no_grad():
                torch._foreach_lerp_(
                    list(self.target.parameters()), list(self.online.parameters()), 1 - momentum
                )
                keys = [self.encode_view(self.target, view).float() for view in views]
            queries = [
                self.predictor(self.encode_view(self.online, view)).float() for view in views
            ]
        loss = self.compute_loss(queries[0], keys[1]) + self.compute_loss(queries[1], keys[0])
        apply_gradients(self.optimizer, loss)

    def encode_view(self, network, view):
        """With `chunk_size`, checkpoints the backbone per chunk. The head sees the whole batch."""
        if not self.chunk_size:
            return network(view)
        backbone, projector = network
        chunks = view.split(self.chunk_size)
        features = [checkpoint(backbone, chunk, use_reentrant=False) for chunk in chunks]
        return projector(torch.cat(features))


def build_vit(sizes):
    network = VisionTransformer(
        sizes.image_size,
        sizes.patch_size,
        num_classes=0,
        embed_dim=sizes.width,
        depth=sizes.depth,
        num_heads=sizes.heads,
    )
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
    grid_shape = [sizes.image_size // sizes.patch_size] * 2
    positions = build_sincos2d_pos_embed(grid_shape, sizes.width, interleave_sin_cos=True)
    network.pos_embed = nn.Parameter(F.pad(positions, (0, 0, 1, 0))[None], requires_grad=False)
    network.patch_embed.requires_grad_(False)
    return network


def compute_infonce_loss(queries, keys):
    logits = F.normalize(queries) @ F.normalize(keys).T / TEMPERATURE
    return 2 * TEMPERATURE * F.cross_entropy(logits, torch.arange(len(keys), device=keys.device))


def build_mlp_head(input_dim, hidden_dim, output_dim, num_layers, batch_norm):
    """Builds an MLP from the arguments of lightly's `MoCoProjectionHead`."""
    widths = [input_dim, *[hidden_dim] * (num_layers - 1), output_dim]
    layers = []
    for in_features, out_features in itertools.pairwise(widths):
        layers.append(nn.Linear(in_features, out_features, bias=False))
        if batch_norm:
            layers.append(nn.BatchNorm1d(out_features))
        layers.append(nn.ReLU())
    return nn.Sequential(*layers[:-1])


def make_moco_round(model, batch_size, mode):
    trainer = MocoTrainer(model, mode)
    views = [make_random_images(batch_size, MOCO_MODELS[model].image_size) for _ in range(2)]
    return make_step_round(
        lambda: trainer.run_step(views, learning_rate=1e-4, momentum=0.99), batch_size
    )
