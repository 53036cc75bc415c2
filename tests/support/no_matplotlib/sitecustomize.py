"""Python runs this as it starts, if the folder is on its path."""

import sys

sys.modules["matplotlib"] = None
