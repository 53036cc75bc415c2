"""The commands' tests read stderr, and may run in any order."""

import pytest


@pytest.fixture(autouse=True)
def only_own_messages(silent_engine):
    pass
