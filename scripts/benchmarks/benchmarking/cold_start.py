"""Run as a module, with an artifact's path: prints what it costs to start and run it, as JSON.

It needs only what an artifact needs, and imports that under the clock.
"""

import importlib.metadata
import json
import statistics
import sys
import time
import timeit

from . import memory


def main() -> None:
    """Time the import, the load and the calls."""
    start = time.perf_counter()
    import numpy as np

    import nplayers

    imported = time.perf_counter()
    program = nplayers.load(sys.argv[1])
    loaded = time.perf_counter()
    image = np.random.default_rng(0).integers(256, size=(1, *program.input_shape), dtype=np.uint8)
    times = timeit.repeat(lambda: program(image), number=1, repeat=200)
    row = {
        "Import ms": 1e3 * (imported - start),
        "Load ms": 1e3 * (loaded - imported),
        "First call ms": 1e3 * times[0],
        "Latency ms": 1e3 * statistics.median(times),
        "Process peak MB": memory.peak() / 1e6,
    }
    packages = sorted({f"{d.name} {d.version}" for d in importlib.metadata.distributions()})
    print(json.dumps({"row": row, "packages": packages}))


if __name__ == "__main__":
    main()
