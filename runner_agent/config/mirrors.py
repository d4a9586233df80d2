"""The package mirrors that this machine has set up for pip and conda."""

import configparser
import os
import sys
from contextlib import suppress
from pathlib import Path

from runner_agent.config.settings import Settings

_FOR_UV = {"index-url": "UV_INDEX_URL", "cert": "SSL_CERT_FILE", "trusted-host": "UV_INSECURE_HOST"}


def conda_channel(settings: Settings) -> str:
    """A URL, or a name that conda's own default resolves."""
    import yaml

    channel = settings.conda_channel
    for path in (os.environ.get("CONDARC", ""), "~/.condarc", "/etc/conda/.condarc"):
        with suppress(OSError, yaml.YAMLError, AttributeError):
            condarc = yaml.safe_load(Path(path).expanduser().read_bytes())
            mirror = (condarc.get("custom_channels") or {}).get(channel) or condarc.get("channel_alias")
            if mirror and "://" not in channel:
                return f"{os.path.expandvars(mirror).rstrip('/')}/{channel}"
    return channel


def pip_indexes() -> dict[str, str]:
    indexes, configured = {}, pip_settings()
    for key in ("index-url", "extra-index-url"):
        name = key.upper().replace("-", "_")
        found = (os.environ.get(f"UV_{name}"), os.environ.get(f"PIP_{name}"), configured.get(key))
        if value := next(filter(None, found), ""):
            indexes[f"PIP_{name}"] = " ".join(value.split())
    return indexes


def pip_mirror_for_uv() -> dict[str, str]:
    """Unless uv has settings of its own. Extra indexes are left out: uv would put them first."""
    own = (os.environ.get("UV_CONFIG_FILE", ""), f"{_config_home()}/uv/uv.toml", "/etc/uv/uv.toml")
    if any(map(os.path.isfile, own)) or "index-url" not in (configured := pip_settings()):
        return {}
    return {name: " ".join(configured[key].split()) for key, name in _FOR_UV.items() if key in configured}


def pip_settings() -> dict[str, str]:
    if (named := os.environ.get("PIP_CONFIG_FILE", "")) == os.devnull:
        return {}
    files = ["/etc/pip.conf", os.path.expanduser("~/.pip/pip.conf"), f"{_config_home()}/pip/pip.conf"]
    config = configparser.RawConfigParser(strict=False)
    try:
        config.read([*files, f"{sys.prefix}/pip.conf", named])
    except (configparser.Error, UnicodeError):
        return {}
    sections = (config[section] for section in ("global", "install") if section in config)
    return {key.replace("_", "-"): value for section in sections for key, value in section.items()}


def _config_home() -> str:
    return os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
