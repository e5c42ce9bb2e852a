"""A terminal app and CLI for Google Cloud TPUs."""

import warnings

__version__ = "0.3.0"

# Importing asyncssh makes cryptography warn about algorithms that we never use.
warnings.filterwarnings("ignore", message=".*deprecated", module=r"asyncssh\.")
# Some releases of Google's libraries announce Python's end of life on every import.
warnings.filterwarnings("ignore", category=FutureWarning, module=r"google\.")
