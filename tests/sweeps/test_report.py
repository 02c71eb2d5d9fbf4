"""What a sweep's report shows, from made-up scores."""

import re

import pytest
import toy_envs
from matplotlib.figure import Figure
from sweep_fixtures import defined, profiled, scored

import keras_rl_parallel as krp
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.records import Score
from keras_rl_parallel.sweeps.views import plots, report

FOLDER = SweepFolder.at("sweep")


@pytest.mark.parametrize(
    ("seeds", "is_green", "advice"),
    [
        ([[0, 0]] * 3, False, "Nothing is clearly better than chance"),
        ([[1], [3], [9]], False, "Nothing is clearly better than chance"),
        ([[9], [9], [9.1]], True, r"Take #0 a with <code>result.best\(\)"),
        ([[3], [4], [19]], False, "Every seed of #0 a is above chance"),
    ],
)
def test_only_a_leader_above_chance_is_green_and_the_page_ends_with_advice(seeds, is_green, advice):
    _, record = scored(seeds, [[-1, -1]] * 3)
    record.is_finished, record.candidates[1].trials[0].steps = True, 10
    page = report.page(record, FOLDER)
    assert ('class="lead"' in page) == is_green and not re.search(r"± 0[^.]", page)
    assert re.search(f"What to do next</h2><ul><li>{advice}.*</li></ul></body>", page)
    assert "finalists trained for 70 to 100 steps" in page


def test_agents_keep_their_colours_from_env_to_env_and_intervals_stay_on_the_axes():
    agents, envs = {"a": krp.D3QN, "b": krp.PPO}, (toy_envs.Match, toy_envs.Recall)
    record = profiled(defined(agents=agents, envs=envs, seeds=2))
    for candidate, level in zip(record.candidates, (9, 3, 3, 9), strict=True):
        for trial in candidate.trials:
            trial.score = Score([level + trial.seed], 0, 0, 0, "fresh", "best.keras")
    first, _, second, _ = plots.draw(record, FOLDER, Figure()).axes
    colours = [[each[0].get_color() for each in axes.containers] for axes in (first, second)]
    assert colours[0] == colours[1][::-1] and len({*colours[0]}) == 2
    for bars in first.containers:
        ((low, _), (high, _)), (left, right) = bars[2][0].get_segments()[0], first.get_xlim()
        assert left < low < high < right and high - low > 8
