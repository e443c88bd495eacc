"""The HTTP client of one webhook: signatures, rate limits and the meaning of response statuses."""

import base64
import json
import re
import time
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

import standardwebhooks

from ...errors import CoverageError, UsageError
from ...policy.connections import expand_environment_variables
from ...policy.outputs import Webhook
from ..background_task import SinkDisabledError

_REQUEST_TIMEOUT_SECONDS = 15
_MAX_RETRY_AFTER_SECONDS = 24 * 3600
_INVALID_BODY_STATUSES = (400, 413, 422)
_OVERLOAD_STATUSES = (429, 502, 503, 504)


class RequestRejectedError(CoverageError):
    """Raised when the receiver responds with an HTTP error `status` that may be specific to this request."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.is_body_invalid = status in _INVALID_BODY_STATUSES


class _NoRedirectHandler(HTTPRedirectHandler):
    """Disables HTTP redirects, which would drop a POST's body and could send its headers to another host."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


class WebhookClient:
    """Sends HTTP requests to one webhook, signed if it has a secret, and honours `Retry-After`.

    Not thread-safe. Error messages never contain the URL, the secret or a header value.
    """

    def __init__(self, webhook: Webhook) -> None:
        config_path = f'webhook "{webhook.id}"'
        self.url = expand_environment_variables(webhook.url, f"{config_path}: url").strip()
        if not _is_valid_url(self.url):
            raise UsageError(
                f"{config_path}: url should be http:// or https:// and a host, percent-encoded. "
                "A password goes in `headers`."
            )
        self._headers = {
            name: expand_environment_variables(value, f"{config_path}: {name}").strip()
            for name, value in webhook.headers.items()
        }
        for name, value in self._headers.items():
            if not re.fullmatch(r"[\w-]+", name, re.ASCII) or not re.fullmatch(r"[ -~]*", value):
                raise UsageError(
                    f'{config_path}: the header "{name}" holds a character that HTTP does not allow there.'
                )
        self._signer = None if webhook.secret is None else _create_signer(webhook.secret, config_path)
        self._opener = build_opener(_NoRedirectHandler)
        self.retry_at = 0.0
        """The monotonic time before which the receiver's last `Retry-After` allows no request."""

    def send_request(self, method: str, url: str, message_id: str, payload: Any = None) -> bytes:
        """Sends `payload` as JSON to `url`, with `message_id` as the idempotency key. Blocks until the response.

        Returns the response body for a GET, and b"" otherwise. Raises `SinkDisabledError` for status 410, and
        `CoverageError` for any other failure.
        """
        if time.monotonic() < self.retry_at:
            raise CoverageError(f"{message_id} is deferred until the receiver's Retry-After has elapsed.")
        body, now = "" if payload is None else json.dumps(payload), datetime.now(UTC)
        headers = {"Content-Type": "application/json", "User-Agent": "coverage-engine", **self._headers}
        headers["Idempotency-Key"] = headers["webhook-id"] = message_id
        headers["webhook-timestamp"] = str(int(now.timestamp()))
        if self._signer:
            headers["webhook-signature"] = self._signer.sign(message_id, now, body)
        try:
            request = Request(url, body.encode() or None, headers, method=method)
            with self._opener.open(request, timeout=_REQUEST_TIMEOUT_SECONDS) as response:
                return bytes(response.read()) if method == "GET" else b""
        except HTTPError as error:
            error.close()
            raise self._convert_http_error(error, message_id) from None
        except (OSError, HTTPException, ValueError) as error:
            cause = error.reason if isinstance(error, URLError) else error
            description = (isinstance(cause, OSError) and cause.strerror) or type(cause).__name__
            raise CoverageError(f"The receiver does not answer: {description}.") from None

    def _convert_http_error(self, error: HTTPError, message_id: str) -> CoverageError:
        """Returns the exception to raise for the HTTP `error`. Sets `retry_at` if the response has a `Retry-After`."""
        message = f"The receiver answered {message_id} with HTTP {error.code}"
        if error.code == HTTPStatus.GONE:
            return SinkDisabledError(
                f"{message}, so the webhook is disabled. Its messages are kept: correct `url` and restart."
            )
        if delay := parse_retry_after(error.headers.get("Retry-After", ""), time.time()):
            self.retry_at = time.monotonic() + delay
            return CoverageError(f"{message}, and a Retry-After of {delay:.0f} s.")
        if error.code in _OVERLOAD_STATUSES:
            return CoverageError(f"{message}.")
        return RequestRejectedError(f"{message}.", error.code)


def parse_retry_after(header: str, now: float) -> float:
    """Returns the delay in seconds, at most one day, that the `Retry-After` value `header` requests.

    Returns 0 if `header` is malformed. `now` is in seconds since the epoch.
    """
    delay = 0.0
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", header.strip()):
        delay = float(header)
    else:
        with suppress(ValueError, OverflowError):
            date = parsedate_to_datetime(header)
            delay = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now
    return min(max(delay, 0), _MAX_RETRY_AFTER_SECONDS)


def _is_valid_url(url: str) -> bool:
    """Returns whether `url` is a percent-encoded HTTP or HTTPS URL with a host and without credentials."""
    try:
        parts = urlsplit(url)
        is_http = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return is_http and "@" not in parts.netloc and bool(re.fullmatch(r"[!-~]+", url))


def _create_signer(secret: str, config_path: str) -> standardwebhooks.Webhook:
    """Returns a Standard Webhooks signer for the base64 `secret`, after expanding environment variables.

    Raises a `UsageError` that names `config_path` if the secret is empty or invalid. It is decoded here because the
    Python library ignores non-base64 characters, which receivers' libraries reject.
    """
    encoded_key = (
        expand_environment_variables(secret, f"{config_path}: secret").strip().removeprefix("whsec_").rstrip("=")
    )
    try:
        key = base64.b64decode(encoded_key + "=" * (-len(encoded_key) % 4), validate=True)
    except ValueError:
        raise UsageError(
            f"{config_path}: secret must be base64, with or without the prefix whsec_. "
            "`openssl rand -base64 32` generates one; `printf %s TEXT | base64` encodes an existing key."
        ) from None
    if not key:
        raise UsageError(f"{config_path}: its secret is empty.")
    return standardwebhooks.Webhook(key)
