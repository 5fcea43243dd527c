"""RACT from ResNet-50 to ResNet-50, with OpenCompatible's schedule and the paper's loss.

Set data.source to GLDv2's train_clean.csv. Without old_model, it trains the old model on the old
part of the split. With old_model, it trains the new model on all data. No result is published for
this recipe.

It differs from OpenCompatible's defaults in three ways. It starts from timm's a1 weights instead of
torchvision's, it uses ArcFace (an option there) instead of a plain softmax, and its learning rate
decays to 0 instead of 1%.
"""

from ml_collections import ConfigDict

import compat_jax


def get_config() -> ConfigDict:
    config = compat_jax.default_config()
    config.init = "hf:timm/resnet50.a1_in1k"
    config.update(batch_size=192, epochs=30)
    config.model.update(name="resnet50", image_size=224)
    config.model.pooling = "gem"
    config.plan.update(tpu="v2-8", images=1_580_470, classes=81_313)
    config.classifier.update(scale=30, margin_kind="arcface", margin=0.3)
    config.augment.min_area = 0.08
    config.optimizer.update(learning_rate=0.1, weight_decay=1e-4, warmup_epochs=1)
    config.stages["1_all"].class_weight = "equal"
    config.split.kind = "expansion"
    config.compat.update(loss="ract", bridge=False)
    return config
