"""Progress bars show only on a terminal, after a while, and unless they are hidden."""

import io
import sys

import numpy as np
import pytest

import nplayers as nl
from nplayers import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def watch(monkeypatch):
    """Called in the test itself, since pytest sets stderr again after the fixtures."""

    def start(stream, delay=0):
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setattr(progress, "_DELAY_SECONDS", delay)
        return stream

    return start


@pytest.mark.parametrize(
    ("kind", "delay", "shown", "is_seen"),
    [
        (Terminal, 0, True, True),
        (Terminal, 60, True, False),
        (Terminal, 0, False, False),
        (io.StringIO, 0, True, False),
    ],
)
def test_who_sees_a_bar(watch, kind, delay, shown, is_seen):
    stream = watch(kind(), delay)
    with progress.showing_bars(shown), progress.showing_bars(True):
        assert list(progress.tracked("abc", "reading", "files")) == ["a", "b", "c"]
    assert ("reading" in stream.getvalue() and "0/3" in stream.getvalue()) == is_seen


def test_the_work_is_done_without_tqdm(watch, monkeypatch):
    stream = watch(Terminal())
    monkeypatch.setitem(sys.modules, "tqdm", None)
    assert list(progress.tracked(iter("abc"), "reading", "files")) == ["a", "b", "c"]
    assert not stream.getvalue()


def test_long_work_has_bars_but_a_quiet_fit_has_none(watch, silent_engine):
    x = np.random.default_rng(0).random((40, 4), np.float32)
    data, model = (x, np.arange(40) % 2), nl.Sequential(nl.Linear(4, 2))
    stream = watch(Terminal())
    nl.fit(model, data, epochs=1, validation=0.2, progress=False)
    assert "scoring" not in stream.getvalue()
    nl.evaluate(nl.quantize(nl.fold(model, input_shape=(4,)), x), data)
    assert "calibrating" in stream.getvalue()
    assert "scoring" in stream.getvalue()
