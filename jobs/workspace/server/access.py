"""Who may ask the server anything: a browser on this machine that has the token, from the workspace's own page."""

import secrets
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..uploads import MOST_BYTES

MOST_JSON_BYTES = 2**20
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}


class Access:
    """Refuses a request before anything reads it, and gives every answer the headers that confine a browser."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def confined(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        if scope["type"] == "http":
            await (self._intercept(Request(scope)) or self._app)(scope, receive, confined)

    def _is_token(self, given: str) -> bool:
        return secrets.compare_digest(given.encode(), self._token.encode())

    def _intercept(self, request: Request) -> Response | None:
        """The port is not checked, since an SSH tunnel may have another. Cookies ignore ports, so each has its own."""
        headers, host = request.headers, request.headers.get("host", "")
        try:
            name, port = (address := urlsplit(f"//{host}")).hostname, address.port
        except ValueError:
            name = port = None
        if name not in _LOOPBACK:
            return _refusal(403, "The workspace answers only at localhost or 127.0.0.1. Reach it through SSH.")
        is_arrival = (request.method, request.url.path) == ("GET", "/")
        is_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not is_arrival
        if is_foreign or headers.get("origin", f"http://{host}") != f"http://{host}":
            return _refusal(403, "The workspace takes no requests from other pages.")
        if is_arrival and self._is_token(request.query_params.get("token", "")):
            welcome = RedirectResponse("./", 303)
            welcome.set_cookie(f"ctprep-{port}", self._token, httponly=True, samesite="lax")
            return welcome
        given = headers.get("authorization", "").removeprefix("Bearer "), request.cookies.get(f"ctprep-{port}", "")
        if not any(map(self._is_token, given)):
            return _refusal(401, "The token is missing or out of date. Open the address that 'ctprep serve' printed.")
        most, size = MOST_BYTES if request.method == "PUT" else MOST_JSON_BYTES, headers.get("content-length", "0")
        if "transfer-encoding" in headers:
            return _refusal(411, "A request must state its length. Send it with a Content-Length.")
        if int(size) > most:
            return _refusal(413, f"This is larger than the limit of {most >> 20:,} MB. Send less.")
        return None


def _refusal(status: int, message: str) -> Response:
    return JSONResponse({"error": message}, status)
