"""The parts that measure steps a second, start-up and scaling."""

from pathlib import Path

from benchmarks.common import peers
from benchmarks.common.comparison import Entry, Line, compare, interleaved, median, spread
from benchmarks.common.rows import BENCHMARKS, Rows

RATE = "steps_per_second"
# The fastest peer for each workload, and the multiple of its speed to reach.
TARGETS = {
    "small": ("sbx", 3),
    "wide": ("sbx", 1.6),
    "td3": ("sbx", 1.4),
    "sac": ("sbx", 1.4),
    "sac64": ("rltools", 2.5),
    "minatar": ("stable_baselines3", 2.5),
    "atari": ("stable_baselines3", 1.3),
}
SLOWER_PEERS = {
    "small": {"stable_baselines3": 18, "tf_agents": 15},
    "wide": {"stable_baselines3": 3},
    "td3": {"stable_baselines3": 2.2},
    "sac": {"stable_baselines3": 2.2},
}
# Vectorised envs, and env steps between two rounds of updates.
PEER_SETTINGS = {
    "small": [(64, 1024), (256, 4096)],
    "wide": [(16, 256), (64, 1024)],
    "td3": [(1, 2), (32, 64)],
    "sac": [(1, 2), (32, 64)],
    "minatar": [(4, 4), (32, 256)],
    "atari": [(1, 4), (8, 64)],
}
TRIAL_SECONDS, TIMED_SECONDS = 2, 6


def ours(workload: str, **options: object) -> Entry:
    return Entry("speed/our_row.py", {"workload": workload, **options})


def fastest(rows: Rows, workload: str, library: str, root: Path) -> Entry:
    python = peers.python_for(library, root)
    if library == "rltools":  # It has one env and one thread.
        inputs = {"workload": workload, "envs": 1, "seconds": TIMED_SECONDS}
        return Entry("speed/rltools_row.py", inputs, python)
    script = "speed/tf_agents_row.py" if library == "tf_agents" else "speed/peer_row.py"

    def rate(setting: dict) -> float:
        return rows.measure(
            BENCHMARKS / script, setting | {"seconds": TRIAL_SECONDS, "seed": 0}, python
        )[RATE]

    base = {"workload": workload, "library": library, "threads": 2}
    settings = [base | {"envs": n, "steps_per_round": s} for n, s in PEER_SETTINGS[workload]]
    best = max(settings, key=rate)
    if library == "stable_baselines3":  # The others choose their own threads.
        best = max(best, best | {"threads": 1}, key=rate)
    return Entry(script, best | {"seconds": TIMED_SECONDS}, python)


def throughput(workload: str, rows: Rows, root: Path) -> list[Line]:
    library, target = TARGETS[workload]
    entries = {workload: ours(workload), "peer": fastest(rows, workload, library, root)}
    if workload in ("td3", "sac"):
        entries[f"{workload} after a small agent"] = ours(workload, after_a_small_agent=True)
    runs = interleaved(rows, entries)
    against = f"steps a second: {_name_of(library, entries['peer'])}"
    peer = runs.pop("peer")
    first, *rest = (compare(f"{name}, {against}", RATE, runs[name], peer, target) for name in runs)
    return [first._replace(rivalry=(workload, library)), *rest]


def ppo(rows: Rows, root: Path) -> list[Line]:
    script, python = "speed/ppo_row.py", peers.python_for("sbx", root)
    entries = {"single": Entry(script, {}), "vector": Entry(script, {"is_vector": True})}
    for library, threads in (("sbx", 2), ("stable_baselines3", 1), ("stable_baselines3", 2)):
        inputs = {"library": library, "threads": threads}
        entries[f"{library} {threads}"] = Entry(script, inputs, python)
    single, vector, sbx, *others = interleaved(rows, entries).values()
    baselines = max(others, key=lambda runs: median(runs, RATE))
    return [
        compare("ppo, steps a second: SBX", RATE, single, sbx, 2.5),
        compare("ppo, steps a second: Stable-Baselines3", RATE, single, baselines, 4),
        compare("ppo on a vector env: on single envs", RATE, vector, single, 1.5),
    ]


def slower_peers(rows: Rows, root: Path) -> list[Line]:
    lines = []
    for workload, targets in SLOWER_PEERS.items():
        entries = {library: fastest(rows, workload, library, root) for library in targets}
        runs = interleaved(rows, entries | {"ours": ours(workload, beside="slower peers")})
        for library, target in targets.items():
            name = f"{workload}, steps a second: {_name_of(library, entries[library])}"
            lines.append(compare(name, RATE, runs["ours"], runs[library], target))
    return lines


def _name_of(library: str, entry: Entry) -> str:
    return f"{peers.NAMES[library]}, {entry.inputs['envs']} env{'s' * (entry.inputs['envs'] > 1)}"


def all_of_d3qn(rows: Rows, root: Path) -> list[Line]:
    entries = {is_all: ours("small", all_of_d3qn=is_all) for is_all in (True, False)}
    return [
        compare("small with all of D3QN: plain", RATE, *interleaved(rows, entries).values(), 0.6)
    ]


def computing(rows: Rows, root: Path) -> list[Line]:
    runs = interleaved(rows, {"auto": ours("computing"), "local": ours("computing", actors=0)})
    return [compare("An env of 2 ms: `actors=0`", RATE, runs["auto"], runs["local"], 1.7)]


def startup(rows: Rows, root: Path) -> list[Line]:
    runs = interleaved(
        rows, {what: Entry("speed/startup_row.py", {"what": what}) for what in ("fit", "import")}
    )
    fits, imports = runs["fit"], [{"update": run["import"]} for run in runs["import"]]
    return [
        Line("Seconds to the first step", spread(fits, "step"), "", median(fits, "step"), 1, True),
        compare(
            "Seconds to the first update: `import tensorflow`",
            "update",
            fits,
            imports,
            1.5,
            most=True,
        ),
    ]


def scale(rows: Rows, root: Path) -> list[Line]:
    entries = {f"replay {n}": ours("small", replay=n, all_of_d3qn=True) for n in (10**6, 10**5)}
    entries |= {f"actors {n}": ours("small", actors=n) for n in (10, 1)}
    large, small, many, one = interleaved(rows, entries).values()
    fields = {"µs a step": "cpu_microseconds_per_step", "MB": "megabytes_beside_storage"}
    pairs = {"A replay of 1,000,000: 100,000": (large, small), "10 actors: 1": (many, one)}
    return [
        compare(f"{name}, the learner's {unit}", field, *pair, 1.15, most=True)
        for name, pair in pairs.items()
        for unit, field in fields.items()
    ]
