"""The port on which rank 0 will host torch's store.

Also a script, on the standard library alone, that tries a port on another host: `ports.py PORT`.
"""

import socket
import sys

__all__ = ["reserve"]


def reserve(port: int) -> int:
    """Returns `port`, or a free one for 0. Raises `OSError` if it is taken.

    The socket is bound but never listens. So the system gives the port to nobody else while rank 0
    is still importing torch, and the store, which sets SO_REUSEADDR too, can listen on it.
    """
    family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
    with socket.socket(family) as holder:
        if family == socket.AF_INET6:
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", port))
        port = int(holder.getsockname()[1])
        holder.detach()  # open until the process exits
    return port


if __name__ == "__main__":
    try:
        print(f"port {reserve(int(sys.argv[1]))}")
    except OSError as error:
        print(f"errno {error.errno}")
