"""Turns the folders that the user allows, with `media_root` or in templates, into a resolver."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from stoker.errors import OptionError, check_choice
from stoker.storage.locate import absolute, is_url, locate
from stoker.storage.msc import resolve_profiles
from stoker.storage.references import PathResolver
from stoker.storage.remote.listing import SCHEMES, Lister, refuse_secrets, without_secrets

Options = Mapping[str, Any] | None


def media_resolver(media_root: Any, storage_options: Options) -> PathResolver | None:
    """Returns a resolver for `media_root`: a folder, a dict of folders that moved, or a list."""
    if media_root is None:
        return None
    resolver = PathResolver()
    for entry in media_root if isinstance(media_root, list | tuple) else [media_root]:
        for old, new in entry.items() if isinstance(entry, Mapping) else [(None, entry)]:
            resolver, folder = _reaching(resolver, _text(new), storage_options)
            if not is_url(folder) and not os.path.isdir(folder) and not _is_in(resolver, folder):
                raise OptionError(f"media_root={new!r} is not a folder, an archive or a URL.")
            if old is None:
                resolver = resolver.within(folder)
            else:
                start = _text(old).removeprefix("file://").replace("\\", "/").rstrip("/") + "/"
                # The longest start is tried first.
                moved = sorted([*resolver.moved, (start, folder)], key=lambda pair: -len(pair[0]))
                resolver = replace(resolver, moved=(*moved,), allowed=(*resolver.allowed, folder))
    return resolver


def allowing(
    resolver: PathResolver, start: str, bases: Iterable[str], storage_options: Options
) -> PathResolver:
    """Also allows the folder that `start` names, which is absolute or relative to `bases`."""
    if is_url(start) or start.startswith("/"):
        if start != without_secrets(start):
            raise OptionError("A template in files= takes no login. Put that part in media_root=.")
        resolver, folder = _reaching(resolver, start, storage_options)
        return replace(resolver, allowed=(*resolver.allowed, folder))
    folders = []
    for base in bases:
        origin = "/".join(base.split("/", 3)[:3]) if is_url(base) else ""
        folders.append(origin + os.path.normpath(base[len(origin) :] + start).rstrip("/") + "/")
    return replace(resolver, allowed=(*resolver.allowed, *dict.fromkeys(folders)))


def _text(folder: Any) -> str:
    if not isinstance(folder, str | os.PathLike) or not os.fsdecode(folder):
        raise OptionError(
            f"media_root takes a folder, a URL, a list of those or a dict from old folders to new "
            f"ones, not {folder!r}."
        )
    return os.fsdecode(folder)


def _is_in(resolver: PathResolver, folder: str) -> bool:
    return any(folder.startswith(archive.members.root) for archive in resolver.archives)


def _reaching(resolver: PathResolver, name: str, options: Options) -> tuple[PathResolver, str]:
    """Returns a resolver that can read the files under a folder, and the folder's full name."""
    (name,), options = resolve_profiles([name], options)
    folder = os.path.join(absolute(name), "")
    if (end := folder.lower().find(".zip/")) >= 0 and not os.path.isdir(folder[: end + 4]):
        files = locate([folder[: end + 4]], options)
        return resolver.reaching(files.store), without_secrets(folder)
    if not is_url(folder):
        return resolver, folder
    check_choice("URL scheme", folder.partition(":")[0], SCHEMES)
    if not folder.split("/")[2] or "?" in folder:
        raise OptionError("A folder's URL needs a host or a bucket, and takes no query.")
    if not folder.startswith("http"):
        refuse_secrets(folder)
    store, public = Lister(options).store, without_secrets(folder)
    if public != folder:
        store.roots[public] = folder
    return resolver.reaching(store), public
