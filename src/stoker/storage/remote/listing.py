"""Lists the objects that URLs and patterns name, in the same order as local files."""

import difflib
import os
import pickle
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from stoker.errors import OptionError, SourceNotFoundError, StorageError, check_choice
from stoker.storage.files import common_prefix, is_hidden
from stoker.storage.remote import connection, hub_urls
from stoker.storage.remote.protocol import AccessDenied, RemoteObject, stamp_of
from stoker.storage.remote.store import RemoteStore

SCHEMES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "http", "https", "hf")
_WILDCARD = re.compile(r"[*?[]")
# In a bucket's URL "?" is a wildcard, so a signed query is recognised by its parameter names.
_SIGNED = re.compile(r"[?&][\w-]*(sig|signature|token|credential|key|secret)=", re.IGNORECASE)
# For more names than this, a listing is faster, because one request lists a thousand objects.
_MAX_LOOKUPS = 64
_LOOKUPS_PER_CALL = 1024
_HUB_KINDS = tuple(f"{kind}/" for kind in hub_urls.KINDS)


class Lister:
    """Lists and uploads objects with one set of storage options. `store` reads what it lists."""

    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        if not isinstance(storage_options, Mapping | None):
            raise OptionError("storage_options must be a dict.")
        self._first_address: dict[str, str] = {}
        self.store = RemoteStore(pickle.dumps(dict(storage_options or {})))
        self.found_folder = False
        self._call("set_environment", dict(os.environ))

    def _call(self, name: str, *arguments: Any) -> Any:
        return connection.call(name, self.store.options, *arguments)

    def objects(self, names: Sequence[str], include_hidden: bool) -> Iterator[tuple[str, int, int]]:
        """Yields the URL, size and stamp of each object that these URLs, folders and globs name.

        With `include_hidden`, a folder that is named without wildcards yields its hidden files too.
        """
        for (scheme, _), group in groupby(names, _scheme_and_bucket):
            check_choice("URL scheme", scheme, SCHEMES)
            if is_web := scheme.startswith("http"):
                targets: Iterable[RemoteObject] = self._find_on_web([*group])
            else:
                targets = self._find_in_bucket([*group], include_hidden)
            if scheme in ("gs", "gcs"):
                targets = self._with_served_sizes([*targets])
            for target in targets:
                if is_web or scheme == "hf":
                    self.store.addresses[target.url] = target.address
                    self.store.roots.setdefault(*_url_and_address_roots(target))
                yield target[:3]

    def starting_with(self, start: str) -> list[str]:
        """Returns the URLs of the objects in a bucket that begin with this literal text."""
        listed = _without_folder_markers(self._list_prefixes([start]))
        return [target.url for target in listed if target.url.startswith(start)]

    def look_up(self, urls: Sequence[str], addresses: Sequence[str]) -> list[RemoteObject | None]:
        """Returns the object at each exact URL, or None if it is missing or may not be read."""
        found: dict[str, RemoteObject | AccessDenied | None] = {}
        pairs = sorted({*zip(urls, addresses, strict=True)})
        for (scheme, _), group in groupby(pairs, lambda pair: _scheme_and_bucket(pair[0])):
            names, places = zip(*group, strict=True)
            is_web = scheme.startswith("http")
            targets = self._stat(names, places) if is_web else self._look_up(names)
            found.update(zip(places, targets, strict=True))
        return [t if isinstance(t := found[place], RemoteObject) else None for place in addresses]

    def put(self, url: str, path: Path) -> None:
        self._call("put", url, str(path))

    def _find_on_web(self, addresses: Sequence[str]) -> Iterator[RemoteObject]:
        urls = [*map(without_secrets, addresses)]
        for url, target in zip(urls, self._stat(urls, addresses), strict=True):
            if target is None:
                raise SourceNotFoundError(
                    f"No file is at {url}. A web server cannot be listed, so name each file."
                )
            if isinstance(target, AccessDenied):
                raise target
            # Addresses that differ only in their login or query need distinct URLs.
            if self._first_address.setdefault(url, target.address) != target.address:
                target = target._replace(url=f"{url}#{stamp_of(target.address) % 2**64:x}")
            yield target

    def _stat(
        self, urls: Sequence[str], addresses: Sequence[str]
    ) -> Iterator[RemoteObject | AccessDenied | None]:
        objects = [*zip(urls, addresses, strict=True)]
        for start in range(0, len(objects), _LOOKUPS_PER_CALL):
            yield from self._call("stat", objects[start : start + _LOOKUPS_PER_CALL])

    def _with_served_sizes(self, listed: list[RemoteObject]) -> list[RemoteObject]:
        """Corrects the sizes of gzip-encoded objects, for which Google lists the compressed size.

        Google serves such an object expanded. Its tools choose the files to encode by suffix, so
        one file of each suffix is checked, and the others only if that one is encoded.
        """

        def stat_by_url(targets: Sequence[RemoteObject]) -> dict[str, RemoteObject]:
            urls = [target.url for target in targets]
            return {t.url: t for t in self._stat(urls, urls) if isinstance(t, RemoteObject)}

        by_suffix: dict[str, list[RemoteObject]] = {}
        for target in listed:
            if target.size:
                by_suffix.setdefault(os.path.splitext(target.url)[1], []).append(target)
        groups = sorted(by_suffix.values(), key=len, reverse=True)[:_MAX_LOOKUPS]
        served_by_url = stat_by_url([group[0] for group in groups])
        for first, *others in groups:
            if served_by_url.get(first.url, first).size != first.size:
                served_by_url |= stat_by_url(others)
        return [served_by_url.get(target.url, target) for target in listed]

    def _find_in_bucket(self, names: Sequence[str], include_hidden: bool) -> Iterator[RemoteObject]:
        for name in names:
            refuse_secrets(name)
        looked_up = self._look_up([name for name in names if _is_object_name(name)])
        for name in names:
            target = next(looked_up) if _is_object_name(name) else None
            # An empty object may stand for a folder, so it is accepted only if nothing is under it.
            if isinstance(target, RemoteObject) and target.size:
                yield target
                continue
            try:
                matches = self._matching(name, include_hidden)
            except AccessDenied as error:
                if target is None or not error.lacks_permission:
                    raise
                matches = []
            if matches:
                yield from matches
            elif isinstance(target, RemoteObject):
                yield target
            elif target is not None:
                raise AccessDenied(f"{target} A missing object can give this answer too.")
            else:
                raise SourceNotFoundError(f"No object matches {name}.{self._suggestion(name)}")

    def _look_up(self, names: Sequence[str]) -> Iterator[RemoteObject | AccessDenied | None]:
        """Looks up each name. Many names are found by one listing, if the user may list."""
        if names and (len(names) > _MAX_LOOKUPS or names[0].startswith("hf:")):
            try:
                return map({target.url: target for target in self._list_prefixes(names)}.get, names)
            except AccessDenied as error:
                if not error.lacks_permission:
                    raise
        return self._stat(names, names)

    def _list_prefixes(self, prefixes: Sequence[str]) -> Sequence[RemoteObject]:
        """Lists the objects whose URLs begin with any of the prefixes, and perhaps others."""
        if not prefixes:
            return []
        common, last = common_prefix(prefixes), max(prefixes)
        folder = (
            hub_urls.folder_of(common) if common.startswith("hf:") else common.rpartition("/")[0]
        )
        return self._call("list_folder", folder.rstrip("/") + "/", common, last)

    def _matching(self, name: str, include_hidden: bool) -> Sequence[RemoteObject]:
        """Returns the objects in a folder, or those that a pattern matches."""
        name = name.rstrip("/")
        if not (wildcard := _WILDCARD.search(name)):
            inside = _in_walk_order(self._list_prefixes([name + "/"]), name + "/", include_hidden)
            self.found_folder = bool(inside)
            return inside
        listed = _without_folder_markers(self._list_prefixes([name[: wildcard.start()]]))
        # A name that exists is taken literally, even with brackets in it.
        for parts, wildcards in ((name.split("/"), False), (name.split("/"), True)):
            paths = {path for t in listed if (path := _matching_path(t.url, parts, wildcards))}
            if paths:
                break
        urls, objects = [target.url for target in listed], []
        for path in sorted(paths):
            if urls[position := bisect_left(urls, path)] == path:
                objects.append(listed[position])
            # "0" is the character after "/", so this is everything under the folder.
            inside = listed[bisect_left(urls, path + "/") : bisect_left(urls, path + "0")]
            objects += _in_walk_order(inside, path + "/", include_hidden=False)
        return objects

    def _suggestion(self, name: str) -> str:
        """Returns a sentence that suggests a similar existing name, or an empty string."""
        start = _WILDCARD.split(name)[0].rstrip("/")
        folder, _, basename = start.rpartition("/")
        if folder.count("/") < 2:  # The name is that of a bucket.
            return ""
        try:
            siblings = self._list_prefixes([f"{folder}/{basename[:2]}"])
        except (StorageError, OptionError):
            return ""
        names = {t.url[len(folder) + 1 :].partition("/")[0] for t in siblings[:5000]} - {basename}
        similar = difflib.get_close_matches(name[len(folder) + 1 :], names, 1)
        return f" Did you mean {folder}/{similar[0]}?" if similar else ""


