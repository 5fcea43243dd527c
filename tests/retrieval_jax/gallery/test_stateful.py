"""After any sequence of writes and refresh steps, a gallery agrees with a model in a dict."""

import uuid
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import compat_jax
import retrieval_jax as rj
from retrieval_jax.encoders.adapter import EmbeddingAdapter
from retrieval_jax.encoders.identity import Identity
from retrieval_jax.gallery import refresh, snapshots
from retrieval_jax.gallery.storage.backends import open_database
from retrieval_jax.search.score_fusion import ScoreFusion
from tests.examples import make_clustered_vectors

DIMENSION = 8
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(DIMENSION, DIMENSION)))[0]
SEEDS = st.integers(0, 999)
COUNTS = st.sampled_from([1, 7, 90, 400])


class ExpectedItem(NamedTuple):
    label: str
    vectors_by_encoder: dict


def make_batch(ids, encoder_id, seed):
    vectors = make_clustered_vectors(len(ids), DIMENSION, seed + 1000 * int(encoder_id))
    return rj.Embeddings(ids, [f"label {seed}"] * len(ids), vectors, Identity(encoder_id))


class GalleryMachine(RuleBasedStateMachine):
    def __init__(self, method, uri):
        super().__init__()
        first_batch = make_batch([str(i) for i in range(420)], "0", seed=0)
        self.uri = uri
        self.writer = rj.index(first_batch, uri, method=method, fields={"seed": 0})
        self.reader = rj.Gallery(uri)
        self.database = open_database(uri)
        self.encoder_ids = ["0"]
        self.refresh_count = 0
        self.strategy = None
        self.fusion = None
        self.expected = {}
        self.record_items([first_batch])

    @property
    def served_encoder_ids(self):
        return self.encoder_ids if self.fusion else self.encoder_ids[:1]

    def record_items(self, batches):
        for index, item_id in enumerate(batches[0].ids):
            vectors = {batch.encoder.fingerprint: batch.vectors[index] for batch in batches}
            self.expected[item_id] = ExpectedItem(batches[0].labels[index], vectors)

    def count_pending_items(self):
        new_id = self.encoder_ids[-1]
        return sum(new_id not in item.vectors_by_encoder for item in self.expected.values())

    def end_refresh(self, encoder_id):
        self.expected = {
            item_id: ExpectedItem(label, {encoder_id: vectors[encoder_id]})
            for item_id, (label, vectors) in self.expected.items()
        }
        self.encoder_ids = [encoder_id]
        self.strategy = None
        self.fusion = None

    def compute_expected_scores(self, queries, old_weight):
        scores = {}
        for item_id, (_, vectors) in self.expected.items():
            old = vectors[self.served_encoder_ids[0]]
            approximated = old
            if self.fusion and self.fusion.adapter:
                approximated = 0.97 * old @ self.fusion.adapter.arrays["matrix"]
            new = vectors.get(self.served_encoder_ids[-1], approximated)
            old_score = queries[0].vectors[0] @ old
            new_score = queries[-1].vectors[0] @ new
            scores[item_id] = old_weight * old_score + (1 - old_weight) * new_score
        return scores

    @rule(seed=SEEDS, count=COUNTS)
    def add_items(self, seed, count):
        ids = list(map(str, np.random.default_rng(seed).permutation(700)[:count]))
        batches = [make_batch(ids, encoder_id, seed) for encoder_id in self.served_encoder_ids]
        self.record_items(batches)
        self.writer.add(batches, fields={"seed": seed})

    @rule(seed=SEEDS, count=COUNTS)
    def delete_items(self, seed, count):
        ids = np.random.default_rng(seed).permutation(sorted(self.expected))[:count].tolist()
        self.writer.delete(ids)
        for item_id in ids:
            del self.expected[item_id]

    @precondition(lambda self: not self.strategy)
    @rule(strategy=st.sampled_from(["blend", "bridge", "direct"]))
    def begin_refresh(self, strategy):
        self.refresh_count += 1
        self.encoder_ids.append(str(self.refresh_count))
        self.strategy = strategy
        sample = make_batch(["0"], self.encoder_ids[-1], 0)
        rows = np.arange(300)[::-1]
        refresh.begin_refresh(self.database, sample, None, strategy, "random", rows, {})

    @precondition(lambda self: self.strategy)
    @rule(sign=st.sampled_from([1, -1]))
    def activate_fusion(self, sign):
        adapter = None
        if self.strategy != "direct":
            adapter = EmbeddingAdapter.from_matrix(sign * ROTATION.astype(np.float32))
        self.fusion = ScoreFusion(self.strategy, adapter, 0.8)
        refresh.activate_fusion(self.database, self.database.read_state(), self.fusion, 0)

    @precondition(lambda self: self.strategy)
    @rule(seed=SEEDS, count=COUNTS)
    def backfill_items(self, seed, count):
        with self.database.begin_read() as transaction:
            space_name = transaction.state.refresh.space
            queued_rows = transaction.read_queue(limit=count)[1]
            rows_by_id = {item_id: row for row, item_id, _ in transaction.read_items(queued_rows)}
        batch = make_batch(list(rows_by_id), self.encoder_ids[-1], seed)
        refresh.store_embeddings(self.database, space_name, rows_by_id, batch, {})
        snapshots.rebuild_stale_snapshots(self.database)
        for item_id, vector in zip(batch.ids, batch.vectors, strict=True):
            self.expected[item_id].vectors_by_encoder[self.encoder_ids[-1]] = vector

    @precondition(lambda self: self.strategy)
    @rule()
    def roll_back_refresh(self):
        compat_jax.rollback(self.uri)
        self.end_refresh(self.encoder_ids[0])

    @precondition(lambda self: self.fusion)
    @rule(seed=SEEDS)
    def finish_refresh(self, seed):
        if self.count_pending_items():
            with pytest.raises(rj.UserError, match="still"):
                compat_jax.finish(self.uri)
        self.backfill_items(seed, 1000)
        compat_jax.finish(self.uri)
        self.end_refresh(self.encoder_ids[-1])

    @rule()
    def reopen_gallery(self):
        self.reader = self.writer
        self.writer = rj.Gallery(self.uri)

    @invariant()
    def check_search_results(self):
        """Every item is found once, with its label, score and fields."""
        queries = [make_batch(["q"], encoder_id, 5000) for encoder_id in self.served_encoder_ids]
        is_blended = self.fusion and self.strategy == "blend"
        old_weight = 0
        if is_blended:
            old_weight = 0.8 * self.count_pending_items() / max(len(self.expected), 1)
        expected_scores = self.compute_expected_scores(queries, old_weight)

        (matches,) = self.reader.search(queries, k=1000)
        expected_labels = [(item_id, item.label) for item_id, item in self.expected.items()]
        assert sorted((match.id, match.label) for match in matches) == sorted(expected_labels)

        tolerance = 0.1 if is_blended and self.reader.tuning else 1e-5  # That index is in int8.
        errors = np.sort([match.score - expected_scores[match.id] for match in matches])
        corrected_count = 5 if old_weight else 0  # Fusion may raise the nearest by old vectors.
        assert (errors > -tolerance).all()
        assert (errors[: max(len(errors) - corrected_count, 0)] < tolerance).all()

        (filtered,) = self.reader.search(queries, k=1000, where="seed>=500")
        seeds = {match.id: int(match.label.removeprefix("label ")) for match in matches}
        expected_fields = {item_id: {"seed": x} for item_id, x in seeds.items() if x >= 500}
        assert {match.id: match.fields for match in filtered} == expected_fields

    @invariant()
    def check_stored_vectors(self):
        status = compat_jax.refresh_status(self.uri)
        assert status["items"] == len(self.expected)
        if self.fusion:
            assert status["waiting"] == self.count_pending_items()
        stored = self.reader.embeddings()
        assert dict(zip(stored.ids, stored.vectors.tolist(), strict=True)) == {
            item_id: item.vectors_by_encoder[self.encoder_ids[0]].tolist()
            for item_id, item in self.expected.items()
        }


def test_a_gallery_behaves_like_a_dict(method, make_gallery_uri, monkeypatch):
    monkeypatch.setattr("retrieval_jax.gallery.creation.SHARD_ROWS", 384)
    monkeypatch.setattr("retrieval_jax.gallery.view_loader._MAX_ROWS_PER_UPDATE", 200)
    run_state_machine_as_test(
        lambda: GalleryMachine(method, make_gallery_uri(uuid.uuid4().hex)),
        settings=settings(
            max_examples=6,
            stateful_step_count=25,
            derandomize=True,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
