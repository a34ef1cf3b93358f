"""Where users' modules are found."""

import os
import sys


def search_current_folder() -> None:
    """Look in the current folder first, as ``python -m`` does and installed scripts do not."""
    if not sys.flags.safe_path and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
