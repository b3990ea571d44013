"""The same local S3 server as for the reference page on remote storage."""

from pages import ROOT, own_setting

setting = own_setting(ROOT / "docs" / "reference" / "remote.md")
