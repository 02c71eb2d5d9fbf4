"""Experience as it travels from an actor to the replay."""

import dataclasses

from keras_rl_parallel.common.arrays import Array

# How a segment ends.
OPEN = 0  # The episode goes on in a later chunk.
TERMINATED = 1  # Nothing follows, so nothing bootstraps.
CUT = 2  # Truncated: bootstraps from the final observation.
FINAL = 3  # Terminated, and the final observation is kept all the same.


@dataclasses.dataclass(frozen=True)
class Chunk:
    """N steps, laid out as S segments. A segment is consecutive steps of one episode."""

    observations: Array  # [N, ...], each the one that the action was chosen on
    actions: Array  # [N, ...]
    rewards: Array  # [N]
    lengths: Array  # [S]
    endings: Array  # [S]
    final_observations: Array  # [S, ...], what each segment's last step led to
    streams: Array  # [S], which env copy
    continues: Array  # [S], whether it goes on from that copy's last OPEN segment
    masked: Array | None = None  # [N, actions], what a mask ruled out
    final_masked: Array | None = None  # [S, actions]
    discounts: Array | None = None  # [N], the env's own, which multiply gamma
    extras: dict[str, Array] = dataclasses.field(default_factory=dict)  # [N, ...], by name

    def __len__(self) -> int:
        return len(self.actions)
