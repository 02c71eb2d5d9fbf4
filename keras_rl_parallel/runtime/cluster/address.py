"""What `cluster=` may be, and the checks that need no Ray process."""

import importlib.util
import os
import socket
from typing import Any
from urllib.parse import urlsplit

import psutil

from keras_rl_parallel.common.settings import Rule

_HEAD_PORT, _CLIENT_PORT = 6379, 10001
_CONNECT_SECONDS = 10
# Ray speaks gRPC, so it answers this opening with a frame of this type.
_HTTP2_OPENING, _HTTP2_SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x04"


def _address(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    if (text := value.strip()) == "auto":
        return text
    parts = urlsplit(text if "://" in text else f"//{text}")
    has_more = parts.path.strip("/") or parts.query or parts.username or " " in text
    # Given "local", Ray would start a cluster.
    if parts.scheme not in ("", "ray") or parts.hostname in (None, "local") or has_more:
        raise ValueError
    port = parts.port or (_CLIENT_PORT if parts.scheme else _HEAD_PORT)
    host = f"[{parts.hostname}]" if ":" in str(parts.hostname) else parts.hostname
    return f"{parts.scheme and 'ray://'}{host}:{port}"


ADDRESS = Rule("the address of a running Ray cluster, such as '10.0.0.5:6379', 'auto'", _address)


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise ModuleNotFoundError(
            "`cluster` needs Ray, in the version that the cluster runs. Install it with: "
            "pip install ray",
            name="ray",
        )


def reachable(address: str) -> str:
    """The address to give Ray, which by itself would keep trying a wrong one for minutes."""
    if address == "auto" and (given := os.environ.get("RAY_ADDRESS")):
        address = ADDRESS.check("RAY_ADDRESS", given)
    if address != "auto":
        parts = urlsplit(address if "://" in address else f"//{address}")
        try:
            _try_connecting(str(parts.hostname), parts.port or 0)
        except OSError as error:
            raise ConnectionError(
                f"No Ray cluster answers at {address} ({error.strerror or error}). Use the address "
                "that `ray start --head` printed, and let the firewalls between pass it."
            ) from None
    if not address.startswith("ray://") and not _is_node():
        joining = "HEAD:6379" if address == "auto" else address
        raise ConnectionError(
            "This machine is not a node of a Ray cluster. Join one with `ray start "
            f"--address={joining} --num-cpus=0`, or start one with `ray start --head`."
        )
    return address


def _try_connecting(host: str, port: int) -> None:
    with socket.create_connection((host, port), _CONNECT_SECONDS) as connection:
        if os.environ.get("RAY_USE_TLS", "0") != "0":
            return
        connection.sendall(_HTTP2_OPENING)
        if connection.makefile("rb").read(4)[3:] != _HTTP2_SETTINGS:
            raise OSError("something else listens there")


def _is_node() -> bool:
    processes = psutil.process_iter(["name", "status"])
    return any(
        str(each.info["name"]).startswith("raylet") and each.info["status"] != psutil.STATUS_ZOMBIE
        for each in processes
    )
