"""URLs: the file system behind one, through fsspec, and the secrets in one, which nothing may show."""

import functools
import os
import re
import urllib.parse
from typing import Any

_URL = re.compile(r"(\w+::)*[A-Za-z][A-Za-z0-9+.-]*://")
_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}

# A Path drops one of a URL's slashes, so one is enough. A name without a password, such as `sftp://me@host` or
# `abfs://container@account`, is no secret, except in HTTP, where it is a token.
_CREDENTIALS = re.compile(
    r"""
    (?P<start> :/{1,2} ) (?P<user> [^/:?\#\[]* ) : (?! \d+ (?: [/?\#] | $ ) )  # What follows the colon is no port.
    (?P<password> [^/]* | (?: (?! :// ) [^@] )* (?: @ [^/]* )? ) @
    """,
    re.VERBOSE | re.DOTALL,
)
_HTTP_TOKEN = re.compile(r"(?P<start>https?:/{1,2})(?P<token>[^/?#]+)@", re.IGNORECASE)
_QUERY = re.compile(r"(?:\?|#(?=\w*token=))(?P<query>.+?)(?=::\w+(?:::|:/)|\Z)", re.DOTALL)
_PUNCTUATION = "'\"`)]>,.:;"
_UNPARSABLE = re.compile(r"[/?#\[\]]|::")
_SHORTEST_PASSWORD, _SHORTEST_TOKEN = 4, 8  # Outside a URL, a shorter one cannot be told from a word or a number.

_known_secrets: set[str] = set()  # Those of the URLs that this process has opened.


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def public_location(location: str) -> str:
    """A folder or a URL as anyone may see it: without credentials, and without a query, which may hold a signature."""
    if ":/" not in location or location.startswith(("/", "file:", "local:")):
        return location
    return _stripped(location)


def without_secrets(text: str) -> str:
    """Any text, such as an exception's message, without the credentials and queries of the URLs in it.

    A driver may also quote a password or token by itself. That becomes `***` if it is from a URL that was opened.
    """
    for secret in sorted(_known_secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return re.sub(r"\S+", _public_word, text)


def _public_word(match: re.Match[str]) -> str:
    word = match[0].rstrip(_PUNCTUATION)
    punctuation = match[0].removeprefix(word)
    _, _, query = word.partition("?")
    is_path_with_query = "/" in word and "=" in query  # HTTP clients quote just the path.
    if ":/" in word or is_path_with_query:
        word = _stripped(word)
    return word + punctuation


def _stripped(url: str) -> str:
    url = _CREDENTIALS.sub(r"\g<start>", url)
    url = _HTTP_TOKEN.sub(r"\g<start>", url)
    return _QUERY.sub("", url)


def _remember_secrets(url: str) -> None:
    bare = _CREDENTIALS.sub(r"\g<start>", url)
    passwords = [match["password"] for match in _CREDENTIALS.finditer(url)]
    tokens = [match["token"] for match in _HTTP_TOKEN.finditer(bare)]
    tokens += [pair.split("=", 1)[-1] for match in _QUERY.finditer(bare) for pair in match["query"].split("&")]
    secrets = [password for password in passwords if len(password) >= _SHORTEST_PASSWORD]
    secrets += [token for token in tokens if len(token) >= _SHORTEST_TOKEN]
    for secret in secrets:
        decoded = urllib.parse.unquote(secret)
        escaped = repr(secret)[1:-1]
        _known_secrets.update((secret, escaped, decoded, urllib.parse.quote(decoded, safe="")))


def open_url(url: str) -> tuple[Any, str]:
    """An fsspec file system, and the URL's path in it. Raises ValueError with the remedy if it has no driver.

    The file system's own errors are of any type, not only OSError, and may quote the URL's secrets.
    """
    _remember_secrets(url)
    # A parser would cut the password there, and take its pieces for a port, a host or a path, which errors quote.
    if any(_UNPARSABLE.search(match["password"]) for match in _CREDENTIALS.finditer(url)):
        raise ValueError(
            "a password in a URL cannot hold /, ?, #, a square bracket or two colons: leave it out, and give it "
            "through the driver's variables or fsspec's configuration"
        )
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
    module = getattr(error.__cause__, "name", None) or error.name or "fsspec"
    package, _, _ = module.partition(".")
    return package


def _options(driver: Any) -> dict[str, Any]:
    if not driver.async_impl:
        return {}
    return {"loop": _loop_of(os.getpid()), "skip_instance_cache": True, "use_listings_cache": False}


@functools.cache
def _loop_of(_process_id: int) -> Any:
    from .loop import start_loop  # Importing asyncio takes tens of milliseconds.

    return start_loop()
