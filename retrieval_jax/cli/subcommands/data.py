"""`split`, `prepare` and `prepare-tfds`."""

from argparse import ArgumentParser, Namespace

import retrieval_jax as rj
from retrieval_jax.cli import flags
from retrieval_jax.cli.dispatch import Subcommand
from retrieval_jax.cli.subcommands import DATA_GROUP


def _add_split_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--data", required=True, metavar="SOURCE", help="a directory or a manifest")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new directory")
    parser.add_argument(
        "--by", choices=("image", "class"), default="image", help="default: %(default)s"
    )
    parser.add_argument(
        "--held-out",
        type=flags.parse_fraction,
        default=0.4,
        metavar="FRACTION",
        help="default: %(default)s",
    )
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    flags.add_corrupt_fraction_flag(parser)


def _run_split(args: Namespace) -> None:
    image_counts = rj.split(
        args.data,
        args.out,
        by=args.by,
        held_out=args.held_out,
        seed=args.seed,
        max_broken_share=args.max_broken_share,
    )
    manifests = [f"{name}.csv ({count:,} images)" for name, count in image_counts.items()]
    print(f"Wrote in {args.out}: {', '.join(manifests)}")


SPLIT = Subcommand(
    name="split",
    summary="Split labeled images into train.csv, gallery.csv and queries.csv.",
    group=DATA_GROUP,
    add_arguments=_add_split_flags,
    run=_run_split,
)


def _add_prepare_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--data", required=True, metavar="SOURCE")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new directory")
    parser.add_argument(
        "--short-side",
        type=flags.parse_positive_int,
        metavar="PIXELS",
        help="downscale images whose short side is longer",
    )
    parser.add_argument(
        "--shard-size",
        type=flags.parse_positive_int,
        default=8192,
        metavar="IMAGES",
        help="default: %(default)s",
    )
    flags.add_corrupt_fraction_flag(parser)


def _run_prepare(args: Namespace) -> None:
    packed_source = rj.prepare(
        args.data,
        args.out,
        short_side=args.short_side,
        shard_size=args.shard_size,
        max_broken_share=args.max_broken_share,
    )
    print(f"Packed {len(packed_source):,} images into {args.out}.")


PREPARE = Subcommand(
    name="prepare",
    summary="Pack images into ArrayRecord shards.",
    group=DATA_GROUP,
    add_arguments=_add_prepare_flags,
    run=_run_prepare,
)


def _add_prepare_tfds_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--name", required=True, help="such as imagenet2012 or food101")
    parser.add_argument(
        "--archives", metavar="DIR", help="the directory of the manually downloaded files"
    )


def _run_prepare_tfds(args: Namespace) -> None:
    for split_name, image_count in rj.prepare_tfds(args.name, args.archives).items():
        print(f"tfds:{args.name}/{split_name} has {image_count:,} images.")


PREPARE_TFDS = Subcommand(
    name="prepare-tfds",
    summary="Prepare a TFDS dataset in TFDS_DATA_DIR, for tfds:NAME/SPLIT.",
    group=DATA_GROUP,
    add_arguments=_add_prepare_tfds_flags,
    run=_run_prepare_tfds,
)
