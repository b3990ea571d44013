"""Stand-ins for a web server, Google Cloud Storage, Azure Blob Storage and the Hugging Face Hub.

Each serves a dict of names and bytes, by as much of its service's protocol as reading needs.
"""

import hashlib
import json
import re
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

from .proxy import Handler, Loopback

_DATE = "Thu, 01 Jan 2026 00:00:00 GMT"
_PAGE = 2


def _tag(data):
    return hashlib.sha1(data).hexdigest()


class Mock(Loopback):
    """`log` holds the path and the headers of each request."""

    def __init__(self, handler, objects):
        super().__init__(handler)
        self.objects, self.log = objects, []


class Web(Handler):
    ranged = True

    def do_GET(self):
        self.server.log.append((self.path, self.headers))
        parts = urlsplit(self.path)
        self.route(unquote(parts.path)[1:], dict(parse_qsl(parts.query)))

    do_HEAD = do_GET

    def route(self, path, query):
        if "id" in query:
            path = query["id"]
        if path.startswith("signed/") and (query.get("sig") != "sesame" or self.command != "GET"):
            return self.reply(403, body=f"bad signature in {self.path}".encode())
        self.send_object(self.server.objects.get(path))

    def reply(self, status, headers=(), body=b""):
        self.start(status, dict(headers), len(body))
        if self.command == "GET":
            self.wfile.write(body)

    def send_object(self, data):
        if data is None:
            return self.reply(404)
        headers = {"ETag": f'"{_tag(data)}"', "Last-Modified": _DATE, "x-goog-generation": "1"}
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if not (asked and self.ranged):
            return self.reply(200, headers, data)
        start, last = int(asked[1]), min(int(asked[2]), len(data) - 1)
        if start > last:
            return self.reply(416)
        headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
        self.reply(206, headers, data[start : last + 1])

    def page(self, prefix, after):
        """Some names, and the one to go on after."""
        names = sorted(n for n in self.server.objects if n.startswith(prefix) and n > after)
        return names[:_PAGE], names[_PAGE - 1] if len(names) > _PAGE else ""


class WholeFiles(Web):
    ranged = False


class Google(Web):
    """Its XML interface, which is also S3's."""

    def describe(self, name):
        return len(self.server.objects[name]), _tag(self.server.objects[name])

    def route(self, path, query):
        if "list-type" not in query:
            return self.send_object(self.server.objects.get(path.removeprefix("bucket/")))
        after = query.get("continuation-token") or query.get("start-after", "")
        names, token = self.page(query.get("prefix", ""), after)
        items = "".join(
            f"<Contents><Key>{escape(name)}</Key><Size>{size}</Size><ETag>&quot;{tag}"
            "&quot;</ETag><LastModified>2026-01-01T00:00:00.000Z</LastModified></Contents>"
            for name, (size, tag) in zip(names, map(self.describe, names), strict=True)
        )
        more = token and f"<NextContinuationToken>{escape(token)}</NextContinuationToken>"
        self.reply(200, body=f"<ListBucketResult>{items}{more}</ListBucketResult>".encode())


class Azure(Web):
    def route(self, path, query):
        if query.get("comp") != "list":
            return self.send_object(self.server.objects.get(path.removeprefix("container/")))
        names, token = self.page(query.get("prefix", ""), query.get("marker", ""))
        items = "".join(
            f"<Blob><Name>{escape(name)}</Name><Properties><Last-Modified>{_DATE}</Last-Modified>"
            f"<Etag>{_tag(data)}</Etag><Content-Length>{len(data)}</Content-Length>"
            "<Content-Type>text/plain</Content-Type></Properties></Blob>"
            for name, data in zip(names, map(self.server.objects.get, names), strict=True)
        )
        body = f"<Blobs>{items}</Blobs><NextMarker>{escape(token)}</NextMarker>"
        self.reply(200, body=f"<EnumerationResults>{body}</EnumerationResults>".encode())


class Hub(Web):
    """The private data set owner/name. Objects are "COMMIT/PATH"; set `main` and `cdn` on the
    server, the commit of the main branch and the web server that downloads are sent on to."""

    def route(self, path, query):
        server = self.server
        if self.headers["Authorization"] != "Bearer hf_dummy" or "owner/name" not in path:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if found := re.fullmatch(r"datasets/owner/name/resolve/(.*)", path):
            return self.reply(302, {"Location": f"{server.cdn.url}/{quote(found[1])}?signed=1"})
        if found := re.fullmatch(r"api/datasets/owner/name(?:/revision/(.*))?", path):
            info = {"id": "owner/name", "sha": found[1] or server.main}
            return self.reply(200, body=json.dumps(info).encode())
        prefix = path.removeprefix("api/datasets/owner/name/tree/") + "/"
        names, token = self.page(prefix, query.get("cursor", ""))
        if not names:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        items = [
            {"type": "file", "path": name.partition("/")[2], "size": len(data), "oid": _tag(data)}
            for name, data in zip(names, map(server.objects.get, names), strict=True)
        ]
        more = {"Link": f'<{server.url}/{path}?cursor={quote(token)}>; rel="next"'}
        self.reply(200, more if token else {}, json.dumps(items).encode())
