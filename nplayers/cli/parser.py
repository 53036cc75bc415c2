"""A parser on which a new flag does not spoil the abbreviations of an older one."""

import argparse
from typing import Any

# Each begins as a flag of an earlier release does. A test names any that is missing here.
_NEWER = """
    --compiled --decimal --encoding --engine --full-batches --hop --ignore --label-smoothing
    --min-steps --no-full-batches --optimizer-option --pretrained --scales --sheet --std --target
    --task --white --window
"""


class Parser(argparse.ArgumentParser):
    """An abbreviation that fits one older flag means that flag, whichever newer ones it fits."""

    def _get_option_tuples(self, option_string: str) -> Any:
        """argparse's search for the flags that a prefix fits. A match is (action, flag, ...)."""
        matches = super()._get_option_tuples(option_string)
        older = [match for match in matches if match[1] not in _NEWER.split()]
        return older if len(older) == 1 else matches
