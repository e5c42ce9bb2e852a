"""Run by gcloud's own Python: executes many command lines for the price of one start, and changes nothing.

Takes the SDK's folder, and a JSON list of argument lists on stdin. Prints each line's body, or its error.
"""

import json
import sys
from urllib.parse import parse_qs, urlsplit

sys.path[:1] = [f"{sys.argv[1]}/lib", f"{sys.argv[1]}/lib/third_party"]

from googlecloudsdk import gcloud_main  # noqa: E402

from apitools.base.py import http_wrapper  # noqa: E402  # isort: skip


class Built(BaseException):
    """Passes gcloud's own error handling."""


def capture(http, request, **options):
    if request.http_method == "GET":
        return send(http, request, **options)
    body = json.loads(request.body)
    mask = parse_qs(urlsplit(request.url).query).get("updateMask")
    raise Built({"mask": mask[0].split(","), "node": body} if mask else body)


send, http_wrapper.MakeRequest = http_wrapper.MakeRequest, capture
cli = gcloud_main.CreateCLI([])
results = []
for argv in json.load(sys.stdin):
    try:
        cli.Execute(argv)
        results.append("nothing was sent")
    except Built as built:
        results.append(built.args[0])
    except (Exception, SystemExit) as error:
        results.append(repr(error))
print(json.dumps(results))
