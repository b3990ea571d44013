"""The Hugging Face Hub: `hf://datasets/OWNER/NAME@REVISION/PATH`.

A listing pins each file to a commit, so a push to the repository does not disturb a run.
"""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from stoker.errors import OptionError, StorageError, require, unknown
from stoker.storage.remote.terms import Target, stamp_of

_URL = re.compile(
    r"(?P<root>hf://(?:(?P<type>dataset|space)s/)?(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?)/?(?P<path>.*)"
)


def _parse(url: str) -> re.Match[str]:
    if not (found := _URL.fullmatch(url)):
        raise OptionError(f"{url} names no repository. Write hf://datasets/OWNER/NAME/PATH.")
    return found


def _api(options: Mapping[str, Any]) -> Any:
    for name in options.keys() - {"endpoint", "token"}:
        raise OptionError(unknown("hf:// storage option", name, ["endpoint", "token"]))
    return require("huggingface_hub", "hub").HfApi(**options)


def headers(options: Mapping[str, Any]) -> dict[str, str]:
    return require("huggingface_hub.utils", "hub").build_hf_headers(token=options.get("token"))


def download_url(address: str, options: Mapping[str, Any]) -> str:
    parts = _parse(address)
    return require("huggingface_hub", "hub").hf_hub_url(
        parts["repo"],
        parts["path"],
        repo_type=parts["type"],
        revision=parts["revision"],
        endpoint=options.get("endpoint"),
    )


def list_folder(url: str, options: Mapping[str, Any], timeout: float) -> list[Target]:
    """Every file under a folder. This blocks."""
    parts, api = _parse(url), _api(options)
    errors = require("huggingface_hub.errors", "hub")
    repo = {"repo_id": parts["repo"], "repo_type": parts["type"]}
    revision = parts["revision"] and unquote(parts["revision"])
    try:
        commit = api.repo_info(**repo, revision=revision, expand=["sha"], timeout=timeout).sha
        folder = parts["path"].strip("/") or None
        found = list(
            api.list_repo_tree(**repo, path_in_repo=folder, revision=commit, recursive=True)
        )
    except (errors.EntryNotFoundError, errors.RevisionNotFoundError):
        return []
    except errors.RepositoryNotFoundError:
        raise StorageError(
            f"{parts['root']} does not exist, or is private or gated. Check the name, and set "
            "HF_TOKEN or log in."
        ) from None
    pinned = f"{parts['root'].partition('@')[0]}@{quote(commit)}"
    return [
        Target(f"{parts['root']}/{f.path}", f.size, stamp_of(f.blob_id), f"{pinned}/{f.path}")
        for f in found
        if hasattr(f, "blob_id")
    ]


def folder_of(url: str) -> str:
    """The folder that holds a path, or the repository if the URL names nothing in it."""
    parts = _parse(url)
    return f"{parts['root']}/{parts['path'].rpartition('/')[0]}"
