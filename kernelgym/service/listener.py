"""The socket, and who may use it."""

import ipaddress
import os
import socket

from kernelgym.errors import UserError
from kernelgym.service.contract import TOKEN_VARIABLE, read_token
from kernelgym.service.gate import Access

BACKLOG = 2048


def listen(host: str, port: int, no_token: bool) -> tuple[socket.socket, Access]:
    token = read_token()
    os.environ.pop(TOKEN_VARIABLE, None)  # no worker needs it
    if token and no_token:
        raise UserError(f"--no-token is given, but {TOKEN_VARIABLE} is set. Choose one.")
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        loopback = ipaddress.ip_address(address[0]).is_loopback
        if not (loopback or token or no_token):
            raise UserError(
                f"Whoever can reach {host} could run code as you. Put a secret in {TOKEN_VARIABLE}, "
                "or give --no-token if you trust the whole network."
            )
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot listen on port {port} of '{host}': {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms for an ACK
    return listener, Access(host, token, loopback)


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
