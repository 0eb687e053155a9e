"""Opens the file system behind a URL, through fsspec."""

import functools
import os
import re
from typing import Any

_URL = re.compile(r"(\w+::)*[A-Za-z][A-Za-z0-9+.-]*://")
_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def open_url(url: str) -> tuple[Any, str]:
    """An fsspec file system, and the URL's path in it. Raises ValueError with the remedy if it has no driver.

    The file system's own errors are of any type, not only OSError.
    """
    protocols = [link.partition("://")[0] for link in url.split("::") if "://" in link]
    drivers = [_DRIVERS[protocol] for protocol in protocols if protocol in _DRIVERS]
    try:
        import fsspec

        options = {protocol: _options(fsspec.get_filesystem_class(protocol)) for protocol in protocols}
        system, path = fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        packages = " ".join(drivers or [_missing_package(error)])
        raise ValueError(f"{protocols[-1]}:// needs a driver ({error}). Run `pip install {packages}`") from error
    return system, path


def _missing_package(error: ImportError) -> str:
    """fsspec wraps the failed import of a driver in an error of its own."""
    return (getattr(error.__cause__, "name", None) or error.name or "fsspec").partition(".")[0]


def _options(driver: Any) -> dict[str, Any]:
    if not driver.async_impl:
        return {}
    return {"loop": _loop_of(os.getpid()), "skip_instance_cache": True, "use_listings_cache": False}


@functools.cache
def _loop_of(_process_id: int) -> Any:
    from .loop import start_loop  # Importing asyncio takes tens of milliseconds.

    return start_loop()
