"""The URLs of the Hugging Face Hub: `hf://datasets/OWNER/NAME@REVISION/PATH`."""

import re
from typing import NamedTuple

from stoker.errors import OptionError

KINDS = ("datasets", "models", "spaces", "kernels", "buckets")
_URL = re.compile(
    rf"(?P<root>hf://(?:(?P<kind>{'|'.join(KINDS)})/)?+(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?)/?(?P<path>.*)"
)
_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class HubUrl(NamedTuple):
    root: str  # The URL of the repository, as it was written.
    kind: str
    repo: str
    revision: str
    path: str

    @classmethod
    def parse(cls, url: str) -> "HubUrl":
        if not (match := _URL.fullmatch(url)):
            raise OptionError(f"{url} names no repository. Write hf://datasets/OWNER/NAME/PATH.")
        kind, revision = match["kind"] or "models", match["revision"] or ""
        return cls(match["root"], kind, match["repo"], revision, match["path"])

    def at(self, revision: str, path: str) -> str:
        """Returns the URL of a path in this repository at a given revision."""
        return f"{self.root.partition('@')[0]}@{revision}/{path}"


def is_pinned(address: str) -> bool:
    """Whether an address names a commit, or the content of a file in one of the Hub's buckets."""
    return address.startswith("hf:") and bool(_HASH.fullmatch(HubUrl.parse(address).revision))


def folder_of(url: str) -> str:
    """Returns the folder that holds a path, or the repository if the URL has no path."""
    parts = HubUrl.parse(url)
    return f"{parts.root}/{parts.path.rpartition('/')[0]}"
