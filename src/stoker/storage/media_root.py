"""Turns the folders that the user allows, with `media_root` or in templates, into a resolver."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from stoker.errors import OptionError, check_choice
from stoker.storage.archives.members import top_folder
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
            resolver, folders = _reaching(resolver, _text(new), storage_options)
            if not folders:
                raise OptionError(f"media_root={new!r} is not a folder, a zip archive or a URL.")
            if old is None:
                resolver = resolver.within(*folders)
                continue
            start = _text(old).removeprefix("file://").replace("\\", "/").rstrip("/") + "/"
            # The longest start is tried first.
            moved = sorted([*resolver.moved, (start, folders[0])], key=lambda pair: -len(pair[0]))
            resolver = replace(resolver, moved=(*moved,), allowed=(*resolver.allowed, folders[0]))
    return resolver


def allowing(
    resolver: PathResolver, start: str, bases: Iterable[str], storage_options: Options
) -> PathResolver:
    """Also allows the folder that `start` names, which is absolute or relative to `bases`."""
    if is_url(start) or start.startswith("/"):
        if start != without_secrets(start):
            raise OptionError("A template in files= takes no login. Put that part in media_root=.")
        names = [start]
    else:
        names = [_joined(base, start) for base in bases]
    for name in names:
        if is_url(name) and not is_url(start):  # The store of its base reads it.
            folders = [name]
        else:
            resolver, folders = _reaching(resolver, name, storage_options)
        # A folder inside the dataset is allowed already, and could be a link that came with it.
        if name == start or ".." in start.split("/"):
            resolver = replace(resolver, allowed=(*resolver.allowed, *folders[:1]))
    return resolver


def _joined(base: str, relative: str) -> str:
    origin = "/".join(base.split("/", 3)[:3]) if is_url(base) else ""
    return origin + os.path.join(os.path.normpath(base[len(origin) :] + relative), "")


def _text(folder: Any) -> str:
    if not isinstance(folder, str | os.PathLike) or not os.fsdecode(folder):
        raise OptionError(
            f"media_root takes a folder, a URL, a list of those or a dict from old folders to new "
            f"ones, not {folder!r}."
        )
    return os.fsdecode(folder)


def _reaching(
    resolver: PathResolver, name: str, options: Options
) -> tuple[PathResolver, list[str]]:
    """Returns a resolver that can read the files under a folder, and the folder's full name.

    There is no name if a local folder does not exist, and a second one for the only folder in an
    archive.
    """
    (name,), options = resolve_profiles([name], options)
    folder = os.path.join(absolute(name), "")
    public = without_secrets(folder)
    if any(public.startswith(store.members.root) for store in resolver.archives):
        return resolver, [public]
    end = folder.lower().find(".zip/") + len(".zip")
    if end >= len(".zip") and (is_url(folder) or os.path.isfile(folder[:end])):
        members = locate([folder[:end]], options)
        inner = [top_folder(members).root] if public == members.root else []
        return resolver.reaching(members.store), [*dict.fromkeys([public, *inner])]
    if not is_url(folder):
        return resolver, [folder] * os.path.isdir(folder)
    check_choice("URL scheme", folder.partition(":")[0], SCHEMES)
    if not folder.split("/")[2] or "?" in folder:
        raise OptionError("A folder's URL needs a host or a bucket, and takes no query.")
    if not folder.startswith("http"):
        refuse_secrets(folder)
    store = Lister(options).store
    if public != folder:
        store.roots[public] = folder
    return resolver.reaching(store), [public]
