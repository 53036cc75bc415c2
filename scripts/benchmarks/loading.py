"""How the time and memory of loading an image folder grow with the number of images.

Each size is written as PNG files, then loaded in a fresh process: first decoded into the cache,
then from the cache, then read for one shuffled epoch. Memory is the peak of what the process itself
allocates (anonymous pages, on Linux); pages of the mapped cache are the system's to drop.
"""

import argparse
import io
import multiprocessing
import os
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import PIL.Image
from benchmarking import memory

from nplayers import datasets
from nplayers.cli.errors import exit_status

# The cost of an image may grow by this factor, and memory by this many bytes for each further
# image. An image has 3072 bytes; its label, its place in the epoch and its name take some tens.
MAX_SLOWDOWN, MAX_BYTES_AN_IMAGE = 1.5, 100


def main() -> None:
    """Measure each size, and fail if the cost grows faster than the limits."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 30_000, 100_000])
    sizes = sorted(parser.parse_args().sizes)
    print("| Images | Decoding, s | µs an image | From the cache, s | Epoch, s | Peak, MB |")
    print("|---:" * 6 + "|")
    costs, peaks = [], []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NPLAYERS_CACHE"] = str(Path(scratch, "cache"))
        folder = Path(scratch, "pictures")
        for written, size in zip([0, *sizes], sizes, strict=False):
            write_pictures(folder, range(written, size))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                decoding, cached, epoch, peak = process.submit(measure, folder).result()
            costs.append(decoding / size)
            peaks.append(peak)
            times = f"{decoding:.2f} | {1e6 * costs[-1]:.0f} | {cached:.2f} | {epoch:.2f}"
            print(f"| {size:,} | {times} | {peak / 1e6:.1f} |", flush=True)
    slowdown, growth = costs[-1] / costs[0], (peaks[-1] - peaks[0]) / max(1, sizes[-1] - sizes[0])
    print(
        f"\nAn image takes {slowdown:.2f} times as long; memory grew {growth:.0f} bytes an image."
    )
    if slowdown > MAX_SLOWDOWN or growth > MAX_BYTES_AN_IMAGE:
        raise SystemExit(f"the limits are {MAX_SLOWDOWN} times and {MAX_BYTES_AN_IMAGE} bytes")


def write_pictures(folder: Path, numbers: range) -> None:
    """Add a PNG file to `folder` for each number, in class folders."""
    shapes, files = datasets.load("shapes", size=500), []
    for image, label in zip(shapes.images, shapes.labels, strict=True):
        PIL.Image.fromarray(image.transpose(1, 2, 0)).save(png := io.BytesIO(), "PNG")
        files.append((folder / shapes.classes[label], png.getvalue()))
        files[-1][0].mkdir(parents=True, exist_ok=True)
    for number in numbers:
        class_folder, content = files[number % len(files)]
        (class_folder / f"{number}.png").write_bytes(content)


def measure(folder: Path) -> tuple[float, float, float, float]:
    """Seconds to decode, to load from the cache and to batch, and the peak of allocated bytes."""
    readings, done = [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            readings[0] = max(readings[0], memory.anonymous())

    threading.Thread(target=watch, daemon=True).start()
    times = [time.perf_counter()]
    for _ in ("decoded", "cached"):
        data = datasets.load("folder", folder, "all")
        times.append(time.perf_counter())
    assert sum(b.total for b in datasets.batches(data, 64, shuffle=True, crop=4)) == len(data)
    times.append(time.perf_counter())
    done.set()
    return times[1] - times[0], times[2] - times[1], times[3] - times[2], readings[0]


if __name__ == "__main__":
    raise SystemExit(exit_status(main))
