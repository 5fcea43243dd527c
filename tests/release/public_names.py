"""The public names of release 0.2.0. Add to these lists, and never rename or remove an entry."""

# For each `python -m` module and subcommand.
FLAGS = {
    "retrieval_jax split": "--max-broken-share --data --out --by --held-out --seed",
    "retrieval_jax prepare": "--max-broken-share --data --out --short-side --shard-size",
    "retrieval_jax prepare-tfds": "--name --archives",
    "retrieval_jax embed": """
        --model --scales --keep-aspect --precision --max-broken-share --data --out --distributed
    """,
    "retrieval_jax index": """
        --model --scales --keep-aspect --precision --encoder-name --max-broken-share --data --out
        --fields --method --metric --target-recall
    """,
    "retrieval_jax reindex": "--gallery --method --model",
    "retrieval_jax copy": "--gallery --out",
    "retrieval_jax search": """
        --model --scales --keep-aspect --precision --encoder-name --max-broken-share --gallery
        --queries --ids --where --min-score --k --rerank --json --html
    """,
    "retrieval_jax duplicates": "--gallery --data --min-score --json",
    "retrieval_jax evaluate": """
        --model --scales --keep-aspect --precision --encoder-name --max-broken-share --gallery
        --queries --k --data --predictions-out --predictions --solution --method --metric --rerank
        --expand --wanted-precision --json
    """,
    "retrieval_jax report": "--workdir --simulation --out",
    "retrieval_jax export": "--model --format --gallery --out",
    "retrieval_jax plan": "--config --tpu --lower --json",
    "retrieval_jax check": "--json",
    "compat_jax.refresh simulate": """
        --precision --max-broken-share --old --new --gallery --queries --data --old-queries
        --old-scales --scales --keep-aspect --bridge-data --strategy --seed --force
        --wanted-precision --orders --order --points --k --json --plot
    """,
    "compat_jax.refresh run": """
        --gallery --precision --max-broken-share --new --data --old --scales --keep-aspect
        --bridge-data --strategy --seed --order --queries --force --batch-size --max-rate
        --max-items
    """,
    "compat_jax.refresh status": "--gallery --json",
    "compat_jax.refresh rollback": "--gallery",
    "compat_jax.refresh finish": "--gallery",
    "compat_jax.refresh add": """
        --gallery --precision --max-broken-share --data --model --id --label --fields --replace
        --encoder-name
    """,
    "compat_jax.refresh delete": "--gallery --ids",
    "compat_jax.refresh serve": """
        --gallery --model --host --page --token-file --private --allowed-hosts --precision --port
    """,
    "moco_jax.main": "--config --workdir --distributed",
    "moco_jax.probe": "--config --workdir --distributed",
    "moco_jax.finetune": "--config --workdir --distributed",
    "landmark_jax.main": "--config --workdir --distributed",
    "compat_jax.main": "--config --workdir --distributed",
    "retrieval_demo": "--photos --workdir --steps",
}

# `retrieval-jax` has these besides the subcommands of `python -m retrieval_jax`.
SUBCOMMANDS = {
    "pretrain": "moco_jax.main",
    "probe": "moco_jax.probe",
    "classify": "moco_jax.finetune",
    "train": "landmark_jax.main",
    "train-compatible": "compat_jax.main",
    "demo": "retrieval_demo",
    "add": "compat_jax.refresh add",
    "delete": "compat_jax.refresh delete",
    "serve": "compat_jax.refresh serve",
    "refresh simulate": "compat_jax.refresh simulate",
    "refresh run": "compat_jax.refresh run",
    "refresh status": "compat_jax.refresh status",
    "refresh rollback": "compat_jax.refresh rollback",
    "refresh finish": "compat_jax.refresh finish",
}

