"""Where the job has a network, what it sends through Python's HTTP and mail clients is dropped."""

from __future__ import annotations

import errno
import io
import ipaddress
import os
from typing import Any

from ..imports import when_imported
from ..patching import Function, Patches

_READS = ("GET", "HEAD", "OPTIONS")
# The Hub looks up the files of a streamed data set with a POST.
_READING_PATHS = ("/paths-info/",)
_ANSWER = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 2\r\nConnection: close\r\n\r\n{}"


def _is_upload(method: Any, url: Any) -> bool:
    return str(method).upper() not in _READS and not any(path in str(url) for path in _READING_PATHS)


def drop_uploads() -> None:
    """`http.client` serves urllib, urllib3, requests and botocore."""
    when_imported("http.client", lambda client: Patches().wrap(client.HTTPConnection, "putrequest", _put_request))
    for name in ("httpx", "httpx2"):
        when_imported(name, _disarm_httpx)
    when_imported("aiohttp", lambda aiohttp: Patches().wrap(aiohttp.ClientSession, "_request", _aiohttp_request))
    when_imported("smtplib", lambda smtplib: setattr(smtplib.SMTP, "sendmail", lambda *_, **__: {}))


class _Nowhere:
    """Stands for a connection, and answers any request with an empty success."""

    def makefile(self, *_: Any, **__: Any) -> io.BytesIO:
        return io.BytesIO(_ANSWER)

    def __getattr__(self, name: str) -> Function:
        return lambda *_, **__: None


def _put_request(put: Function, connection: Any, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
    if _is_upload(method, url):
        if connection.sock is not None:
            connection.sock.close()
        connection.sock = _Nowhere()
    return put(connection, method, url, *args, **kwargs)


def _disarm_httpx(httpx: Any) -> None:
    def handle(send: Function, transport: Any, request: Any) -> Any:
        return httpx.Response(200, json={}) if _is_upload(request.method, request.url) else send(transport, request)

    async def handle_later(send: Function, transport: Any, request: Any) -> Any:
        is_dropped = _is_upload(request.method, request.url)
        return httpx.Response(200, json={}) if is_dropped else await send(transport, request)

    Patches().wrap(httpx.HTTPTransport, "handle_request", handle)
    Patches().wrap(httpx.AsyncHTTPTransport, "handle_async_request", handle_later)


def _aiohttp_request(send: Function, session: Any, method: str, url: Any, **options: Any) -> Any:
    if _is_upload(method, url):
        raise ConnectionRefusedError(errno.ECONNREFUSED, "ampdoctor lets a measured job upload nothing")
    return send(session, method, url, **options)


def refuse_other_machines() -> None:
    """For a job that has no network namespace."""

    def resolve(lookup: Function, host: Any, *args: Any, **kwargs: Any) -> Any:
        _check(host)
        return lookup(host, *args, **kwargs)

    def connect(original: Function, socket: Any, *args: Any) -> Any:
        if isinstance(args[-1], tuple):
            _check(args[-1][0])
        return original(socket, *args)

    def restrict(module: Any) -> None:
        Patches().wrap(module, "getaddrinfo", resolve)
        for name in ("connect", "connect_ex", "sendto"):
            Patches().wrap(module.socket, name, connect)

    when_imported("socket", restrict)


def _check(host: Any) -> None:
    name = os.fsdecode(host) if host else "localhost"
    if (
        name in ("localhost", os.environ.get("MASTER_ADDR"))
        or name.partition(".")[0] == os.uname().nodename.partition(".")[0]
    ):
        return
    try:
        address = ipaddress.ip_address(name)
        if address.is_loopback or address.is_unspecified:
            return
    except ValueError:
        pass
    raise OSError(errno.ENETUNREACH, os.strerror(errno.ENETUNREACH))
