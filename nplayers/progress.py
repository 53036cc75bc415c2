"""Progress bars, which show on a terminal once the work has taken a while, and vanish after it."""

import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")

_DELAY_SECONDS = 1.0
_are_shown = ContextVar("bars_are_shown", default=True)


def on_terminal() -> bool:
    """Whether someone would see a bar."""
    return sys.stderr is not None and sys.stderr.isatty()


@contextmanager
def showing_bars(shown: bool) -> Iterator[None]:
    """Hide the bars within the block, unless `shown`."""
    before = _are_shown.set(shown and _are_shown.get())
    try:
        yield
    finally:
        _are_shown.reset(before)


@contextmanager
def progress_bar(title: str, unit: str, total: int | None) -> Iterator[Callable[[int], object]]:
    """A bar for the block, and the function that adds to its count."""
    # An artifact also runs where only numpy and h5py are installed.
    if not (_are_shown.get() and on_terminal() and importlib.util.find_spec("tqdm")):
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(desc=title, unit=f" {unit}", total=total, delay=_DELAY_SECONDS, leave=False) as bar:
        yield bar.update


def tracked(items: Iterable[Item], title: str, unit: str) -> Iterator[Item]:
    """The `items`, with a bar that counts them."""
    with progress_bar(title, unit, len(items) if isinstance(items, Sized) else None) as advance:
        for item in items:
            yield item
            advance(1)
