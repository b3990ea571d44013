"""From URLs, with patterns in them, to objects, in the order that the same local files have."""

import difflib
import os
import pickle
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from stoker.errors import OptionError, SourceNotFoundError, StorageError, check_choice
from stoker.storage.files import is_hidden
from stoker.storage.remote import connection, hub_urls
from stoker.storage.remote.protocol import AccessDenied, Target, stamp_of
from stoker.storage.remote.store import RemoteStore

SCHEMES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "http", "https", "hf")
_WILDCARD = re.compile(r"[*?[]")
# In a bucket's URL "?" is a wildcard, so a query is known by what it holds.
_SIGNED = re.compile(r"[?&][\w-]*(sig|signature|token|credential|key|secret)=", re.IGNORECASE)
# More names than this are looked up in a listing, which holds a thousand to a request.
_MOST_LOOKUPS = 64
_LOOKUPS_A_CALL = 1024
_HUB_KINDS = tuple(f"{kind}/" for kind in hub_urls.KINDS)


class Lister:
    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        if not isinstance(storage_options, Mapping | None):
            raise OptionError("storage_options must be a dict.")
        self._first_address: dict[str, str] = {}
        self.store = RemoteStore(pickle.dumps(dict(storage_options or {})))
        self.found_folder = False
        self._call("set_environment", dict(os.environ))

    def _call(self, name: str, *arguments: Any) -> Any:
        return connection.call(name, self.store.options, *arguments)

    def objects(self, names: Sequence[str], hidden: bool) -> Iterator[tuple[str, int, int]]:
        """URL, size and stamp of what these objects, folders and globs name.

        `hidden` says whether a folder that is named outright gives its hidden files too.
        """
        for (scheme, _), group in groupby(names, _service):
            check_choice("URL scheme", scheme, SCHEMES)
            web, alike = scheme.startswith("http"), [*group]
            targets = self._on_web(alike) if web else self._in_bucket(alike, hidden)
            for target in self._as_served([*targets]) if scheme in ("gs", "gcs") else targets:
                if web or scheme == "hf":
                    self.store.addresses[target.url] = target.address
                    self.store.roots.setdefault(*_root(target))
                yield target[:3]

    def starting_with(self, start: str) -> list[str]:
        """The URLs of the objects in a bucket that begin with this text, taken as it is."""
        return [t.url for t in _without_markers(self._between([start])) if t.url.startswith(start)]

    def put(self, url: str, path: Path) -> None:
        self._call("put", url, str(path))

    def _on_web(self, addresses: Sequence[str]) -> Iterator[Target]:
        urls = [*map(without_secrets, addresses)]
        for url, target in zip(urls, self._stat(urls, addresses), strict=True):
            if target is None:
                raise SourceNotFoundError(
                    f"No file is at {url}. A web server cannot be listed, so name each file."
                )
            if isinstance(target, AccessDenied):
                raise target
            if self._first_address.setdefault(url, target.address) != target.address:
                target = target._replace(url=f"{url}#{stamp_of(target.address) % 2**64:x}")
            yield target

    def _stat(
        self, urls: Sequence[str], addresses: Sequence[str]
    ) -> Iterator[Target | AccessDenied | None]:
        places = [*zip(urls, addresses, strict=True)]
        for start in range(0, len(places), _LOOKUPS_A_CALL):
            yield from self._call("stat", places[start : start + _LOOKUPS_A_CALL])

    def _as_served(self, listed: list[Target]) -> list[Target]:
        """Google lists the stored size of a gzip-encoded object, and then serves it expanded.

        Its tools choose the files to encode by suffix, so one file of each suffix is looked at.
        """

        def served(targets: Sequence[Target]) -> dict[str, Target]:
            urls = [target.url for target in targets]
            return {t.url: t for t in self._stat(urls, urls) if isinstance(t, Target)}

        by_suffix: dict[str, list[Target]] = {}
        for target in listed:
            if target.size:
                by_suffix.setdefault(os.path.splitext(target.url)[1], []).append(target)
        groups = sorted(by_suffix.values(), key=len, reverse=True)[:_MOST_LOOKUPS]
        found = served([group[0] for group in groups])
        for first, *others in groups:
            if found.get(first.url, first).size != first.size:
                found |= served(others)
        return [found.get(target.url, target) for target in listed]

    def _in_bucket(self, names: Sequence[str], hidden: bool) -> Iterator[Target]:
        for name in names:
            refuse_secrets(name)
        looked_up = self._look_up([name for name in names if _is_plain(name)])
        for name in names:
            target = next(looked_up) if _is_plain(name) else None
            # A folder's marker is an empty object, and some services answer for folders too.
            if isinstance(target, Target) and target.size:
                yield target
                continue
            try:
                found = self._matching(name, hidden)
            except AccessDenied as denial:
                if target is None or not denial.lacks_permission:
                    raise
                found = []
            if found:
                yield from found
            elif isinstance(target, Target):
                yield target
            elif target is not None:
                raise AccessDenied(f"{target} A missing object can give this answer too.")
            else:
                raise SourceNotFoundError(f"No object matches {name}.{self._near_match(name)}")

    def _look_up(self, names: Sequence[str]) -> Iterator[Target | AccessDenied | None]:
        """What is at each name. Many are found in a listing, if the user may list."""
        if names and (len(names) > _MOST_LOOKUPS or names[0].startswith("hf:")):
            try:
                return map({target.url: target for target in self._between(names)}.get, names)
            except AccessDenied as denial:
                if not denial.lacks_permission:
                    raise
        return self._stat(names, names)

    def _between(self, starts: Sequence[str]) -> Sequence[Target]:
        """At least the objects whose URLs begin with any of these."""
        if not starts:
            return []
        common, last = os.path.commonprefix(starts), max(starts)  # noqa: RUF071
        folder = (
            hub_urls.folder_of(common) if common.startswith("hf:") else common.rpartition("/")[0]
        )
        return self._call("list_folder", folder.rstrip("/") + "/", common, last)

    def _matching(self, name: str, hidden: bool) -> Sequence[Target]:
        name = name.rstrip("/")
        if not (wild := _WILDCARD.search(name)):
            inside = _in_walk_order(self._between([name + "/"]), name + "/", hidden)
            self.found_folder = bool(inside)
            return inside
        listed = _without_markers(self._between([name[: wild.start()]]))
        # A name that exists is taken as it is, even with brackets in it.
        for parts, wildcards in ((name.split("/"), False), (name.split("/"), True)):
            heads = {head for t in listed if (head := _matched(t.url, parts, wildcards))}
            if heads:
                break
        urls, found = [target.url for target in listed], []
        for head in sorted(heads):
            if urls[at := bisect_left(urls, head)] == head:
                found.append(listed[at])
            inside = listed[bisect_left(urls, head + "/") : bisect_left(urls, head + "0")]
            found += _in_walk_order(inside, head + "/", hidden=False)
        return found

    def _near_match(self, name: str) -> str:
        start = _WILDCARD.split(name)[0].rstrip("/")
        folder, _, last = start.rpartition("/")
        try:
            beside = self._between([f"{folder}/{last[:2]}"]) if folder.count("/") > 1 else []
        except (StorageError, OptionError):
            return ""
        names = {t.url[len(folder) + 1 :].partition("/")[0] for t in beside[:5000]} - {last}
        near = difflib.get_close_matches(name[len(folder) + 1 :], names, 1)
        return f" Did you mean {folder}/{near[0]}?" if near else ""


