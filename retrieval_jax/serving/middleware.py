"""The middleware of every request: authentication, a concurrency limit and request metrics."""

import hmac
import ipaddress
import time
from collections.abc import Collection
from dataclasses import dataclass

import prometheus_client as prometheus
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_CONCURRENT_REQUESTS = 128
_PUBLIC_PATHS = ("/", "/health", "/page.js", "/page.css")  # They reveal nothing of the gallery.
_MONITORING_PATHS = ("/health", "/metrics")  # The concurrency limit does not apply to them.
_ANY_HOST_PATHS = ("/search", "/recognize", "/status", *_MONITORING_PATHS)
_SECURITY_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (
        b"content-security-policy",
        b"default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'; base-uri 'none'",
    ),
]


@dataclass(frozen=True)
class AccessPolicy:
    """Decides which requests are allowed."""

    token: str | None
    is_private: bool
    serves_page: bool
    allowed_hosts: Collection[str]

    def find_rejection(self, method: str, path: str, headers: Headers) -> JSONResponse | None:
        """Returns the error response for a request that is not allowed, and otherwise None."""
        if self._has_valid_token(headers):
            return None
        if message := self._find_cross_site_error(path, headers):
            return make_error_response(403, message)
        is_write = method in ("PUT", "DELETE")
        if is_write and not self.token:
            return make_error_response(
                403, "Writing is disabled; start the server with --token-file to allow it."
            )
        if is_write or (self.is_private and path not in _PUBLIC_PATHS):
            return make_error_response(
                401, "This needs the server's token, as Authorization: Bearer TOKEN."
            )
        return None

    def _has_valid_token(self, headers: Headers) -> bool:
        if not self.token:
            return False
        scheme, _, token = headers.get("authorization", "").encode("latin-1").partition(b" ")
        is_equal = hmac.compare_digest(token.strip(), self.token.encode())
        return is_equal and scheme.lower() == b"bearer"

    def _find_cross_site_error(self, path: str, headers: Headers) -> str | None:
        """Detects cross-site requests, and DNS rebinding of another site's name to this server."""
        host = headers.get("host", "").lower()
        origin = headers.get("origin")
        fetch_site = headers.get("sec-fetch-site")
        if fetch_site is not None:
            is_cross_site = fetch_site not in ("same-origin", "none")
        else:  # Browsers send that header only over HTTPS and to localhost.
            is_cross_site = origin is not None and origin.lower().partition("://")[2] != host
        if is_cross_site and path != "/":
            return "Requests from other sites are rejected."
        is_browser = origin or headers.get("user-agent", "").startswith("Mozilla/")
        checks_host = self.serves_page or is_browser or path not in _ANY_HOST_PATHS
        if checks_host and not self._is_allowed_host(host):
            return "The Host header is not allowed; give that name in --allowed-hosts."
        return None

    def _is_allowed_host(self, host: str) -> bool:
        """IP addresses and names without a dot are allowed, since no other site can own them."""
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return "." not in name or name in self.allowed_hosts
        return True


class AccessMiddleware:
    """Applies an `AccessPolicy` and the concurrency limit, and records each request's latency."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy, registry: prometheus.CollectorRegistry):
        self._app = app
        self._policy = policy
        self._active_count = 0
        self._latencies = prometheus.Histogram(
            "retrieval_request_seconds",
            "Seconds from a request to its response",
            ["route", "code"],
            registry=registry,
        )
        active_gauge = prometheus.Gauge(
            "retrieval_requests_in_progress", "Requests without a response yet", registry=registry
        )
        active_gauge.set_function(lambda: self._active_count)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start_time = time.perf_counter()
        path = scope["path"].removeprefix(scope.get("root_path", ""))

        async def send_message(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_SECURITY_HEADERS]
                route = getattr(scope.get("route"), "path", "other")
                latency = time.perf_counter() - start_time
                self._latencies.labels(route, message["status"]).observe(latency)
            await send(message)

        is_limited = path not in _MONITORING_PATHS
        app = self._app
        if rejection := self._policy.find_rejection(scope["method"], path, Headers(scope=scope)):
            app = rejection
        elif is_limited and self._active_count >= MAX_CONCURRENT_REQUESTS:
            app = make_error_response(
                503, f"{MAX_CONCURRENT_REQUESTS} requests are in progress; try again shortly."
            )
        if not is_limited:
            return await app(scope, receive, send_message)
        self._active_count += 1
        try:
            await app(scope, receive, send_message)
        finally:
            self._active_count -= 1


def make_error_response(status_code: int, message: str) -> JSONResponse:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status_code)
    return JSONResponse({"detail": message.encode(errors="replace").decode()}, status_code, headers)
