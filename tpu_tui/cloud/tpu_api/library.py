"""Listing through google-cloud-tpu. Importing it takes over half a second, so only a listing does."""

import re
from typing import Any

import requests
from google.cloud import tpu_v2
from google.cloud.tpu_v2.services.tpu.transports import TpuRestTransport
from google.protobuf.json_format import ParseError

from tpu_tui.cloud.http import Http
from tpu_tui.cloud.shapes import WrongShape, parse
from tpu_tui.cloud.tpu_api import replies
from tpu_tui.model import Json, Kind


class Library:
    def __init__(self, http: Http, endpoint: str) -> None:
        self._http = http
        self._api = TpuRestTransport(host=endpoint.rstrip("/"), credentials=http.login)
        # The library has no public way to take a session, and its own knows no proxy, limit or trace.
        self._api._session = http.new_session(self._require_page)  # type: ignore[assignment]

    def page(self, kind: Kind, request: Json) -> Any:
        """One page as a bare protobuf: the library's wrappers are 20 times slower to read."""
        page: Any
        try:
            if kind == "node":
                page = self._api.list_nodes(tpu_v2.ListNodesRequest(request))
            else:
                page = self._api.list_queued_resources(tpu_v2.ListQueuedResourcesRequest(request))
        except (ParseError, UnicodeError) as error:
            raise WrongShape("the list cannot be parsed") from error
        return type(page).pb(page)

    def _require_page(self, reply: requests.Response) -> None:
        """The library takes `[]`, or any other service's JSON, for an empty list."""
        collection = reply.request.path_url.partition("?")[0].rpartition("/")[2]
        opens_with_entries = re.match(rf'\s*{{\s*"{collection}"'.encode(), reply.content)
        if reply.status_code != 200 or not opens_with_entries:  # a full page is not parsed twice
            parse(self._http.answer(reply), replies.page(collection), may_be_empty=True)
