"""The parts that measure steps a second, start-up and scaling."""

from pathlib import Path

from benchmarks.common import peers
from benchmarks.common.comparison import Entry, Line, compare, interleaved, median, spread
from benchmarks.common.rows import BENCHMARKS, Row, Rows

RATE = "steps_per_second"
TARGETS = {
    "small": {"sbx": 2.5, "stable_baselines3": 18, "tf_agents": 15},
    "wide": {"sbx": 1.3, "stable_baselines3": 3},
    "td3": {"sbx": 1.05, "stable_baselines3": 2.2},
    "sac": {"sbx": 1.05, "stable_baselines3": 2.2},
    "minatar": {"stable_baselines3": 1.3},
    "atari": {"stable_baselines3": 1.3},
}
# Vectorised envs, and env steps between two rounds of updates.
PEER_SETTINGS = {
    "small": [(16, 256), (64, 1024), (256, 4096)],
    "wide": [(16, 256), (64, 1024)],
    "td3": [(1, 2), (32, 64)],
    "sac": [(1, 2), (32, 64)],
    "minatar": [(4, 4), (32, 256)],
    "atari": [(1, 4), (8, 64)],
}
TRIAL_SECONDS, TIMED_SECONDS = 3, 8


def ours(workload: str, **options: object) -> Entry:
    return Entry("speed/our_row.py", {"workload": workload, **options})


def fastest(rows: Rows, workload: str, library: str, root: Path) -> Entry:
    script = "speed/tf_agents_row.py" if library == "tf_agents" else "speed/peer_row.py"
    python = peers.python_for(library, root)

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
    entries = {"ours": ours(workload), "bare": Entry("speed/bare_row.py", {"workload": workload})}
    entries["matrix"] = Entry("speed/matrix_row.py", {"beside": workload})
    entries |= {library: fastest(rows, workload, library, root) for library in TARGETS[workload]}
    entries |= {"all": ours(workload, all_of_d3qn=True)} if workload == "small" else {}
    runs, lines = interleaved(rows, entries), []
    for library, target in TARGETS[workload].items():
        envs = entries[library].inputs["envs"]
        name = f"{workload}, steps a second: {peers.NAMES[library]}, {envs} envs"
        line = compare(name, RATE, runs["ours"], runs[library], target)
        lines.append(line._replace(rivalry=(workload, library)))
    lines.append(compare(f"{workload}: the bare loop", RATE, runs["ours"], runs["bare"], 0.85))
    lines.append(matrix_share(workload, runs))
    if "all" in runs:
        lines.append(compare("small with all of D3QN: plain", RATE, runs["all"], runs["ours"], 0.6))
    return lines


def matrix_share(workload: str, runs: dict[str, list[Row]]) -> Line:
    flops = runs["bare"][0]["flops_per_step"]
    reached = [{"rate": run[RATE] * flops / 1e9} for run in runs["ours"]]
    most = [{"rate": run["flops"] / 1e9} for run in runs["matrix"]]
    return compare(f"{workload}, GFLOP/s: large matrix products", "rate", reached, most, None)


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
