"""Landmark training, RACT and inference with timm."""

import math

import timm
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.constants import LANDMARK_DIMENSION, LANDMARK_LEARNING_RATE
from benchmarks.peer.modes import (
    DEVICE,
    apply_gradients,
    enable_autocast,
    make_random_images,
    make_step_round,
    prepare_network,
)


class CosineLoss(nn.Module):
    """Cosine softmax with an additive margin. The default scale is fixed AdaCos."""

    def __init__(self, class_count, dimension, scale=None, margin=0.0):
        super().__init__()
        self.centers = nn.Parameter(nn.init.xavier_normal_(torch.empty(class_count, dimension)))
        self.scale = scale or math.sqrt(2) * math.log(class_count - 1)
        self.margin = margin

    def forward(self, embeddings, labels):
        cosines = F.normalize(embeddings) @ F.normalize(self.centers).T
        if self.margin:
            cosines = cosines - self.margin * F.one_hot(labels, len(self.centers))
        return F.cross_entropy(self.scale * cosines, labels)


def compute_ract_loss(new, old, labels):
    new = F.normalize(new)
    old = F.normalize(old)
    is_same_class = (labels[:, None] == labels).repeat(1, 2)
    negatives = (new @ torch.cat([old, new.detach()]).T).masked_fill(is_same_class, -math.inf)
    logits = torch.column_stack([(new * old).sum(1), negatives])
    return F.cross_entropy(logits / 0.05, torch.zeros_like(labels))


def make_landmark_round(model, image_size, class_count, batch_size, mode, compatible=False):
    encoder = prepare_network(timm.create_model(model, num_classes=LANDMARK_DIMENSION), mode)
    if compatible:
        old_encoder = timm.create_model(model, num_classes=LANDMARK_DIMENSION)
        old_encoder = prepare_network(old_encoder, mode).eval()
    criterion = CosineLoss(class_count, LANDMARK_DIMENSION)
    if mode == "library":
        from pytorch_metric_learning.losses import NormalizedSoftmaxLoss

        criterion = NormalizedSoftmaxLoss(class_count, LANDMARK_DIMENSION, 1 / criterion.scale)
    criterion = prepare_network(criterion, mode)
    images = make_random_images(batch_size, image_size)
    labels = torch.randint(class_count, (batch_size,), device=DEVICE)
    parameters = [*encoder.parameters(), *criterion.parameters()]
    optimizer = torch.optim.SGD(parameters, LANDMARK_LEARNING_RATE, momentum=0.9, fused=True)

    def run_step():
        with enable_autocast(mode):
            embeddings = encoder(images).float()
        loss = criterion(embeddings, labels)
        if compatible:
            with torch.no_grad(), enable_autocast(mode):
                old_embeddings = old_encoder(images).float()
            loss = loss + compute_ract_loss(embeddings, old_embeddings, labels)
        apply_gradients(optimizer, loss)

    return make_step_round(run_step, batch_size)


def make_inference_round(model, image_size, batch_size, mode):
    encoder = prepare_network(timm.create_model(model, num_classes=0), mode).eval()
    images = make_random_images(batch_size, image_size)

    def run_step():
        with torch.inference_mode(), enable_autocast(mode):
            encoder(images)

    return make_step_round(run_step, batch_size)
