"""How long it takes to list a folder of 100,000 chunks, and to delete one of its tenants."""

from __future__ import annotations

import tempfile
import time

import kvx
import numpy as np
from kvx._bench.machine import describe_cpu
from kvx._bench.tables import print_table

TENANTS = 100
CHUNKS = 1000  # of each tenant


def main() -> None:
    print(describe_cpu())
    with tempfile.TemporaryDirectory() as folder:
        store = kvx.PrefixStore(folder)
        sequence = kvx.Cache(1, 1, 8, model_id="m", prefix_store=store).sequence()
        sequence.append(0, *np.ones((2, 16 * CHUNKS, 1, 8), np.float16))
        for tenant in range(TENANTS):
            sequence.publish(range(16 * CHUNKS), salt=str(tenant))

        start = time.perf_counter()
        entries = store.entries()
        listed = time.perf_counter()
        freed = store.delete(salt="7")
        deleted = time.perf_counter()
        assert [entry.chunks for entry in entries] == [CHUNKS] * TENANTS
        assert freed == entries[0].bytes
        rows = [["entries", f"{listed - start:.2f}"], ["delete", f"{deleted - listed:.2f}"]]
        print_table(f"{TENANTS * CHUNKS:,} chunks", ("call", "seconds"), rows)


if __name__ == "__main__":
    main()
