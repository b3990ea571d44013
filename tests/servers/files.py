"""A web server for the files of a folder, which starts faster than the S3 server."""

import os
import re
import time

from servers.proxy import Handler, Loopback


class FileServer(Loopback):
    """Serves ranges of files after `latency` seconds. `sent` lists the size of each body."""

    def __init__(self, folder, latency=0.0):
        super().__init__(_RangeHandler)
        self.folder, self.latency, self.sent = folder, latency, []


class _RangeHandler(Handler):
    def do_GET(self):
        time.sleep(self.server.latency)
        path = self.server.folder / os.path.basename(self.path)
        if not path.is_file():
            return self.start(404, {}, 0)
        start, stop = 0, (size := path.stat().st_size)
        headers = {"ETag": '"1"', "Accept-Ranges": "bytes"}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            start, stop = int(asked[1]), min(int(asked[2]) + 1, size)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self.start(206 if asked else 200, headers, stop - start)
        if self.command == "GET" and stop > start:
            self.server.sent.append(stop - start)
            with path.open("rb") as file:
                self.connection.sendfile(file, start, stop - start)

    do_HEAD = do_GET