def without_secrets(url: str) -> str:
    """A web address without the user, the password and the query, which can all be credentials."""
    if not url.lower().startswith(("http://", "https://")):
        return url
    try:
        _ = (parts := urlsplit(url)).port
    except ValueError:  # Most often a password that ends the host's name early, so is not quoted.
        raise OptionError(
            "A web address has no valid host and port. In a password, write / as %2F, ? as %3F "
            "and # as %23."
        ) from None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def refuse_secrets(url: str) -> None:
    """For a URL that messages and indexes will quote whole."""
    if ":" in _service(url)[1] or _SIGNED.search(url):
        raise OptionError("Pass credentials and endpoints in storage_options, not in the URL.")


def _service(url: str) -> tuple[str, str]:
    scheme, _, rest = url.partition("://")
    depth = 1 if scheme != "hf" else 3 if rest.startswith(_HUB_KINDS) else 2
    return scheme, "/".join(rest.split("/", depth)[:depth])


def _root(target: Target) -> tuple[str, str | None]:
    """The start of a URL on the web or the Hub, and what stands for it in addresses."""
    if target.url.startswith("hf:"):
        root, pinned = hub_urls.HubUrl.parse(target.url).root, hub_urls.HubUrl.parse(target.address)
        return f"{root}/", f"{root if pinned.kind == 'buckets' else pinned.root}/"
    url, address = urlsplit(target.url), urlsplit(target.address)
    start = None if address.query else f"{address.scheme}://{address.netloc}/"
    return f"{url.scheme}://{url.netloc}/", start


def _is_plain(url: str) -> bool:
    """Whether it can be the name of one object, and is no pattern or folder."""
    return not (_WILDCARD.search(url) or url.endswith("/") or url.count("/") < 3)


def _without_markers(listed: Sequence[Target]) -> list[Target]:
    """Sorted, and without the empty objects that some tools write for folders."""
    ordered = sorted(listed)
    urls = [target.url for target in ordered]
    return [
        target
        for target in ordered
        if target.size or bisect_left(urls, target.url + "/") == bisect_left(urls, target.url + "0")
    ]


def _in_walk_order(listed: Sequence[Target], folder: str, hidden: bool) -> list[Target]:
    """A folder's files by name, and then its sub-folders."""

    def place(target: Target) -> tuple[list[str], str]:
        *folders, name = target.url[len(folder) :].split("/")
        return folders, name

    def wanted(url: str) -> bool:
        name = url[len(folder) - 1 :]
        return url.startswith(folder) and not ("/.git/" in name if hidden else is_hidden(name))

    return sorted((t for t in _without_markers(listed) if wanted(t.url)), key=place)


def _matched(url: str, pattern: list[str], wildcards: bool) -> str | None:
    """The URL, or the folder above it, that the pattern matches by the rules of `glob`."""
    parts = url.split("/")
    if wildcards and "**" in pattern:
        return url if _matches(parts, pattern) else None
    head = parts[: len(pattern)]
    return "/".join(head) if (_matches(head, pattern) if wildcards else head == pattern) else None


def _matches(parts: list[str], pattern: list[str]) -> bool:
    reached = {0}  # How many parts the pattern so far can cover.
    for piece in pattern:
        if piece == "**":
            for at in range(min(reached), len(parts)):
                if at in reached and not parts[at].startswith("."):
                    reached.add(at + 1)
            continue
        reached = {
            at + 1
            for at in reached
            if at < len(parts)
            and (piece.startswith(".") or not parts[at].startswith("."))
            and fnmatchcase(parts[at], piece)
        }
        if not reached:
            return False
    return len(parts) in reached
