"""Lets Optuna propose a candidate's settings from the results of those that went before it."""

import collections

from keras_rl_parallel.sweeps.definition import Definition
from keras_rl_parallel.sweeps.folder import SweepFolder
from keras_rl_parallel.sweeps.ranking import score_of
from keras_rl_parallel.sweeps.records import Candidate, Round, SweepRecord

_LEAST_RESULTS = 4  # With fewer, a candidate keeps the settings that were drawn at random.


class Proposer:
    """Acts in a sweep's first round, for agents whose settings include a range.

    A candidate learns from those that are at least `lag` places before it, and waits until they
    are scored. So the proposals do not depend on which trial happens to finish first.
    """

    def __init__(
        self, definition: Definition, record: SweepRecord, folder: SweepFolder, round: Round
    ) -> None:
        self._definition = definition
        self._open: dict[int, list[Candidate]] = {}  # From a candidate to all before it.
        earlier: dict[tuple[str, str], list[Candidate]] = collections.defaultdict(list)
        for each in record.candidates if round.number == 0 else ():
            has_begun = any(
                t.round >= 0 or folder.trial(each, t.seed).path.exists() for t in each.trials
            )
            if each.trials and not has_begun and definition.space.has_range(each.settings):
                self._open[each.number] = list(earlier[each.agent, each.env])
            earlier[each.agent, each.env].append(each)

    def is_ready(self, candidate: Candidate, lag: int) -> bool:
        sources = [each for each in self._sources(candidate, lag) if each.status == "training"]
        return all(trial.round >= 0 or trial.error for each in sources for trial in each.trials)

    def propose(self, candidate: Candidate, lag: int) -> bool:
        """Call before its first job. Return whether its settings have changed."""
        sources = self._sources(candidate, lag)
        taken = [each.settings for each in self._open.pop(candidate.number, [])]
        results = [(c.settings, score) for c in sources if (score := score_of(c)) is not None]
        if len(results) < _LEAST_RESULTS:
            return False
        seed = self._definition.options.seed_list[0] + candidate.number
        if (settings := self._definition.space.propose(results, seed)) in taken:
            return False
        candidate.settings = settings
        return True

    def _sources(self, candidate: Candidate, lag: int) -> list[Candidate]:
        earlier = self._open.get(candidate.number, [])
        count = len(earlier) - (lag - 1)
        return earlier[:count] if count >= _LEAST_RESULTS else []