def without_secrets(url: str) -> str:
    """Returns a web address without its user, password and query, which may be credentials."""
    if not url.lower().startswith(("http://", "https://")):
        return url
    try:
        _ = (parts := urlsplit(url)).port
    except ValueError:
        # The usual cause is an unescaped character in a password, so the URL is not quoted.
        raise OptionError(
            "A web address has no valid host and port. In a password, write / as %2F, ? as %3F "
            "and # as %23."
        ) from None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def refuse_secrets(url: str) -> None:
    """Refuses a bucket URL with credentials, because messages and indexes quote it in full."""
    if ":" in _scheme_and_bucket(url)[1] or _SIGNED.search(url):
        raise OptionError("Pass credentials and endpoints in storage_options, not in the URL.")


def _scheme_and_bucket(url: str) -> tuple[str, str]:
    scheme, _, rest = url.partition("://")
    # On the Hub, the bucket is OWNER/NAME or KIND/OWNER/NAME.
    depth = 1 if scheme != "hf" else 3 if rest.startswith(_HUB_KINDS) else 2
    return scheme, "/".join(rest.split("/", depth)[:depth])


def _url_and_address_roots(target: RemoteObject) -> tuple[str, str | None]:
    """Returns the start of a web or Hub URL and of its address, for `RemoteStore.roots`."""
    if target.url.startswith("hf:"):
        root, pinned = hub_urls.HubUrl.parse(target.url).root, hub_urls.HubUrl.parse(target.address)
        return f"{root}/", f"{root if pinned.kind == 'buckets' else pinned.root}/"
    url, address = urlsplit(target.url), urlsplit(target.address)
    address_root = None if address.query else f"{address.scheme}://{address.netloc}/"
    return f"{url.scheme}://{url.netloc}/", address_root


