"""Everything that passes between the calling process, its gateway and the relays on nodes."""

import io
import pickle
from typing import Any, NamedTuple

from keras_rl_parallel.runtime.process import Node, ProcessSpec, Resources

# A relay answers at least once a second. After this much silence, either side gives the other up.
LOST_SECONDS = 15.0


class Layout(NamedTuple):
    """Where the user's code is, by its paths on the calling machine."""

    folder: str
    import_path: tuple[str, ...]


class Connect(NamedTuple):
    """The first message to a gateway."""

    address: str
    archive: str
    layout: Layout


class Reserve(NamedTuple):
    placement: int
    resources: Resources


class Release(NamedTuple):
    placement: int


class Put(NamedTuple):
    key: int
    payload: bytes


class Drop(NamedTuple):
    key: int


class Start(NamedTuple):
    generation: int
    spec: ProcessSpec


class Deliver(NamedTuple):
    payload: bytes
    keys: tuple[int, ...] = ()  # Of the shared parts that it refers to.


class Call(NamedTuple):
    """A method of the relay's child."""

    name: str
    options: dict[str, Any]


class Instruct(NamedTuple):
    placement: int
    step: Start | Deliver | Call


class Refused(NamedTuple):
    """The gateway's last message, if it cannot join or stay in the cluster."""

    reason: str


class ClusterStatus(NamedTuple):
    nodes: list[Node]
    free_cpus: float


class Placed(NamedTuple):
    placement: int
    node: str


class Lost(NamedTuple):
    placement: int
    reason: str


class Flushed(NamedTuple):
    placement: int


class ProcessUpdate(NamedTuple):
    """What a relay's child has done since it was last asked."""

    generation: int
    payloads: list[bytes]
    output: bytes
    usage: tuple[float, int] | None  # Processor seconds and bytes.
    exit_code: int | None


class Relayed(NamedTuple):
    placement: int
    update: ProcessUpdate


class Assembly:
    """Unpickles as the message that `payload` holds, with its shared parts back in place."""

    def __init__(self, payload: bytes, parts: dict[int, bytes]) -> None:
        self._arguments = payload, parts

    def __reduce__(self) -> tuple[Any, ...]:
        return _assemble, self._arguments


def _assemble(payload: bytes, parts: dict[int, bytes]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            return pickle.loads(parts[key])

    return Unpickler(io.BytesIO(payload)).load()
