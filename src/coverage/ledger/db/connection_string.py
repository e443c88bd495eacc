"""Recognises and parses PostgreSQL connection strings. No message of this module quotes its input."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote

from ...errors import UsageError

_URL_SCHEMES = ("postgresql://", "postgres://")
_PASSWORD_KEYWORD = re.compile(r"(password|pwd)\s*=", re.IGNORECASE)
_URL_LIKE = re.compile(r"://|^\W*(jdbc:)?postgres[\w+]*:|^[^/:]*:.*@", re.IGNORECASE)
_KEYWORD_PAIR = re.compile(r"([^\s=]+)\s*=\s*('(?:[^'\\]|\\.)*'|(?:[^\s\\]|\\.)*)", re.DOTALL)
_URL_PARTS = re.compile(r"(?P<scheme>\w+://)(?P<userinfo>[^@/]*@)?(?P<address>[^?]*)\??(?P<query>.*)", re.DOTALL)
_MAX_IDENTIFIER_BYTES = 63
_INVALID_URL = "--ledger is no valid PostgreSQL URL. Percent-encode any special character in it, such as / or @."
_INVALID_KEYWORDS = (
    "--ledger is no valid PostgreSQL connection string. Write libpq's keyword=value pairs with spaces between them, "
    "and single-quote a value that is empty or has a space. Start the path of a SQLite file with ./ instead."
)


@dataclass(frozen=True)
class ConnectionSettings:
    """A parsed PostgreSQL connection string."""

    parameters: dict[str, str] = field(repr=False)
    """libpq's parameters, which may include the password."""
    schema: str | None

    @property
    def display_name(self) -> str:
        """The connection URL without user name or password, for use in messages."""
        address = ":".join(self.parameters[part] for part in ("host", "port") if part in self.parameters)
        query = f"?schema={self.schema}" if self.schema else ""
        return f"postgresql://{address}/{self.parameters.get('dbname', '')}{query}"


def is_connection_string(location: str) -> bool:
    """Returns whether `location` resembles a connection string (even a malformed one) rather than a file path.

    Such a location may contain a password, so callers must not print it.
    """
    if _URL_LIKE.search(location) or _PASSWORD_KEYWORD.search(location):
        return True
    first_pair = _KEYWORD_PAIR.match(location.lstrip())
    if first_pair is None:
        return False
    from psycopg.pq import Conninfo  # slow to import, and not needed for an ordinary path

    return first_pair[1] in {"schema", *(option.keyword.decode() for option in Conninfo.get_defaults())}


def parse_connection_string(location: str) -> ConnectionSettings:
    """Parses libpq's URL or keyword form, with our own parameter `schema`. Raises `UsageError` if it is malformed."""
    import psycopg

    is_url = location.startswith(_URL_SCHEMES)
    if not is_url and _URL_LIKE.search(location) and not _KEYWORD_PAIR.match(location.lstrip()):
        raise UsageError("--ledger takes the path of a SQLite file, a postgresql:// URL or libpq's keyword form.")
    settings = None
    with suppress(psycopg.Error, UnicodeError):  # their messages quote the input, so they must not be chained
        settings = _parse_url(location) if is_url else _parse_keywords(location)
    if settings is None or _has_misplaced_password(settings):
        raise UsageError(_INVALID_URL if is_url else _INVALID_KEYWORDS)
    if settings.schema is not None and not 0 < len(settings.schema.encode()) <= _MAX_IDENTIFIER_BYTES:
        raise UsageError(f"The schema in --ledger must have 1 to {_MAX_IDENTIFIER_BYTES} bytes.")
    return settings


def _parse_with_libpq(conninfo: str) -> dict[str, str]:
    """Returns the connection parameters that libpq parses from `conninfo`, by keyword."""
    from psycopg.conninfo import conninfo_to_dict

    return {key: str(value) for key, value in conninfo_to_dict(conninfo).items()}


def _parse_url(url: str) -> ConnectionSettings | None:
    """Parses a PostgreSQL `url`, including its `schema` query parameter.

    Returns None if libpq would misread part of the password as the host, port or database name.
    """
    parts = _URL_PARTS.fullmatch(url)
    assert parts
    userinfo, address = parts["userinfo"] or "", parts["address"]
    if "@" in address or _PASSWORD_KEYWORD.search(userinfo.partition("?")[2]):
        return None
    pairs = parts["query"].split("&")
    schemas = [unquote(pair.removeprefix("schema=")) for pair in pairs if pair.startswith("schema=")]
    query = "&".join(pair for pair in pairs if not pair.startswith("schema="))
    parameters = _parse_with_libpq(f"{parts['scheme']}{userinfo}{address}?{query}")
    return ConnectionSettings(parameters, schemas[-1] if schemas else None)


def _parse_keywords(conninfo: str) -> ConnectionSettings:
    """Parses libpq's `keyword=value` form. libpq rejects `schema`, so that is removed and unquoted separately."""
    schemas = [pair[2] for pair in _KEYWORD_PAIR.finditer(conninfo) if pair[1] == "schema"]
    parameters = _parse_with_libpq(_KEYWORD_PAIR.sub(lambda pair: "" if pair[1] == "schema" else pair[0], conninfo))
    return ConnectionSettings(parameters, _parse_with_libpq(f"dbname={schemas[-1]}")["dbname"] if schemas else None)


def _has_misplaced_password(settings: ConnectionSettings) -> bool:
    """Returns whether a password may have been parsed into a non-secret parameter of `settings`.

    Error messages would disclose it. Examples: `user= password=secret`, `postgresql://user:secret/db`.
    """
    values = [value for key, value in settings.parameters.items() if not key.endswith(("password", "secret"))]
    has_numeric_ports = re.fullmatch(r"\d{0,5}(,\d{0,5})*", settings.parameters.get("port", "").replace(" ", ""))
    return not has_numeric_ports or any(
        _PASSWORD_KEYWORD.search(value) or re.search(r":.*@", value) for value in (*values, settings.schema or "")
    )
