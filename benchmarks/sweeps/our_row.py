"""One row: a sweep over the grid."""

import functools
import time

import sweeps_grid as grid

import keras_rl_parallel as krp
from benchmarks.common import rows

given = rows.inputs()
agent = functools.partial(
    krp.D3QN, hidden=grid.HIDDEN, batch_size=grid.BATCH_SIZE, updates_per_step=grid.UPDATES_PER_STEP
)
leaderboard = krp.sweep(
    {"d3qn": agent},
    [grid.ENV],
    space=grid.SPACE,
    steps=grid.STEPS,
    method=given["method"],
    seeds=given["seeds"],
    verbose=0,
).leaderboard
rows.report(
    {
        "seconds": round(time.time() - given["launched_at"], 1),
        "steps": sum(row["steps"] * len(row["seed_scores"]) for row in leaderboard),
        "leaderboard": [
            {
                "settings": ", ".join(map(str, row["settings"].values())),
                "score": round(row["score"], 1),
                "ci95": round(row["ci95"], 1),
            }
            for row in leaderboard
        ],
    }
)
