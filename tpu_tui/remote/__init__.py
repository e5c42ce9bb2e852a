"""The only code that speaks SSH: access, connections, file sync, runs, output and chips."""

import warnings

# Importing asyncssh makes cryptography warn about algorithms that we never use.
warnings.filterwarnings("ignore", message=".*deprecated", module=r"asyncssh\.")
