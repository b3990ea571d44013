"""The same local S3 server as for the reference page on remote storage."""

from pages import ROOT, find_set_up

set_up = find_set_up(ROOT / "docs" / "reference" / "remote.md")
