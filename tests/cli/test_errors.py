"""How a command stops."""

import signal
import time

from nplayers.cli.errors import exit_status


def test_an_interrupt_that_lands_in_a_finalizer_still_stops_the_command(capsys):
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    def work():
        Interrupted()
        for _ in range(1000):
            time.sleep(0.01)

    # A shell's background jobs inherit an ignored SIGINT.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert exit_status(work) == 130
    finally:
        signal.signal(signal.SIGINT, previous)
    assert capsys.readouterr().err == "nplayers: interrupted\n"
