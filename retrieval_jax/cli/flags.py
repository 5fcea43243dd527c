"""Flags that several subcommands share, and the functions that read their values."""

import argparse
import typing
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

import retrieval_jax as rj
from retrieval_jax.base.errors import UserError
from retrieval_jax.base.machine import Precision
from retrieval_jax.data.decode_errors import DEFAULT_MAX_CORRUPT_FRACTION
from retrieval_jax.indexes.methods import Method

if TYPE_CHECKING:
    from ml_collections import ConfigDict

INDEX_METHODS = typing.get_args(Method)
SIMILARITY_METRICS = ("cosine", "dot")
RERANK_HELP = "re-rank the best candidates, with geometric verification if local features exist"
_MAX_INT32 = 2**31 - 1
_OVERRIDE_PREFIX = "--config."


def parse_positive_int(text: str) -> int:
    """Parses a flag's value as a positive 32-bit integer."""
    value = int(text)
    if not 1 <= value <= _MAX_INT32:
        raise argparse.ArgumentTypeError(f"must be from 1 to {_MAX_INT32:,}, got {value}")
    return value


def parse_fraction(text: str) -> float:
    """Parses a flag's value as a number in [0, 1]."""
    value = float(text)
    if not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"must be from 0 to 1, got {value}")
    return value


def add_model_flags(parser: ArgumentParser, required: bool = False) -> None:
    """Adds `--model` and the flags that control how it embeds images."""
    parser.add_argument("--model", required=required, help="the encoder that embeds the images")
    add_preprocessing_flags(parser)
    add_precision_flag(parser)
    add_corrupt_fraction_flag(parser)
    if not required:  # Without a model, the input may be external vectors.
        add_encoder_name_flag(parser)


def add_preprocessing_flags(parser: ArgumentParser) -> None:
    """Adds `--scales` and `--keep-aspect`."""
    parser.add_argument(
        "--scales",
        type=float,
        nargs="+",
        help="average the embeddings at these multiples of the model's image size",
    )
    parser.add_argument(
        "--keep-aspect",
        action="store_true",
        default=None,
        help="preserve each image's aspect ratio, without cropping",
    )


def add_precision_flag(parser: ArgumentParser) -> None:
    """Adds `--precision`."""
    parser.add_argument(
        "--precision",
        choices=typing.get_args(Precision),
        default="auto",
        help="the encoder's numeric precision (default: %(default)s)",
    )


def add_corrupt_fraction_flag(parser: ArgumentParser) -> None:
    """Adds `--max-broken-share`."""
    parser.add_argument(
        "--max-broken-share",
        type=parse_fraction,
        default=DEFAULT_MAX_CORRUPT_FRACTION,
        metavar="FRACTION",
        help="fail if a larger fraction of the images cannot be decoded (default: %(default)s)",
    )


def add_encoder_name_flag(parser: ArgumentParser) -> None:
    """Adds `--encoder-name`."""
    parser.add_argument(
        "--encoder-name",
        metavar="NAME",
        help="a name for the external encoder that produced the vectors",
    )


def add_gallery_flag(parser: ArgumentParser) -> None:
    """Adds the required `--gallery`."""
    parser.add_argument("--gallery", required=True, metavar="GALLERY")


def add_gallery_models_flag(parser: ArgumentParser) -> None:
    """Adds `--model` as a list of the gallery's encoders."""
    parser.add_argument(
        "--model", nargs="+", default=[], help="encoders that are not stored in the gallery"
    )


def add_target_precision_flag(parser: ArgumentParser) -> None:
    """Adds `--wanted-precision`."""
    parser.add_argument(
        "--wanted-precision",
        type=parse_fraction,
        metavar="FRACTION",
        help="suggest the --min-score at which this fraction of top-1 matches is correct",
    )


def add_region_flag(parser: ArgumentParser) -> None:
    """Adds `--region`."""
    parser.add_argument(
        "--region", metavar="X,Y,WIDTH,HEIGHT", help="use only this part of each query, in pixels"
    )


def add_where_flag(parser: ArgumentParser) -> None:
    """Adds `--where`."""
    parser.add_argument(
        "--where",
        nargs="+",
        action="extend",
        metavar="CONDITION",
        help="such as brand=acme, 'brand in a,b' or 'price<20'; may be repeated",
    )


def add_json_flag(parser: ArgumentParser, content: str) -> None:
    """Adds `--json`, for a subcommand that prints `content` and can also write it to a file."""
    parser.add_argument("--json", metavar="FILE", help=f"also write {content} to this file")


def add_config_flags(parser: ArgumentParser) -> None:
    """Adds `--config`, and makes the dispatcher accept `--config.KEY=VALUE` overrides."""
    parser.add_argument("--config", required=True, help="a config file, or the name of a preset")
    parser.set_defaults(config_overrides=[])


def get_embedding_options(args: Namespace) -> dict[str, Any]:
    """Returns the keyword arguments of `rj.embed` for which the subcommand has flags."""
    names = ("precision", "max_broken_share", "encoder_name")
    return {name: getattr(args, name) for name in names if name in args}


def load_model_from_flags(args: Namespace) -> Any:
    """Loads the model that the flags of `add_model_flags` describe, if they name one."""
    return load_model(args.model, scales=args.scales, keep_aspect=args.keep_aspect)


def load_model(
    name: str | None, scales: list[float] | None = None, keep_aspect: bool | None = None
) -> Any:
    """Loads a MODEL and applies `--scales` and `--keep-aspect`. Returns None if `name` is None."""
    if name is None:
        if scales or keep_aspect:
            raise UserError("--scales and --keep-aspect change a model's input; name a model too.")
        return None
    model: Any = rj.load_encoder(name)
    if scales:
        model = rj.multi_scale(model, scales)
    if keep_aspect:
        model = rj.keep_aspect(model)
    return model


def load_config_from_flags(args: Namespace) -> "ConfigDict":
    """Loads `--config`, and applies each `--config.KEY=VALUE`."""
    overrides = {}
    for argument in args.config_overrides:
        key, separator, value = argument.removeprefix(_OVERRIDE_PREFIX).partition("=")
        if not argument.startswith(_OVERRIDE_PREFIX) or not separator:
            raise UserError(
                f"Unrecognized argument {argument}; set a key with {_OVERRIDE_PREFIX}KEY=VALUE."
            )
        overrides[key] = None if value == "None" else value
    return rj.load_config(args.config, overrides)
