"""Messages over the pipes that a child inherits.

Only the two processes hold these pipes, so there is no port to guard and no /dev/shm to fill.
"""

import io
import os
import pickle
import struct
import sys
from typing import IO, Any

_LENGTH = struct.Struct("<Q")

# A child writes this first: start-up code such as sitecustomize may have printed before it.
GREETING = b"keras_rl_parallel child\n"


def encode(message: object) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


def send(pipe: IO[bytes], message: object) -> None:
    send_payload(pipe, encode(message))


def send_payload(pipe: IO[bytes], payload: bytes) -> None:
    pipe.write(_LENGTH.pack(len(payload)) + payload)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    """The next message. Raises EOFError once the other side is gone."""
    return pickle.loads(receive_payload(pipe))


def receive_payload(pipe: IO[bytes]) -> bytes:
    (length,) = _LENGTH.unpack(_read(pipe, _LENGTH.size))
    return _read(pipe, length)


def take_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """In the child: move the channel off the standard streams, so that prints go to the log."""
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for stream in (sys.stdout, sys.stderr):  # A pipe gets the locale's encoding, which may lack ✓.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    outgoing.write(GREETING)
    outgoing.flush()
    return incoming, outgoing


def await_greeting(pipe: IO[bytes]) -> None:
    while not (line := pipe.readline()).endswith(GREETING):
        if not line:
            raise EOFError


def _read(pipe: IO[bytes], size: int) -> bytes:
    data = pipe.read(size)
    if len(data) < size:
        raise EOFError
    return data
