"""Run by gcloud's own Python: really runs many command lines for the price of one start.

Takes the SDK's folder, and a JSON list of argument lists on stdin. It stops at the first that fails.
"""

import json
import sys

sys.path[:1] = [f"{sys.argv[1]}/lib", f"{sys.argv[1]}/lib/third_party"]

from googlecloudsdk import gcloud_main  # noqa: E402

for argv in json.load(sys.stdin):
    print("$ gcloud", *argv, file=sys.stderr)
    gcloud_main.CreateCLI([]).Execute(argv)  # a parser remembers the flags that it has seen