def _is_object_name(url: str) -> bool:
    """Whether the URL can name one object, rather than a pattern or a folder."""
    return not (_WILDCARD.search(url) or url.endswith("/") or url.count("/") < 3)


def _without_folder_markers(listed: Sequence[RemoteObject]) -> list[RemoteObject]:
    """Sorts the objects, and drops the empty ones that some tools write for folders."""
    ordered = sorted(listed)
    urls = [target.url for target in ordered]
    # "0" is the character after "/", so equal positions mean that nothing is under the object.
    return [
        target
        for target in ordered
        if target.size or bisect_left(urls, target.url + "/") == bisect_left(urls, target.url + "0")
    ]


def _in_walk_order(
    listed: Sequence[RemoteObject], folder: str, include_hidden: bool
) -> list[RemoteObject]:
    """Orders objects as `local.walk` does: a folder's files by name, then its sub-folders."""

    def sort_key(target: RemoteObject) -> tuple[list[str], str]:
        *folders, name = target.url[len(folder) :].split("/")
        return folders, name

    def is_included(url: str) -> bool:
        name = url[len(folder) - 1 :]
        ignored = "/.git/" in name if include_hidden else is_hidden(name)
        return url.startswith(folder) and not ignored

    return sorted((t for t in _without_folder_markers(listed) if is_included(t.url)), key=sort_key)


def _matching_path(url: str, pattern: list[str], wildcards: bool) -> str | None:
    """Returns the URL, or the folder above it, that the pattern matches as in `glob`."""
    parts = url.split("/")
    if wildcards and "**" in pattern:
        return url if _matches(parts, pattern) else None
    head = parts[: len(pattern)]
    return "/".join(head) if (_matches(head, pattern) if wildcards else head == pattern) else None


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Whether the parts of a path match those of a glob pattern, which may include `**`."""
    reached = {0}  # The numbers of parts that the pattern so far can match.
    for piece in pattern:
        if piece == "**":
            for position in range(min(reached), len(parts)):
                if position in reached and not parts[position].startswith("."):
                    reached.add(position + 1)
            continue
        reached = {
            position + 1
            for position in reached
            if position < len(parts)
            and (piece.startswith(".") or not parts[position].startswith("."))
            and fnmatchcase(parts[position], piece)
        }
        if not reached:
            return False
    return len(parts) in reached
