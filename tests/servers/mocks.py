"""Mocks of a web server, Google Cloud Storage, Azure Blob Storage and the Hugging Face Hub.

Each serves a dict of names and bytes, and implements as much of its protocol as reading needs.
"""

import gzip
import hashlib
import json
import re
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

from .proxy import Handler, Loopback

_DATE = "Thu, 01 Jan 2026 00:00:00 GMT"
_PAGE_SIZE = 2


def _etag(data):
    return hashlib.sha1(data).hexdigest()


class Mock(Loopback):
    """A server for `objects`. `log` holds the path and the headers of each request.

    `intercept` is called first with each request's handler. It returns a status, headers and a body
    to answer with, or None. `extra` holds headers to add to every object.
    """

    def __init__(self, handler, objects):
        super().__init__(handler)
        self.objects, self.log, self.extra = objects, [], {}
        self.intercept = lambda request: None


class Web(Handler):
    ranged = True

    def do_GET(self):
        self.server.log.append((self.path, self.headers))
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if answer := self.server.intercept(self):
            return self.reply(*answer)
        parts = urlsplit(self.path)
        self.route(unquote(parts.path)[1:], dict(parse_qsl(parts.query)))

    do_HEAD = do_POST = do_PUT = do_CONNECT = do_GET

    def route(self, path, query):
        if "id" in query:
            path = query["id"]
        if path.startswith("signed/") and (query.get("sig") != "sesame" or self.command != "GET"):
            return self.reply(403, body=f"bad signature in {self.path}".encode())
        self.send_object(self.server.objects.get(path))

    def reply(self, status, headers=(), body=b""):
        self.start(status, dict(headers), len(body))
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_object(self, data):
        if data is None:
            return self.reply(404)
        headers = {"ETag": f'"{_etag(data)}"', "Last-Modified": _DATE, "x-goog-generation": "1"}
        headers = {name: text for name, text in (headers | self.server.extra).items() if text}
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if not (byte_range and self.ranged):
            return self.reply(200, headers, data)
        start, last = int(byte_range[1]), min(int(byte_range[2]), len(data) - 1)
        if start > last:
            return self.reply(416)
        headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
        self.reply(206, headers, data[start : last + 1])

    def page(self, prefix, after):
        """Returns one page of names, and the name after which the next page starts."""
        names = sorted(n for n in self.server.objects if n.startswith(prefix) and n > after)
        return names[:_PAGE_SIZE], names[_PAGE_SIZE - 1] if len(names) > _PAGE_SIZE else ""


class WholeFiles(Web):
    """A web server that ignores the Range header."""

    ranged = False


class Streams(WholeFiles):
    """A web server that also sends no Content-Length."""

    def reply(self, status, headers=(), body=b""):
        self.send_response_only(status)
        for name, value in {**dict(headers), "Transfer-Encoding": "chunked"}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(b"%x\r\n%s\r\n" % (len(body), body) * bool(body) + b"0\r\n\r\n")


class Google(Web):
    """The XML interface of Google Cloud Storage, which is also that of S3."""

    def describe(self, name):
        return len(self.server.objects[name]), _etag(self.server.objects[name])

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


class Transcoding(Google):
    """Serves gzip data expanded, whole and without a length, unless the client accepts gzip."""

    def send_object(self, data):
        accepted = "gzip" in (self.headers["Accept-Encoding"] or "")
        if accepted or not (data or b"").startswith(b"\x1f\x8b"):
            return super().send_object(data)
        headers = {
            "ETag": f'W/"{_etag(data)}"',
            "Last-Modified": _DATE,
            "x-goog-stored-content-encoding": "gzip",
            "x-goog-stored-content-length": len(data),
        }
        Streams.reply(self, 200, headers, gzip.decompress(data))


class Azure(Web):
    def route(self, path, query):
        if query.get("comp") != "list":
            return self.send_object(self.server.objects.get(path.removeprefix("container/")))
        names, token = self.page(query.get("prefix", ""), query.get("marker", ""))
        items = "".join(
            f"<Blob><Name>{escape(name)}</Name><Properties><Last-Modified>{_DATE}</Last-Modified>"
            f"<Etag>{_etag(data)}</Etag><Content-Length>{len(data)}</Content-Length>"
            "<Content-Type>text/plain</Content-Type></Properties></Blob>"
            for name, data in zip(names, map(self.server.objects.get, names), strict=True)
        )
        body = f"<Blobs>{items}</Blobs><NextMarker>{escape(token)}</NextMarker>"
        self.reply(200, body=f"<EnumerationResults>{body}</EnumerationResults>".encode())


class Hub(Web):
    """The private repository owner/name, of any kind. Objects are named "COMMIT/PATH".

    Set two attributes on the server. `main` is the commit of the main branch, whose files are also
    the content of the bucket. `cdn` is the web server that downloads are redirected to.
    """

    def route(self, path, query):
        server = self.server
        if self.headers["Authorization"] != "Bearer hf_dummy" or "owner/name" not in path:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        path = re.sub(r"(buckets/owner/name/(resolve|tree))", rf"\1/{server.main}", path)
        if found := re.fullmatch(r"(?:datasets/|buckets/)?owner/name/resolve/(.*)", path):
            headers = {"Location": f"{server.cdn.url}/{quote(found[1])}?signed={len(server.log)}"}
            return self.reply(
                302, headers | {"X-Xet-Hash": _etag(server.objects.get(found[1], b""))}
            )
        if found := re.fullmatch(r"api/(?:dataset|model)s/owner/name(?:/revision/(.*))?", path):
            info = {"id": "owner/name", "sha": found[1] or server.main}
            return self.reply(200, body=json.dumps(info).encode())
        prefix = re.sub(r"api/\w+/owner/name/tree/", "", path) + "/"
        names, token = self.page(prefix, query.get("cursor", ""))
        if not names:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        items = [
            {"type": "file", "path": name.partition("/")[2], "size": len(data)}
            | {"xetHash" if "buckets/" in path else "oid": _etag(data)}
            for name, data in zip(names, map(server.objects.get, names), strict=True)
        ]
        more = {
            "Link": f'<{server.url}{urlsplit(self.path).path}?cursor={quote(token)}>; rel="next"'
        }
        self.reply(200, more if token else {}, json.dumps(items).encode())
