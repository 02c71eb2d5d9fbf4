"""A ring of steps that holds each observation once and keeps n-step returns up to date."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.envs.observations import split_leaves
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.replay.chunk import FINAL, OPEN, TERMINATED, Chunk
from keras_rl_parallel.replay.columns import column_bytes, new_column

_BOOKKEEPING_BYTES = 30


class Transitions(NamedTuple):
    """Steps by named fields. The target of each is `reward + discount * value(next_observation)`.

    An observation of several leaves is a list of arrays.
    """

    observation: Any
    action: Array
    reward: Array
    discount: Array
    next_observation: Any
    next_masked: Any = None  # What a mask rules out there. None until the env has given one.
    masked: Any = None  # The same for `observation`.
    extras: Any = ()  # By name, what the policy recorded with each step.


class Storage:
    """Each row holds an observation and, once it is known, the step taken from it.

    Rows of an episode are linked, so that many envs can write to one ring. Links point to newer
    rows, which outlive the older ones. The last observation of an open or cut episode has a row
    with no step. A step can be sampled at once, with as many of its n rewards as have arrived.

    A row's serial is its count since the first write; `serial % capacity` is its place.
    """

    def __init__(self, spaces: Spaces, capacity: int, *, n_step: int, gamma: float) -> None:
        self.spaces, self.capacity = spaces, capacity
        self.written = 0
        self._first_serial = 0  # Above 0 after an import from a smaller ring.
        self.has_step = np.zeros(capacity, bool)
        self._n_step = n_step
        self.gamma = self._summed_gamma = gamma  # Returns of any other are summed when gathered.
        self._leaves = [new_column(leaf, capacity) for leaf in spaces.observation.leaves]
        self._action = np.zeros((capacity, *spaces.action.stored_shape), spaces.action.stored_dtype)
        self._mask_size = spaces.action.mask_size
        self._masked: Array | None = None  # Packed into bits.
        self._reward = np.zeros(capacity, np.float32)
        self._terminal = np.zeros(capacity, bool)
        self._own_discount: Array | None = None  # Until an env gives one, all are 1.
        self._extras: dict[str, Array] = {}
        self._following = np.zeros(capacity, np.int32)
        self._previous_serial = np.zeros(capacity, np.int64)
        self._return = np.zeros(capacity, np.float32)
        self._discount = np.zeros(capacity, np.float32)
        self._bootstrap = np.zeros(capacity, np.int32)
        # For each stream with an open episode, the serial of the row that awaits its step.
        self._heads: dict[int, int] = {}

    def new_alike(self, capacity: int) -> "Storage":
        """An empty one that sums returns in the same way."""
        return Storage(self.spaces, capacity, n_step=self._n_step, gamma=self.gamma)

    @staticmethod
    def row_bytes(spaces: Spaces) -> int:
        observation = sum(map(column_bytes, spaces.observation.leaves))
        action = 4 * math.prod(spaces.action.stored_shape) + spaces.action.mask_size // 8
        return observation + action + _BOOKKEEPING_BYTES

    @property
    def rows(self) -> int:
        return min(self.written, self.capacity)

    @property
    def steps(self) -> int:
        return int(np.count_nonzero(self.has_step))

    @property
    def has_masks(self) -> bool:
        return self._masked is not None and bool(self._masked.any())

    @property
    def oldest(self) -> int:
        """The serial of the oldest row still held."""
        return max(self._first_serial, self.written - self.capacity)

    def add(self, chunk: Chunk) -> tuple[Array, Array]:
        """Store a chunk. Return the rows given a step, and those given only an observation."""
        if len(chunk) + len(chunk.lengths) > self.capacity:
            raise ValueError(f"A chunk of {len(chunk)} steps overfills {self.capacity} rows.")
        lasts = np.cumsum(chunk.lengths) - 1
        firsts = lasts - chunk.lengths + 1
        terminated = chunk.endings == TERMINATED
        heads = self._live_heads(chunk)
        joined = heads >= 0

        # A step takes a new row unless its head waits for it; a final observation follows it.
        new_rows = np.ones(len(chunk), np.int64)
        new_rows[firsts[joined]] = 0
        new_rows[lasts[~terminated]] += 1
        ends = self.written + np.cumsum(new_rows)
        serials = ends - new_rows
        serials[firsts[joined]] = heads[joined]
        final_serials = np.where(terminated, serials[lasts], ends[lasts] - 1)
        self.written = int(ends[-1])

        rows = serials % self.capacity
        final_rows = final_serials % self.capacity
        bare_rows = final_rows[~terminated]
        self._put(rows, chunk.observations, chunk.masked)
        final_masked = None if chunk.final_masked is None else chunk.final_masked[~terminated]
        self._put(bare_rows, chunk.final_observations[~terminated], final_masked)
        self._action[rows] = chunk.actions
        self._reward[rows] = chunk.rewards
        self._put_discounts(rows, chunk.discounts)
        self._put_extras(rows, chunk.extras)
        self.has_step[rows] = True
        self.has_step[bare_rows] = False
        self._terminal[rows] = False
        self._terminal[rows[lasts]] = terminated | (chunk.endings == FINAL)
        self._following[rows[:-1]] = rows[1:]
        self._following[rows[lasts]] = final_rows

        previous = np.concatenate([[-1], serials[:-1]])
        previous[firsts] = np.where(joined, self._previous_serial[rows[firsts]], -1)
        self._previous_serial[rows] = previous
        self._previous_serial[bare_rows] = serials[lasts[~terminated]]

        is_open = chunk.endings == OPEN
        self._heads.update(
            zip(chunk.streams[is_open].tolist(), final_serials[is_open].tolist(), strict=True)
        )
        self._sum_returns(np.concatenate([rows, *self._rows_before(rows[firsts[joined]])]))
        return rows, bare_rows

    def gather(self, rows: Array, stops: Array | None = None) -> Transitions:
        """`stops` marks rows at which a return from an earlier step bootstraps, short of n."""
        if stops is None and self.gamma == self._summed_gamma:
            total, discount = self._return.take(rows), self._discount.take(rows)
            reached = self._bootstrap.take(rows)
        else:
            total, discount, reached = self._sums(rows, self.gamma, stops)
        return Transitions(
            self._observations(rows),
            self._action.take(rows, axis=0),
            total,
            discount,
            self._observations(reached),
            self._masked_at(reached),
            self._masked_at(rows),
            {name: column.take(rows, axis=0) for name, column in self._extras.items()},
        )

    def following(self, rows: Array) -> Array:
        """The row of each one's next observation, or -1 if it terminated or has no step."""
        goes_on = self.has_step.take(rows) & ~self._terminal.take(rows)
        return np.where(goes_on, self._following.take(rows), -1)

    def leaf(self, index: int, rows: Array) -> Array:
        """One array of each row's observation."""
        return self._leaves[index].take(rows)

    def rewards(self, rows: Array) -> Array:
        """Each step's own, and not the sum of n."""
        return self._reward.take(rows)

    def extra(self, name: str) -> Array:
        """A recorded field, for every row."""
        return self._extras[name]

    def unchanged_since(self, rows: Array, written: int) -> Array:
        """Which of `rows` have not been overwritten since `self.written` was `written`."""
        return (rows - written) % self.capacity >= self.written - written

    def open_serials(self) -> list[int]:
        """The only rows that a later `add` can change, short of overwriting them."""
        return list(self._heads.values())

    def export_rows(self, serials: Array) -> dict[str, Array]:
        """Rows in a form that depends on neither the capacity nor `n_step` and `gamma`."""
        rows = serials % self.capacity
        exported = {
            "serial": serials,
            "to_following": ((self._following[rows] - rows) % self.capacity).astype(np.int32),
            **{name: column[rows] for name, column in self._exported_columns().items()},
        }
        for number, leaf in enumerate(self._leaves):
            exported |= leaf.export(f"observation_{number}", rows)
        optional = {"blocked": self._masked, "discount": self._own_discount}
        optional |= {f"extra_{name}": column for name, column in self._extras.items()}
        return exported | {name: x[rows] for name, x in optional.items() if x is not None}

    def import_rows(self, oldest: int, written: int, segments: Iterable[dict[str, Array]]) -> None:
        """Replace the contents. Open episodes stay cut where they are, and bootstrap.

        Rows that no segment has are left empty, and so is a step that led to one.
        """
        self._first_serial, self.written, self._heads = oldest, written, {}
        self.has_step[:] = False
        is_loaded = np.zeros(self.capacity, bool)
        for segment in segments:
            kept = segment["serial"] >= self.oldest
            rows = segment["serial"][kept] % self.capacity
            is_loaded[rows] = True
            self._following[rows] = (rows + segment["to_following"][kept]) % self.capacity
            for name, column in self._exported_columns().items():
                column[rows] = segment[name][kept]
            for number, leaf in enumerate(self._leaves):
                leaf.load(f"observation_{number}", rows, segment, kept)
            self._put_bits(rows, segment["blocked"][kept] if "blocked" in segment else None)
            self._put_discounts(rows, segment["discount"][kept] if "discount" in segment else None)
            extras = (name for name in segment if name.startswith("extra_"))
            self._put_extras(rows, {n.removeprefix("extra_"): segment[n][kept] for n in extras})
        self.has_step &= is_loaded[self._following]
        self._sum_returns(np.flatnonzero(self.has_step))

    def _put(self, rows: Array, observations: Array, masked: Array | None) -> None:
        for leaf, values in zip(self._leaves, split_leaves(observations), strict=True):
            leaf.put(rows, values)
        self._put_bits(rows, None if masked is None else np.packbits(masked, axis=-1))

    def _put_bits(self, rows: Array, bits: Array | None) -> None:
        if self._masked is None and bits is not None:
            self._masked = np.zeros((self.capacity, bits.shape[1]), np.uint8)
        if self._masked is not None:
            self._masked[rows] = 0 if bits is None else bits

    def _put_discounts(self, rows: Array, discounts: Array | None) -> None:
        if self._own_discount is None and discounts is not None:
            self._own_discount = np.ones(self.capacity, np.float32)
        if self._own_discount is not None:
            self._own_discount[rows] = 1 if discounts is None else discounts

    def _put_extras(self, rows: Array, extras: dict[str, Array]) -> None:
        """A step whose policy did not record a field has zeros in it."""
        for name in extras.keys() - self._extras.keys():
            self._extras[name] = np.zeros((self.capacity, *extras[name].shape[1:]), np.float32)
        for name, column in self._extras.items():
            column[rows] = extras.get(name, 0)

    def _step_discounts(self, rows: Array, gamma: float) -> Array:
        discounts = np.float32(gamma) * ~self._terminal.take(rows)
        return discounts if self._own_discount is None else discounts * self._own_discount[rows]

    def _masked_at(self, rows: Array) -> Array | None:
        if self._masked is None:
            return None
        bits = self._masked.take(rows, axis=0)
        return np.unpackbits(bits, axis=-1, count=self._mask_size).view(bool)

    def _observations(self, rows: Array) -> Any:
        leaves = [leaf.take(rows) for leaf in self._leaves]
        return leaves if len(leaves) > 1 else leaves[0]

    def _exported_columns(self) -> dict[str, Array]:
        return {
            "has_step": self.has_step,
            "action": self._action,
            "reward": self._reward,
            "terminal": self._terminal,
        }

    def _live_heads(self, chunk: Chunk) -> Array:
        """The serial that each segment goes on from, or -1 if there is none any more."""
        heads = np.full(len(chunk.lengths), -1, np.int64)
        for segment in np.flatnonzero(chunk.continues):
            heads[segment] = self._heads.get(int(chunk.streams[segment]), -1)
        oldest_survivor = self.written + len(chunk) + len(chunk.lengths) - self.capacity
        heads[heads < oldest_survivor] = -1
        return heads

    def _rows_before(self, rows: Array) -> list[Array]:
        """The earlier steps whose n rewards reach `rows`."""
        found = []
        for _ in range(self._n_step - 1):
            serials = self._previous_serial[rows]
            rows = serials[serials >= max(0, self.written - self.capacity)] % self.capacity
            found.append(rows)
        return found

    def _sum_returns(self, rows: Array) -> None:
        self._return[rows], self._discount[rows], self._bootstrap[rows] = self._sums(
            rows, self._summed_gamma
        )

    def _sums(
        self, rows: Array, gamma: float, stops: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """Each row's sum of rewards, and the discount and the row that it bootstraps with."""
        total = self._reward.take(rows)
        discount = self._step_discounts(rows, gamma)
        reached = self._following.take(rows)
        for _ in range(self._n_step - 1):
            goes_on = self.has_step.take(reached) & (discount > 0)
            if stops is not None:
                goes_on &= ~stops.take(reached)
            total += goes_on * discount * self._reward.take(reached)
            further = discount * self._step_discounts(reached, gamma)
            discount = np.where(goes_on, further, discount)
            reached = np.where(goes_on, self._following.take(reached), reached)
        return total, discount, reached
