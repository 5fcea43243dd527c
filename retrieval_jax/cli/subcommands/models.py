"""`embed` and `export`."""

from argparse import ArgumentParser, Namespace

import retrieval_jax as rj
from retrieval_jax.base.errors import UserError
from retrieval_jax.cli import flags
from retrieval_jax.cli.dispatch import Subcommand
from retrieval_jax.cli.distributed import add_distributed_flag
from retrieval_jax.cli.subcommands import MODELS_GROUP


def _add_embed_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--data", required=True, metavar="SOURCE")
    parser.add_argument("--out", required=True, metavar="FILE.parquet")
    flags.add_model_flags(parser, required=True)
    add_distributed_flag(parser)


def _run_embed(args: Namespace) -> None:
    rj.tune_process()
    model = flags.load_model_from_flags(args)
    row_count = rj.embed_to_file(args.data, model, args.out, **flags.get_embedding_options(args))
    print(f"Wrote {row_count:,} embeddings to {args.out}.")


EMBED = Subcommand(
    name="embed",
    summary="Write the embeddings of images to Parquet.",
    group=MODELS_GROUP,
    add_arguments=_add_embed_flags,
    run=_run_embed,
)


def _add_export_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model")
    parser.add_argument(
        "--format",
        choices=("timm", "onnx", "jax"),
        help="timm (the default) writes a directory; onnx and jax write a file",
    )
    parser.add_argument("--gallery", metavar="GALLERY", help="instead of --model")
    parser.add_argument("--out", required=True, metavar="PATH")


def _run_export(args: Namespace) -> None:
    if (args.model is None) == (args.gallery is None) or (args.gallery and args.format):
        raise UserError("export takes either --model with an optional --format, or --gallery.")
    if args.model is None:
        rj.Gallery(args.gallery).export(args.out)
    elif args.format == "jax":
        rj.export_function(args.model, args.out)
    elif args.format == "onnx":
        rj.export_onnx(args.model, args.out)
    else:
        rj.export_timm(args.model, args.out)
    print(f"Wrote {args.out}.")


EXPORT = Subcommand(
    name="export",
    summary="Export a model to timm, ONNX or JAX, or a gallery's vectors to Parquet.",
    group=MODELS_GROUP,
    add_arguments=_add_export_flags,
    run=_run_export,
)
