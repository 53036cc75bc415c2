"""What training shows while it runs: lines for logs, and a bar only on a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nplayers.files import printable

from .history import Epoch
from .metrics import worded

_BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{remaining} left, {rate_noinv_fmt}{postfix}]"


class Progress:
    """Prints to stdout, or does nothing unless `shown`."""

    def __init__(self, shown: bool) -> None:
        self._shown = shown
        self._bar: Any = None

    def say(self, line: str) -> None:
        """Print a line, above the bar if there is one."""
        if self._shown:
            if self._bar is not None:
                self._bar.clear()
            print(*map(printable, line.split("\n")), sep="\n", flush=True)

    @contextmanager
    def bar(self, done: int, steps: int) -> Iterator[None]:
        """Show a bar for a whole run during the block, which calls `advance` after each step."""
        if not (self._shown and sys.stderr is not None and sys.stderr.isatty()):
            yield
            return
        from tqdm import tqdm

        try:
            # Unsmoothed, the time left counts the pauses for validation and for checkpoints too.
            with tqdm(
                initial=done, total=steps, unit="step", leave=False, smoothing=0, bar_format=_BAR
            ) as self._bar:
                yield
        finally:
            self._bar = None

    def title(self, text: str) -> None:
        """Show `text` before the bar."""
        if self._bar is not None:
            self._bar.set_description(text, refresh=False)

    def advance(self) -> None:
        """Count a step."""
        if self._bar is not None:
            self._bar.update()

    def loss(self, value: float) -> None:
        """Show the recent loss beside the bar."""
        if self._bar is not None:
            self._bar.set_postfix_str(f"loss {value:.4f}", refresh=False)

    def epoch(self, epoch: Epoch, epochs: int) -> None:
        """Print the line of a finished epoch."""
        line = f"epoch {epoch.epoch:>{len(str(epochs))}}/{epochs}  loss {epoch.train_loss:.4f}"
        if epoch.validation_loss is not None:
            line += f"  validation loss {epoch.validation_loss:.4f}"
        if epoch.metric is not None:
            line += f", {worded(*epoch.metric)}"
        self.say(f"{line}  lr {epoch.lr:.2g}  {epoch.seconds:.0f} s")