PRESETS = """
    adapt compat_r101 compat_r50 compat_small compat_v5e finetune_small finetune_vit_b landmark_b5
    landmark_b6 landmark_b7 landmark_b7_clean_return landmark_small landmark_small_cleaned
    landmark_v5e moco_small moco_v5e probe_resnet probe_small probe_vit resnet50 resnet50_1000ep
    resnet50_300ep transfer_cifar10 transfer_cifar100 transfer_flowers transfer_pets upgrade vit_b
    vit_b_lamb vit_h vit_l vit_s vit_s_batch1024
"""

SHARED_CONFIG_KEYS = """
    augment.flip augment.min_area batch_size checkpoint_every_minutes checkpoint_every_steps
    data.max_broken_share data.source data.workers epochs eval.data eval.every_steps eval.gallery
    eval.queries init keep_checkpoints log_every_steps model.crop_fraction model.depth model.heads
    model.image_size model.last_norm model.mlp_norm model.name model.patch_size model.pooling
    model.positions model.remat model.width optimizer.base_learning_rate optimizer.clip_norm
    optimizer.decay optimizer.decay_kernels_only optimizer.learning_rate optimizer.name
    optimizer.warmup_epochs optimizer.warmup_steps optimizer.weight_decay plan.classes plan.images
    plan.tpu precision profile_at_step seed shard_weights shrink_batch_to_data total_steps trainer
"""
STAGE_KEYS = """
    batch_size blocks carry class_weight epochs find_clean image_size max_steps min_images
    min_steps noisy_weight patience rate_factor size_factor start_from subset total_steps
"""
_LANDMARK_KEYS = """
    augment.warp classifier.centres classifier.dynamic_scale classifier.margin
    classifier.margin_kind classifier.min_margin classifier.scale data.clean frozen_norm
    full_rate_classes head.fitted head.swish head.width keep_best revision validation.every_epochs
    validation.per_class stages
"""
# For each function that returns a default config, its keys besides the shared ones.
TRAINER_CONFIG_KEYS = {
    "moco_jax.default_config": """
        augment.blur chunk_size moco.constant_momentum moco.freeze_patches moco.head_norm
        moco.hidden_width moco.momentum moco.objective moco.output_width moco.predictor
        moco.prototypes moco.temperature monitor.bank_size monitor.enabled monitor.every_steps
    """,
    "moco_jax.probe_config": "data.validation rate_ratio rates validate_every_epochs",
    "moco_jax.finetune_config": """
        augment.cutmix augment.erase augment.mixup augment.randaugment augment.repeats
        data.validation drop_path label_smoothing validate_every_epochs
    """,
    "landmark_jax.default_config": _LANDMARK_KEYS,
    "compat_jax.default_config": _LANDMARK_KEYS
    + """
        compat.bridge compat.from_old compat.gradient_through_negatives compat.loss
        compat.negatives compat.temperature compat.weight old_model split.kind split.old_share
        split.seed
    """,
}

