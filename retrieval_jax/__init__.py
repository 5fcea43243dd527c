"""Load an encoder, embed images, index them, search and evaluate.

import retrieval_jax as rj

encoder = rj.load_encoder("runs/moco_small")
gallery = rj.index("photos/", "gallery/", encoder)
matches = gallery.search("query.jpg", encoder, k=5)
"""

from typing import TYPE_CHECKING

from retrieval_jax.base.lazy import make_lazy_getattr

__version__ = "0.3.0"
_MODULES_BY_NAME = {
    "Backbone": "retrieval_jax.models.backbone",
    "Embedder": "retrieval_jax.encoders.embedder",
    "Embeddings": "retrieval_jax.encoders.embeddings",
    "Encoder": "retrieval_jax.encoders.encoder",
    "Ensemble": "retrieval_jax.encoders.composite",
    "Gallery": "retrieval_jax.gallery.gallery",
    "UserError": "retrieval_jax.base.errors",
    "check": "retrieval_jax.planning.check",
    "compare_models": "retrieval_jax.evaluation.comparison",
    "copy": "retrieval_jax.gallery.creation",
    "duplicates": "retrieval_jax.gallery.duplicates",
    "embed": "retrieval_jax.encoders.embedder",
    "embed_to_file": "retrieval_jax.encoders.embedder",
    "evaluate": "retrieval_jax.evaluation.evaluate",
    "evaluate_benchmark": "retrieval_jax.evaluation.benchmarks",
    "evaluate_predictions": "retrieval_jax.evaluation.gldv2",
    "export_function": "retrieval_jax.encoders.export",
    "export_onnx": "retrieval_jax.encoders.export",
    "export_timm": "retrieval_jax.encoders.export",
    "index": "retrieval_jax.gallery.creation",
    "keep_aspect": "retrieval_jax.encoders.composite",
    "load_config": "retrieval_jax.config.files",
    "load_encoder": "retrieval_jax.encoders.loading",
    "multi_scale": "retrieval_jax.encoders.composite",
    "open_source": "retrieval_jax.data.sources",
    "plan": "retrieval_jax.planning.plan",
    "prepare": "retrieval_jax.data.prepare",
    "prepare_tfds": "retrieval_jax.data.readers.tfds",
    "read_metrics": "retrieval_jax.training.logs",
    "report": "retrieval_jax.reports.page",
    "split": "retrieval_jax.data.splitting",
    "stage_table": "retrieval_jax.training.logs",
    "tune_process": "retrieval_jax.base.process",
    "write_failure_report": "retrieval_jax.reports.failures",
    "write_matches": "retrieval_jax.reports.grid",
    "write_query_results": "retrieval_jax.evaluation.query_results",
}

__all__ = [
    "Backbone",
    "Embedder",
    "Embeddings",
    "Encoder",
    "Ensemble",
    "Gallery",
    "UserError",
    "check",
    "compare_models",
    "copy",
    "duplicates",
    "embed",
    "embed_to_file",
    "evaluate",
    "evaluate_benchmark",
    "evaluate_predictions",
    "export_function",
    "export_onnx",
    "export_timm",
    "index",
    "keep_aspect",
    "load_config",
    "load_encoder",
    "multi_scale",
    "open_source",
    "plan",
    "prepare",
    "prepare_tfds",
    "read_metrics",
    "report",
    "split",
    "stage_table",
    "tune_process",
    "write_failure_report",
    "write_matches",
    "write_query_results",
]

if TYPE_CHECKING:
    from retrieval_jax.base.errors import UserError
    from retrieval_jax.base.process import tune_process
    from retrieval_jax.config.files import load_config
    from retrieval_jax.data.prepare import prepare
    from retrieval_jax.data.readers.tfds import prepare_tfds
    from retrieval_jax.data.sources import open_source
    from retrieval_jax.data.splitting import split
    from retrieval_jax.encoders.composite import Ensemble, keep_aspect, multi_scale
    from retrieval_jax.encoders.embedder import Embedder, embed, embed_to_file
    from retrieval_jax.encoders.embeddings import Embeddings
    from retrieval_jax.encoders.encoder import Encoder
    from retrieval_jax.encoders.export import export_function, export_onnx, export_timm
    from retrieval_jax.encoders.loading import load_encoder
    from retrieval_jax.evaluation.benchmarks import evaluate_benchmark
    from retrieval_jax.evaluation.comparison import compare_models
    from retrieval_jax.evaluation.evaluate import evaluate
    from retrieval_jax.evaluation.gldv2 import evaluate_predictions
    from retrieval_jax.evaluation.query_results import write_query_results
    from retrieval_jax.gallery.creation import copy, index
    from retrieval_jax.gallery.duplicates import duplicates
    from retrieval_jax.gallery.gallery import Gallery
    from retrieval_jax.models.backbone import Backbone
    from retrieval_jax.planning.check import check
    from retrieval_jax.planning.plan import plan
    from retrieval_jax.reports.failures import write_failure_report
    from retrieval_jax.reports.grid import write_matches
    from retrieval_jax.reports.page import report
    from retrieval_jax.training.logs import read_metrics, stage_table
else:
    __getattr__ = make_lazy_getattr(__name__, _MODULES_BY_NAME)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
