"""Who may call: holders of the token, and no web page that was not named."""

import functools
import hmac
import ipaddress
from collections.abc import Collection, Mapping

from clsched.serve.replies import Refused


class Access:
    def __init__(self, token: str | None, hosts: Collection[str], origins: Collection[str]) -> None:
        if token is not None and not (token and all("!" <= letter <= "~" for letter in token)):
            raise ValueError("the token must be printable ASCII, without spaces, and not empty")
        if isinstance(hosts, str) or isinstance(origins, str):
            raise ValueError("allow_hosts and allow_origins must be lists")
        self._token = token.encode() if token else None
        self._hosts = {_host_name(host) for host in hosts}
        self.origins = {origin.lower().rstrip("/") for origin in origins}

    def check_browser(self, headers: Mapping[bytes, bytes], server: tuple[str, int] | None) -> None:
        """Any page can make its visitor's browser post to loopback, but the browser says so.

        A page can also read the answers by pointing its own name at loopback. That name is then
        in Host. A token guards against this as well, and proxies pass on any Host.
        """
        if b"origin" in headers and "*" not in self.origins:
            origin = headers[b"origin"].decode("latin-1")
            if origin not in self.origins:
                raise Refused(403, f"pages from {origin!r} may not call: see --allow-origin")
        if server and not self._token and "*" not in self._hosts:
            name = _foreign_name(headers.get(b"host", b"localhost")[:300], server[0])
            if name and name not in self._hosts:
                raise Refused(403, f"this server is not known as {name!r}: see --allow-host")

    def check_token(self, headers: Mapping[bytes, bytes]) -> None:
        if self._token:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._token):
                raise Refused(401, "send the server's token, as 'Authorization: Bearer TOKEN'")


def is_loopback(address: str) -> bool:
    parsed = _address(address.removeprefix("::ffff:"))
    return parsed is not None and parsed.is_loopback


@functools.lru_cache(64)
def _foreign_name(host: bytes, local_address: str) -> str | None:
    """The name in Host, if the connection is over loopback and DNS could have led it there."""
    name = _host_name(host.decode("latin-1"))
    if not is_loopback(local_address) or _address(name) or f".{name}".endswith(".localhost"):
        return None
    return name


def _host_name(host: str) -> str:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().rstrip(".")


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None
