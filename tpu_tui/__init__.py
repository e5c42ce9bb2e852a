"""A terminal app and CLI for Google Cloud TPUs."""

import sys
import warnings

from tpu_tui._moved import Finder

__version__ = "0.2.0"

sys.meta_path.insert(0, Finder())

# Importing asyncssh makes cryptography warn about algorithms that we never use.
warnings.filterwarnings("ignore", message=".*deprecated", module=r"asyncssh\.")
# Some releases of Google's libraries announce Python's end of life on every import.
warnings.filterwarnings("ignore", category=FutureWarning, module=r"google\.")
