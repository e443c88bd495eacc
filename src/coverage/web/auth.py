"""Access control: checks the Host, the Origin and the bearer token of each request."""

import hmac
from dataclasses import dataclass, field
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..errors import UsageError

TOKEN_VARIABLE = "COVERAGE_TOKEN"
_MIN_TOKEN_LENGTH = 16
_PROBE_PATHS = ("/healthz", "/readyz")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def is_loopback(host: str) -> bool:
    """Returns whether `host` is a loopback IP address or "localhost"."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class AccessPolicy:
    """The server's access rules: which Host and Origin headers it accepts, and when it requires the bearer token."""

    host: str = "127.0.0.1"
    """The address that the server binds to."""
    token: str | None = field(default=None, repr=False)
    allowed_hosts: tuple[str, ...] = ()
    """The accepted host names besides loopback's. If there are none, a non-loopback `host` accepts every name."""

    def __post_init__(self) -> None:
        """Raises `UsageError` if `token` is malformed, or is missing although other machines can reach the server."""
        token = self.token
        if token is not None and not (len(token) >= _MIN_TOKEN_LENGTH and all("!" <= char <= "~" for char in token)):
            raise UsageError(f"A token is at least {_MIN_TOKEN_LENGTH} ASCII characters, with no space.")
        if self.is_shared and token is None:
            exposed_name = self.allowed_hosts[0] if is_loopback(self.host) else self.host
            raise UsageError(
                f"Others can reach {exposed_name}, so it needs a token. Set {TOKEN_VARIABLE}, "
                "for example to the output of `openssl rand -hex 16`."
            )

    @property
    def is_shared(self) -> bool:
        """Whether other machines can reach the server, in which case read requests also require the token."""
        return not is_loopback(self.host) or bool(self.allowed_hosts)

    def check_request(self, method: str, path: str, headers: Headers) -> tuple[int, str] | None:
        """Checks the Host, Origin and token. Returns (HTTP status, message) to reject it, or None to accept it."""
        host, origin = headers.get("host", ""), headers.get("origin")
        is_write = method not in ("GET", "HEAD")
        if path in _PROBE_PATHS and self.is_shared:
            return None  # an orchestrator's probes send neither an allowed Host header nor the token
        if not self._is_allowed_host(_parse_hostname(f"//{host}")):
            return 403, "The host name in the Host header is not allowed. Add it with `--allow-host`."
        if origin is not None and not self._is_same_origin(origin, host):
            return 403, "Cross-origin requests are not allowed: the Origin header does not match the Host header."
        if is_write and self.token is None:
            return 403, f"Write requests require a token. Restart the server with {TOKEN_VARIABLE} set."
        if (is_write or (self.is_shared and not _is_public_path(path))) and not self._has_valid_token(headers):
            return 401, "The token is missing or invalid. Send it in the header `Authorization: Bearer TOKEN`."
        return None

    def _is_allowed_host(self, name: str) -> bool:
        """Returns whether the host name `name` is accepted in a request's Host header."""
        accepts_any_name = not is_loopback(self.host) and not self.allowed_hosts
        return accepts_any_name or is_loopback(name) or name in self.allowed_hosts

    def _is_same_origin(self, origin: str, host: str) -> bool:
        """Whether `origin` matches `host` or, behind a proxy that changes the Host, an allowed host name."""
        return origin.partition("://")[2].lower() == host.lower() or _parse_hostname(origin) in self.allowed_hosts

    def _has_valid_token(self, headers: Headers) -> bool:
        """Returns whether the Authorization header in `headers` has the server's bearer token."""
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(credentials.encode(), (self.token or "").encode())


def _parse_hostname(url: str) -> str:
    """Returns the host name in `url`, or "" if `url` has none or is malformed."""
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_public_path(path: str) -> bool:
    """Whether `path` is a static file of the dashboard, which has no ledger data and must load without the token."""
    return path == "/" or path.startswith("/assets/")


class AuthMiddleware:
    """Rejects the requests that `access` does not allow, and adds the security headers to every response."""

    def __init__(self, app: ASGIApp, access: AccessPolicy) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            """Sends `message`, adding the security headers if it starts a response."""
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        app = self._app
        is_http = scope["type"] == "http"
        if is_http and (rejection := self._access.check_request(scope["method"], scope["path"], Headers(scope=scope))):
            status, reason = rejection
            app = JSONResponse({"detail": reason}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)
        await app(scope, receive, send_with_headers)
