"""Do the drop-in classes learn as well as plain loops of the same algorithms?

Exits with 1 if a class is worse than its reference beyond chance, or one of keras-rl's other agents
does not learn the task of its usual example.
"""

import argparse
import math
import statistics
import sys

from benchmarks.common.rows import BENCHMARKS, Rows, add_row_flags, print_table

STEPS = {"pylessons": 20_000, "keon": 15_000, "keras-rl": 20_000}
# The env, the steps, and the mark for the median of three seeds. A random policy scores about 22 on
# CartPole, whose mark is that of its first version, and -1,200 on Pendulum.
EXAMPLES = {
    "DDPG": ("Pendulum-v1", 50_000, -250),
    "SARSA": ("CartPole-v1", 50_000, 195),
    "CEM": ("CartPole-v1", 100_000, 195),
    "NAF": ("Pendulum-v1", 50_000, -250),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument(
        "--only", nargs="+", choices=[*STEPS, *EXAMPLES], default=[*STEPS, *EXAMPLES]
    )
    add_row_flags(parser, "drop_in_learning")
    arguments = parser.parse_args()
    rows = Rows(arguments.results, fresh=arguments.fresh)

    def scores(family: str, steps: int, seeds: int, side: str = "ours", **more: str) -> list[float]:
        row = {"family": family, "side": side, "steps": steps} | more
        script = BENCHMARKS / "drop_in_learning/row.py"
        return [rows.measure(script, row | {"seed": seed})["score"] for seed in range(seeds)]

    def shown(values: list[float]) -> str:
        return f"{statistics.fmean(values):.0f} ({', '.join(f'{value:.0f}' for value in values)})"

    lines, all_met = [], True
    for family, steps in STEPS.items():
        if family not in arguments.only:
            continue
        ours, theirs = (scores(family, steps, arguments.seeds, s) for s in ("ours", "reference"))
        error = math.sqrt((statistics.variance(ours) + statistics.variance(theirs)) / len(ours))
        all_met &= statistics.fmean(ours) >= statistics.fmean(theirs) - 2 * error
        lines.append([f"{family}, CartPole-v1", f"{steps:,}", shown(ours), shown(theirs)])
    for name, (env, steps, mark) in EXAMPLES.items():
        if name in arguments.only:
            ours = scores(name, steps, 3, env=env)
            all_met &= statistics.median(ours) >= mark
            lines.append([f"keras-rl {name}, {env}", f"{steps:,}", shown(ours), ""])
    print_table(["Class", "Steps", "Ours: mean (by seed)", "Reference loop"], lines)
    return int(not all_met)


if __name__ == "__main__":
    sys.exit(main())