# Parameters before `*` keep their position too. A name without parentheses only has to exist.
PYTHON_SIGNATURES = """
    retrieval_jax.Backbone(* pooling embedding swish)
    retrieval_jax.Backbone.features(self images mode)
    retrieval_jax.Embedder(model precision)
    retrieval_jax.Embedder.__call__(self data max_broken_share)
    retrieval_jax.Embeddings(ids labels vectors encoder)
    retrieval_jax.Embeddings.save(self path)
    retrieval_jax.Encoder
    retrieval_jax.Ensemble(members weights)
    retrieval_jax.Gallery(folder models)
    retrieval_jax.Gallery.add(self data model * id label fields replace precision max_broken_share
        encoder_name)
    retrieval_jax.Gallery.delete(self ids)
    retrieval_jax.Gallery.embeddings(self)
    retrieval_jax.Gallery.item(self id)
    retrieval_jax.Gallery.items(self where)
    retrieval_jax.Gallery.nearest(self queries model * ids k where min_score rerank precision
        max_broken_share encoder_name)
    retrieval_jax.Gallery.reindex(self method)
    retrieval_jax.Gallery.search(self queries model * k)
    retrieval_jax.UserError
    retrieval_jax.check(seconds)
    retrieval_jax.copy(gallery out)
    retrieval_jax.duplicates(gallery data * min_score)
    retrieval_jax.embed(data model * precision max_broken_share encoder_name)
    retrieval_jax.embed_to_file(data model out * precision max_broken_share)
    retrieval_jax.evaluate(gallery queries model * ks wanted_precision)
    retrieval_jax.evaluate_benchmark(data model * predictions_out)
    retrieval_jax.evaluate_predictions(predictions solution)
    retrieval_jax.export_function(model out)
    retrieval_jax.export_onnx(model out)
    retrieval_jax.export_timm(model out)
    retrieval_jax.index(data out model * fields method metric target_recall precision
        max_broken_share encoder_name)
    retrieval_jax.keep_aspect(model)
    retrieval_jax.load_config(name overrides)
    retrieval_jax.load_encoder(model)
    retrieval_jax.multi_scale(model scales)
    retrieval_jax.open_source(source)
    retrieval_jax.plan(config tpu * lower)
    retrieval_jax.prepare(data out * short_side shard_size max_broken_share)
    retrieval_jax.prepare_tfds(name archives)
    retrieval_jax.read_metrics(workdir)
    retrieval_jax.report(workdirs out simulations)
    retrieval_jax.split(data out * by held_out seed max_broken_share)
    retrieval_jax.stage_table(workdir)
    retrieval_jax.tune_process()
    retrieval_jax.write_matches(gallery nearest out queries)
    moco_jax.Objective.loss(self q k)
    moco_jax.Objective.predictor(self)
    moco_jax.Objective.projector(self)
    moco_jax.Objective.uses_momentum
    moco_jax.fine_tune(config workdir)
    moco_jax.linear_probe(config workdir)
    moco_jax.train(config workdir)
    landmark_jax.train(config workdir)
    compat_jax.finish(gallery)
    compat_jax.make_app(folder models * token private page allowed_hosts precision)
    compat_jax.plot_refresh(results path)
    compat_jax.refresh_status(gallery)
    compat_jax.rollback(gallery)
    compat_jax.run_refresh(gallery new data * old strategy order queries bridge_data seed force
        batch_size max_rate max_items precision max_broken_share)
    compat_jax.simulate(old new gallery queries * data old_queries bridge_data strategy orders seed
        force points ks wanted_precision)
    compat_jax.train(config workdir)
"""

# For each scenario, keys that occur at some depth of its output.
JSON_KEYS = {
    "embeddings": """
        map@1 map@100 recall@1 recall@100 knn_accuracy queries_scored queries_unscored
        queries_in_gallery queries_with_copy search min_score answered broken format version
    """,
    "benchmarks": """
        map@100 recall@1 precision@5 public private gallery_missing queries_missing broken easy
        medium hard map mp@1 mp@5 mp@10
    """,
    "gallery": "matches id label score fields groups state items encoder serving",
    "server": "encoder matches id label score fields total items status",
    "refresh_before_switch": """
        state items encoder serving new_encoder strategy order switched refreshed waiting trial
        unreadable
    """,
    "simulation": """
        area switch trial refused old_to_old new_to_new curve curves fraction map@100 nfr@1
        negative_flips@1 old_right@1 positive_flips@1 min_score
    """,
    "moco_run": """
        loss learning_rate images_per_second teraflops input_wait_share save_wait_share
        broken_images match_accuracy feature_spread output_spread chance_loss
    """,
    "landmark_run": "stage held_out/map@100 held_out/new_class_map@100 eval/map@100",
}
PLAN_JSON_KEYS = """
    tpu devices images stages methods batch_size parameters teraflop_a_step gib_a_device
    share_of_memory chunk_size min_seconds_a_step steps min_hours host_cores
"""
