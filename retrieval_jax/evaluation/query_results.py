"""The result of each query of an evaluation, for failure analysis."""

import csv
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from retrieval_jax.base.csv_files import escape_formula
from retrieval_jax.base.errors import UserError
from retrieval_jax.base.paths import PathLike, check_overwritable, to_path, write_atomically
from retrieval_jax.evaluation.metrics import compute_average_precision
from retrieval_jax.evaluation.retrieval_task import RetrievalTask
from retrieval_jax.indexes.protocol import Neighbors

PER_QUERY_KEY = "per_query"
RANK_COUNT = 100
_LISTED_MATCH_COUNT = 5
_QUERY_COLUMNS = ("query", "label", "ap@100", "first_hit_rank", "relevant_count")
_MATCH_COLUMNS = {
    "top_id": "id",
    "top_label": "label",
    "top_score": "score",
    "top_relevant": "relevant",
}
_CSV_HEADER = (*_QUERY_COLUMNS, *_MATCH_COLUMNS)

QueryResult = dict[str, Any]


def describe_query(
    task: RetrievalTask, query_row: int, ranking: Neighbors, hits: np.ndarray, relevant_count: int
) -> QueryResult:
    """Returns one entry of `per_query`.

    Args:
      task: the evaluation.
      query_row: the query's row in `task.queries`.
      ranking: its rows and scores [ranks], without those that the protocol ignores.
      hits: bool [ranks], whether each is relevant.
      relevant_count: the number of relevant items in the whole gallery.
    """
    hits = hits[:RANK_COUNT]
    hit_ranks = (1 + np.flatnonzero(hits)).tolist()
    # The first ranks of a query with many relevant items may have no error to look at.
    wrong_ranks = np.flatnonzero(~hits)[:_LISTED_MATCH_COUNT]
    listed_ranks = np.union1d(np.arange(min(len(hits), 1)), wrong_ranks).tolist()
    matches = [
        {
            "rank": rank + 1,
            "id": task.gallery.ids[ranking.rows[rank]],
            "label": task.gallery.labels[ranking.rows[rank]],
            "score": float(ranking.scores[rank]),
            "relevant": bool(hits[rank]),
        }
        for rank in listed_ranks
    ]
    (precision,) = compute_average_precision(hits[None], np.array([relevant_count]), RANK_COUNT)
    return {
        "query": task.queries.ids[query_row],
        "label": task.queries.labels[query_row],
        "ap@100": float(precision),
        "first_hit_rank": min(hit_ranks, default=None),
        "relevant_count": int(relevant_count),
        "hit_ranks": hit_ranks,
        "matches": matches,
    }


def describe_queries(
    task: RetrievalTask,
    neighbors: Neighbors,
    ids_by_query: Mapping[str, tuple[Collection[str], Collection[str]]],
    first_query_row: int = 0,
) -> list[QueryResult]:
    """Describes the queries that have a (relevant ids, ignored ids) in `ids_by_query`."""
    results = []
    for query_row, (rows, scores) in enumerate(zip(*neighbors, strict=True), first_query_row):
        if query_ids := ids_by_query.get(task.queries.ids[query_row]):
            relevant_ids, ignored_ids = map(set, query_ids)
            ranked_ids = [task.gallery.ids[row] for row in rows[: RANK_COUNT + len(ignored_ids)]]
            ranks = np.flatnonzero([item_id not in ignored_ids for item_id in ranked_ids])
            hits = np.array([ranked_ids[rank] in relevant_ids for rank in ranks], bool)
            ranking = Neighbors(rows[ranks], scores[ranks])
            results.append(describe_query(task, query_row, ranking, hits, len(relevant_ids)))
    return results


def get_query_results(results: Mapping[str, Any]) -> list[QueryResult]:
    if PER_QUERY_KEY not in results:
        raise UserError(f"results has no key {PER_QUERY_KEY!r}; evaluate with per_query=True.")
    return list(results[PER_QUERY_KEY])


def resolve_csv_path(path: PathLike) -> Path:
    """Returns `path`, unless it names an existing file that `write_query_results` did not write."""

    def has_header(existing_path: Path) -> bool:
        with existing_path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.readline(1000).strip() == ",".join(_CSV_HEADER)

    return check_overwritable(to_path(path), has_header, "a file of per-query results")


def write_query_results(results: Mapping[str, Any], out: PathLike) -> None:
    """Writes a CSV file with one row for each scored query of an evaluation.

    Args:
      results: the result of `evaluate` or `evaluate_benchmark` with `per_query=True`.
      out: the file to write.

    Raises:
      UserError: `results` has no per-query results, or `out` exists and is another kind of file.
    """
    query_results = get_query_results(results)
    with (
        write_atomically(resolve_csv_path(out)) as temporary_path,
        temporary_path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(_CSV_HEADER)
        for result in query_results:
            top_match: dict[str, Any] = next(iter(result["matches"]), {})
            cells = [*map(result.get, _QUERY_COLUMNS), *map(top_match.get, _MATCH_COLUMNS.values())]
            writer.writerow(
                escape_formula(cell) if isinstance(cell, str) else cell for cell in cells
            )
