"""Token authentication, origin checks and TLS for the WebSocket servers."""

import hmac
import logging
import ssl
from collections.abc import Sequence
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from websockets.http11 import Request

from duplexrt.errors import ConfigError, DuplexError

MIN_TOKEN_CHARACTERS = 16
SERVE_TOKEN_ENV_VAR = "DUPLEXRT_SERVE_TOKEN"

# At DEBUG level the websockets library logs request headers, which contain the token.
websockets_logger = logging.getLogger("duplexrt.websockets")
websockets_logger.setLevel(logging.WARNING)


def is_matching_token(received: str, expected: str) -> bool:
    """Compare two tokens in constant time."""
    return hmac.compare_digest(received.encode(errors="replace"), expected.encode())


def has_bearer_token(request: Request, token: str) -> bool:
    return is_matching_token("".join(request.headers.get_all("Authorization")), f"Bearer {token}")


def load_tls_context(certificate_path: Path | None) -> ssl.SSLContext | None:
    """Load a server context from a PEM file with a certificate and its key. Return None without a path."""
    if not certificate_path:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate_path)
    except OSError as error:
        raise DuplexError(
            f"cannot read a certificate and its key from {certificate_path}: {error}"
        ) from error
    return context


def validate_bind_address(address: str, token: str) -> None:
    """Raise ConfigError if `token` is too short. Only a loopback `address` may have no token."""
    if (token or not is_loopback(address)) and len(token) < MIN_TOKEN_CHARACTERS:
        raise ConfigError(
            f"to serve on `{address}`, set {SERVE_TOKEN_ENV_VAR} to a token "
            f"of {MIN_TOKEN_CHARACTERS} or more characters"
        )


def get_query_parameter(request: Request, name: str) -> str:
    return "".join(parse_qs(request.path.partition("?")[2]).get(name, []))


def is_authorized(request: Request, token: str) -> bool:
    """Accept `token` in the header or in the query, because browsers cannot set WebSocket headers."""
    return (
        not token
        or has_bearer_token(request, token)
        or is_matching_token(get_query_parameter(request, "token"), token)
    )


def is_allowed_origin(request: Request, token: str, allowed_origins: Sequence[str]) -> bool:
    """Accept loopback origins, `allowed_origins` and, if there is a `token`, the request's own host.

    Without a token the Host header is not trusted, because DNS rebinding lets any site resolve to loopback.
    """
    hosts = [host.lower() for host in request.headers.get_all("Host")] if token else []
    normalized_origins = [origin.strip().rstrip("/").lower() for origin in allowed_origins]
    return all(
        _is_loopback_origin(origin) or origin in normalized_origins or origin.partition("://")[2] in hosts
        for origin in map(str.lower, request.headers.get_all("Origin"))
    )


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address. Names are not resolved."""
    try:
        return host.lower() == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def _is_loopback_origin(origin: str) -> bool:
    try:
        return is_loopback(urlsplit(origin).hostname or "")
    except ValueError:
        return False
