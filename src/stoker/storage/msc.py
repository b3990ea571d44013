"""`msc://PROFILE/PATH`, the URLs of NVIDIA's Multi-Storage Client, which Energon uses.

The client's library is used only to read the user's profiles. The data is then read like any other
path or URL.
"""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.errors import OptionError, require, unknown_message

_PREFIX = "msc://"
_LOCAL_PROFILES = ("default", "__filesystem__")
_SCHEMES = {"s3": "s3", "s8k": "s3", "gcs_s3": "s3", "ais_s3": "s3", "gcs": "gs"}
_S3_KEYS = {"access_key": "key", "secret_key": "secret", "session_token": "session_token"}
# The caller's options that are passed on. The others may hold credentials, which must not be sent
# to a profile's endpoint.
_CALLER_OPTIONS = ("timeout", "retries")


def is_msc(path: str) -> bool:
    return path.startswith(_PREFIX)


def resolve_profiles(
    paths: Sequence[str], options: Mapping[str, Any] | None
) -> tuple[Sequence[str], Mapping[str, Any] | None]:
    """Returns the paths or URLs that `msc://` URLs stand for, and their storage options."""
    if not any(map(is_msc, paths)):
        return paths, options
    parts = [path.removeprefix(_PREFIX).partition("/") for path in paths if is_msc(path)]
    name = parts[0][0]
    if len(parts) < len(paths) or any(other_name != name for other_name, _, _ in parts):
        raise OptionError(
            f"{_PREFIX}{name}/ cannot be listed with other profiles or paths. Open them separately."
        )
    root, settings = _read_profile(name)
    passed_on = {key: value for key, value in (options or {}).items() if key in _CALLER_OPTIONS}
    return [posixpath.join(root, path.lstrip("/")) for _, _, path in parts], settings | passed_on


def _read_profile(name: str) -> tuple[str, dict[str, Any]]:
    """Returns the folder or URL at the root of a profile, and its storage options."""
    library = require("multistorageclient", "msc")
    try:
        configs = [
            library.StorageClientConfig.read_msc_config(),
            library.rclone.read_rclone_config(),
        ]
        profiles = {
            key: value
            for config, _ in configs
            for key, value in (config or {}).get("profiles", {}).items()
        }
        profile = library.utils.expand_env_vars(profiles.get(name))
    except (ValueError, RuntimeError) as error:
        # The library's message is left out, because it can quote keys from the file.
        raise OptionError(
            f"The Multi-Storage Client cannot read the settings of the profile {name!r} "
            f"({type(error).__name__}). Check them with `msc config validate`."
        ) from None
    if profile is None:
        if name in _LOCAL_PROFILES:
            return "/", {}
        raise OptionError(unknown_message("Multi-Storage Client profile", name, profiles))
    provider, credentials = profile.get("storage_provider", {}), profile.get("credentials_provider")
    kind, settings = provider.get("type"), provider.get("options", {})
    if (
        kind not in ("file", *_SCHEMES)
        or "metadata_provider" in profile
        or (credentials and credentials["type"] != "S3Credentials")
    ):
        raise OptionError(
            f"The Multi-Storage Client profile {name!r} is not supported: only folders, Google "
            "Cloud Storage and S3 services are, with no manifest, and with static or default "
            "credentials. Use the data's own URL, with storage_options."
        )
    base = settings.get("base_path", "")
    if kind == "file":
        return base or "/", {}
    keys = credentials["options"] if credentials else {}
    options = {option: keys[msc_key] for msc_key, option in _S3_KEYS.items() if keys.get(msc_key)}
    options |= {key: settings[key] for key in ("endpoint_url", "region_name") if settings.get(key)}
    if settings.get("profile_name"):
        options["profile"] = settings["profile_name"]
    if _SCHEMES[kind] == "s3" and kind != "s3" and "endpoint_url" not in options:
        raise OptionError(f"The Multi-Storage Client profile {name!r} needs an endpoint_url.")
    return f"{_SCHEMES[kind]}://{base.strip('/')}", options
