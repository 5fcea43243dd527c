"""Support for the workdirs and galleries of earlier releases. New data needs none of it.

Earlier releases ignored ICC profiles, and read every directory and tar as `literal:` does now.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from retrieval_jax.base.errors import UserError
from retrieval_jax.base.paths import to_local_path
from retrieval_jax.data.preprocessing import Preprocessing

# Encoders import this module, and a training step must not need PyArrow or Pillow. The readers are
# therefore imported inside the functions that use them.
if TYPE_CHECKING:
    from retrieval_jax.data.records import Source


class PreprocessingWithoutIccProfile(Preprocessing):
    """For the queries and new items of a gallery whose stored vectors ignored ICC profiles.

    This is a property of that gallery and not of its encoder, so no fingerprint depends on it.
    """

    applies_icc_profile = False


def try_open_literal_source(source: object) -> "Source | None":
    """Opens `source` as `literal:` would, or returns None if that fails.

    A resumed run uses the result if its fingerprint is the stored one.
    """
    from retrieval_jax.data.readers.literal import open_literal_source

    try:
        return open_literal_source(to_local_path(str(source)))
    except UserError:
        return None


def select_webdataset_layout(source: "Source", ids: Sequence[str]) -> "Source":
    """Returns the literal version of `source` if that has more of `ids`, or else `source`.

    A gallery from an earlier release has masks as items, so its ids are tar member names.
    """
    from retrieval_jax.data.readers.literal import open_literal_source

    match_count = _count_matching_ids(source, ids)
    if match_count == len(ids):
        return source
    literal_source = open_literal_source(Path(source.name))
    return literal_source if _count_matching_ids(literal_source, ids) > match_count else source


def _count_matching_ids(source: "Source", ids: Sequence[str]) -> int:
    return int((source.find_rows(ids) >= 0).sum())
