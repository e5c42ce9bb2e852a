"""Cloud Storage's routes. The `name` of a call is its object's, else its bucket's."""

_BUCKET = "/storage/v1/b/(?P<name>[^/]+)"
_OBJECT = "/storage/v1/b/[^/]+/o/(?P<name>[^/]+)"
ROUTES = (
    ("list_buckets", "GET /storage/v1/b"),
    ("create_bucket", "POST /storage/v1/b"),
    ("get_bucket", f"GET {_BUCKET}"),
    ("delete_bucket", f"DELETE {_BUCKET}"),
    ("get_layout", f"GET {_BUCKET}/storageLayout"),
    ("get_access", f"GET {_BUCKET}/iam"),
    ("set_access", f"PUT {_BUCKET}/iam"),
    ("list_objects", f"GET {_BUCKET}/o"),
    ("get_object", f"GET (/download)?{_OBJECT}"),
    ("patch_object", f"PATCH {_OBJECT}"),
    ("delete_object", f"DELETE {_OBJECT}"),
    ("upload", "(POST|PUT) (/resumable)?/upload/storage/v1/b/[^/]+/o"),
)
VERBS = tuple(verb for verb, _ in ROUTES)
EVERY_VERB = "storage"
