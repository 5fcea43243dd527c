"""Sends searches and writes to servers throughout whole refreshes, and checks every response.

With --postgres there are two servers and two refresh workers, and the test kills workers and
crashes the database.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import compat_jax
import retrieval_jax as rj
from benchmarks.clients import Client, build_serve_command, run_concurrently, start_server
from retrieval_jax.gallery.storage.database import retry_on_connection_error
from tests.postgres import PostgresServer


class SoakTest:
    """The state that the concurrent clients share.

    Attributes:
      database: the PostgreSQL server, or None for SQLite.
      writes: each acknowledged write's item id and image. The image is None for a deletion.
      visibility_delays: the seconds until each write was visible through the last server.
    """

    def __init__(self, gallery_uri, servers, database, data, extra_data):
        self.gallery_uri = gallery_uri
        self.servers = servers
        self.database = database
        self.items = rj.open_source(data)
        self.extra_items = rj.open_source(extra_data)
        self.rng = random.Random(0)
        self.is_finished = False
        self.writes = []
        self.visibility_delays = []

    async def send_searches(self, client_index):
        client = Client(self.servers[client_index % len(self.servers)].url)
        while not self.is_finished:
            item = self.items[self.rng.randrange(len(self.items))]
            ids = await client.search_ids(item.data)
            assert ids[0] == item.id, (item.id, ids)
            assert len(set(ids)) == 10, (item.id, ids)

    async def send_writes(self, writer_index, writer_count):
        """Adds items, and deletes two out of three again."""
        writer = Client(self.servers[0].url)
        reader = Client(self.servers[-1].url)
        for row in range(writer_index, len(self.extra_items), writer_count):
            if self.is_finished:
                break
            item_id = f"added {row}"
            image = self.extra_items[row].data
            await writer.send_request("PUT", f"/items/{item_id}", image)
            self.writes.append((item_id, image))
            await self._wait_until_visible(reader, item_id, should_exist=True)
            assert (await writer.search_ids(image))[0] == item_id
            if row % 3:
                await writer.send_request("DELETE", f"/items/{item_id}")
                self.writes.append((item_id, None))
                await self._wait_until_visible(reader, item_id, should_exist=False)
                assert (await writer.search_ids(image))[0] != item_id

    async def run_refreshes(self, models, total_seconds):
        try:
            for model in models:
                await asyncio.to_thread(self._refresh_gallery, model, total_seconds / len(models))
        finally:
            self.is_finished = True

    async def monitor_memory(self):
        samples = []
        while not self.is_finished:
            await asyncio.sleep(1)
            samples.append(self.servers[0].read_memory_gigabytes())
        peaks = [f"{max(interval):.2f}" for interval in np.array_split(samples, 10)]
        print("Peak GB in each tenth of the run:", *peaks)

    async def compare_with_replay(self, reference, new_model):
        """Replays the writes and the refresh on the gallery at `reference`, and compares."""
        gallery = rj.Gallery(reference)
        for item_id, image in self.writes:
            if image is None:
                gallery.delete(item_id)
            else:
                gallery.add(image, id=item_id)
        compat_jax.run_refresh(reference, new_model, force=True)
        compat_jax.finish(reference)
        assert sorted(gallery.items()) == sorted(rj.Gallery(self.gallery_uri).items())
        for server, row in itertools.product(self.servers, range(200)):
            image = self.extra_items[row].data
            expected_ids = gallery.nearest(image).ids[0].tolist()
            assert await Client(server.url).search_ids(image) == expected_ids
        print(f"The servers match a SQLite gallery after the same {len(self.writes):,} writes.")

    async def _wait_until_visible(self, reader, item_id, should_exist):
        start_time = time.monotonic()
        while (await reader.http.get(f"/items/{item_id}")).is_success != should_exist:
            assert len(self.servers) > 1, f"The server did not read its own write of {item_id!r}."
            await asyncio.sleep(0.01)
        self.visibility_delays.append(time.monotonic() - start_time)

    def _refresh_gallery(self, model, seconds):
        worker_count = len(self.servers)
        command = [sys.executable, "-m", "compat_jax.refresh", "run", f"--new={model}", "--force"]
        command += [f"--gallery={self.gallery_uri}", "--batch-size=32"]
        command.append(f"--max-rate={len(self.items) / seconds / worker_count}")
        workers = [_start_worker(command) for _ in range(worker_count)]
        kill_count = 0
        crash_count = 0
        for iteration in itertools.count():
            with contextlib.suppress(subprocess.TimeoutExpired):
                exit_statuses = [worker.wait(self.rng.uniform(15, 25)) for worker in workers]
                assert not any(exit_statuses), f"The workers exited with {exit_statuses}."
                break
            if self.database and iteration % 3 == 1:
                self.database.simulate_crash()
                time.sleep(3)
                self.database.start_server()
                crash_count += 1
            elif self.database:
                worker = workers.pop(0)
                worker.kill()
                worker.wait()
                workers.append(_start_worker(command))
                kill_count += 1
        retry_on_connection_error(lambda: compat_jax.finish(self.gallery_uri))
        print(f"Refreshed to {model}, with {kill_count} kills and {crash_count} crashes.")


def _start_worker(command):
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    for name in ("old", "new", "data"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--spare", dest="extra_data", required=True, help="images to add")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--postgres", action="store_true")
    return parser.parse_args()


def main():
    args = parse_arguments()
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        database = stack.enter_context(PostgresServer()) if args.postgres else None
        gallery_uri = f"{database.url}#soak" if database else scratch / "gallery"
        server_count = 2 if database else 1
        writer_count = 1 if database else 4
        models = [args.new] if database else [args.new, args.old]
        rj.index(args.data, gallery_uri, args.old, method="exact" if database else "faiss")
        command = build_serve_command(gallery_uri)
        servers = [stack.enter_context(start_server(command)) for _ in range(server_count)]
        test = SoakTest(gallery_uri, servers, database, args.data, args.extra_data)

        start_time = time.monotonic()
        tasks = [test.run_refreshes(models, args.seconds), test.monitor_memory()]
        tasks += [test.send_writes(index, writer_count) for index in range(writer_count)]
        tasks += [test.send_searches(index) for index in range(args.clients - writer_count)]
        run_concurrently(tasks)
        seconds = time.monotonic() - start_time
        print(f"{seconds:.0f} s, {len(test.writes):,} writes, responses {Client.status_counts}")
        if database:
            median, p99 = np.percentile(test.visibility_delays, [50, 99])
            print(f"Delay until the other server reads a write: {median:.2f} s, p99 {p99:.2f} s.")
            reference = scratch / "reference"
            rj.index(args.data, reference, args.old, method="exact")
            asyncio.run(test.compare_with_replay(reference, args.new))


if __name__ == "__main__":
    main()
