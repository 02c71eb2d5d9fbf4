"""Steps that came from elsewhere than the agent, in the form in which checkpoints hold rows."""

import dataclasses
import hashlib
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.replay.storage import Storage

Rows = dict[str, Array]


@dataclasses.dataclass
class Recording:
    """The steps of one source. Serials count from 0, and "imitated" marks the steps to copy.

    Attributes:
        source: A digest of what they came from, so that it is not taken in twice.
        is_partial: Whether a controller has more episodes to play.
        file: Its entry in checkpoints, once it has been written.
    """

    source: str
    rows: Rows
    is_partial: bool = False
    file: dict[str, Any] | None = None

    def __len__(self) -> int:
        return len(self.rows["serial"])

    @property
    def key(self) -> str:
        """It also tells the parts of an interrupted recording apart."""
        return f"{self.source}:{len(self)}"

    @classmethod
    def of(cls, storage: Storage, source: str = "") -> "Recording":
        """All steps are imitated. With no `source`, it is known by its content."""
        exported = storage.export_rows(np.arange(storage.oldest, storage.written))
        rows = {name: each for name, each in exported.items() if not name.startswith("extra_")}
        rows |= {"serial": rows["serial"] - storage.oldest, "imitated": rows["has_step"].copy()}
        if (
            storage.spaces.action.stored_shape
        ):  # PPO stores what it drew, which the env got clipped.
            rows["action"] = np.clip(rows["action"], -1, 1)
        digest = hashlib.sha256()
        for each in () if source else rows.values():
            digest.update(each.tobytes())
        return cls(source or digest.hexdigest()[:16], rows)


class Episodes(NamedTuple):
    """What follows each row in its episode."""

    returns: Array
    lengths: Array
    last_rows: Array
    is_first: Array

    def is_whole(self, rows: Rows) -> Array:
        """Marks the first rows of those that terminate or reach the time limit, unlike a stump."""
        terminates = rows["has_step"][self.last_rows]
        return self.is_first & (terminates | (self.lengths == self.lengths.max()))


def episodes_in(rows: Rows, gamma: float = 1.0, value_after_cut: float = 0.0) -> Episodes:
    has_step, places = rows["has_step"], np.arange(len(rows["serial"]))
    goes_on = has_step & ~rows["terminal"]
    following = np.where(goes_on, places + rows["to_following"], places)
    returns = np.where(has_step, rows["reward"], value_after_cut).astype(np.float64)
    is_first = has_step.copy()
    is_first[following[goes_on]] = False
    lengths, discounts, is_open = has_step.astype(np.int64), gamma * goes_on, goes_on
    while is_open.any():  # Each pass doubles the steps that are summed.
        returns = returns + discounts * returns[following]
        lengths = lengths + is_open * lengths[following]
        discounts, is_open = discounts * discounts[following], is_open & is_open[following]
        following = following[following]
    return Episodes(returns, lengths, following, is_first)
