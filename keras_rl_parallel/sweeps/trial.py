"""One job, inside a worker: train a trial on with `fit`, and score it."""

import abc
import contextlib
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.algorithms.format_1 import format_1_defaults
from keras_rl_parallel.callbacks import BestModels, Callback
from keras_rl_parallel.callbacks.base import BuiltInCallback, Logs, Progress, RunInfo
from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.common.errors import EnvError
from keras_rl_parallel.compat.pylessons._agent import redirect_files
from keras_rl_parallel.io.best_models import BestFiles
from keras_rl_parallel.io.files import append_to_journal, read_journal, replacing
from keras_rl_parallel.io.run_folder import RunFolder
from keras_rl_parallel.sweeps.agent_specs import DropInAgentSpec, NativeAgentSpec
from keras_rl_parallel.sweeps.messages import Job, TrialSpec
from keras_rl_parallel.sweeps.options import Scorer
from keras_rl_parallel.sweeps.planning import closing_seconds
from keras_rl_parallel.sweeps.records import SCORED_MODELS, SCORES_FILE, Score
from keras_rl_parallel.training.evaluate import evaluate_run
from keras_rl_parallel.training.evaluations import FIRST_FRESH_SEED
from keras_rl_parallel.training.options import EvaluateOptions
from keras_rl_parallel.training.results import History

_AVERAGED_EPISODES = 50
_NOT_FOR_SCRIPTS = ("envs_per_actor", "eval_every", "eval_episodes")


class JobTimer(BuiltInCallback):
    """Times the training, and ends it early enough for the job to be over in its time."""

    def __init__(self, job: Job, report_steps: Callable[[int], None]) -> None:
        self.has_expired = False
        self._job = job
        self._report_steps = report_steps
        self._started = time.monotonic()
        self._first_step = 0
        self._marks: list[tuple[float, int]] = []  # The first steps, and the latest.

    @property
    def steps_per_second(self) -> float | None:
        seconds = self._marks[-1][0] - self._marks[0][0] if self._marks else 0.0
        return (self._marks[1][1] - self._marks[0][1]) / seconds if seconds > 0.5 else None

    def set_run(self, run_info: RunInfo) -> None:
        """The sweep has a random policy's score already, and writes its own HParams view."""
        super().set_run(run_info)
        run_info.plays_baseline, run_info.hparams = False, {}

    def on_train_begin(self, logs: Logs) -> None:
        self._first_step = logs["step"]

    def on_progress(self, progress: Progress) -> None:
        now, job, history = time.monotonic(), self._job, self.agent.history
        if progress.step > (self._marks[-1][1] if self._marks else self._first_step):
            self._marks[1:] = [(now, progress.step)]
            self._report_steps(progress.step)
        if job.seconds is not None and self._marks:
            recent = history.history["episode_length"][-10:] or [job.profile.episode_length]
            greedy = history.evaluations[-1]["lengths"] if history.evaluations else [0]
            length = max(statistics.fmean(recent), statistics.fmean(greedy))
            closing = closing_seconds(job.profile, job.actors, length, is_final=job.is_final)
            if now - self._started + closing >= job.seconds:
                self.run_info.stop_reason = "the sweep's clock"
                self.has_expired = self.run_info.is_paused = self.agent.stop_training = True


class _BestByScore(BestModels):
    """Ranks by the sweep's score. It writes only now and then, as a round may be short."""

    scorer: Scorer

    def on_evaluation_end(self, logs: Logs) -> None:
        values = list(map(self.scorer, logs["returns"], logs["lengths"], logs["infos"]))
        self.agent.history.evaluations[-1]["scores"] = values
        self.offer(logs["step"], "evaluation", statistics.fmean(values))


class Runner(abc.ABC):
    """Holds a trial's agent."""

    is_reusable = False

    def run(self, spec: TrialSpec, job: Job, timer: JobTimer) -> tuple[History, Score | None]:
        options: dict[str, Any] = {"actors": job.actors, "verbose": 0, "keep_best": 1}
        options |= {name: value for name, value in spec.fit_options.items() if value != "auto"}
        options |= {"steps": job.steps, "run_dir": job.folder, "resume": True}
        if job.profile.shares_simulator:
            options |= {"actors": min(1, options["actors"]), "envs_per_actor": 1}
        if job.earlier and not job.earlier.is_final:
            _keep_model(job, job.earlier, "dropped", overwrite=False)
        history = self._train(spec, job, options | {"callbacks": [*options["callbacks"], timer]})
        score = self._score(spec, job, history)
        return history, self._final(spec, job, score) if score and job.is_final else score

    @abc.abstractmethod
    def _train(self, spec: TrialSpec, job: Job, options: dict[str, Any]) -> History: ...

    @abc.abstractmethod
    def _score(self, spec: TrialSpec, job: Job, history: History) -> Score | None: ...

    @abc.abstractmethod
    def _score_again(self, spec: TrialSpec, job: Job, score: Score) -> None: ...

    def _final(self, spec: TrialSpec, job: Job, score: Score) -> Score:
        """The model gets a file that nothing overwrites, and an earlier, better one stays."""
        self._score_again(spec, job, score)
        earlier, name = job.earlier, self._model_name(job)
        if earlier and (Path(earlier.model).stem == name or earlier.mean > score.mean):
            earlier.latest, earlier.overall = score.latest, score.overall
            return earlier
        _keep_model(job, score, name)
        return score

    @abc.abstractmethod
    def _model_name(self, job: Job) -> str: ...


class NativeRunner(Runner):
    is_reusable = True

    def __init__(self, agent_spec: NativeAgentSpec, spec: TrialSpec, job: Job) -> None:
        self._agent = agent_spec.build(spec.env, job.seed, spec.settings)
        self._run = run_of(self._agent)
        if spec.has_format_1_defaults:
            config, spaces = self._agent.config, spec.env.spaces
            plain = self._run.algorithm.configured(spaces, {}, job.seed).config
            self._run.keep_settings(format_1_defaults(config, spaces, plain))

    def _train(self, spec: TrialSpec, job: Job, options: dict[str, Any]) -> History:
        users = [c for c in options["callbacks"] if isinstance(c, BestModels)]
        best = _BestByScore(*[users[0].k, users[0].format] if users else [options["keep_best"]])
        best.scorer = spec.scorer
        options["callbacks"] = [best, *(c for c in options["callbacks"] if c not in users)]
        if options.get("eval_every", "auto") is None:
            options["eval_every"] = job.steps + 1  # A round's end always has an evaluation.
        self._run.state.fix_terms(job.profile.schedule_steps, job.profile.cap)
        options["eval_episodes"] = job.profile.ranking_episodes
        return self._agent.fit(**options, eval_env=spec.eval_env and spec.eval_env.source)

    def _score(self, spec: TrialSpec, job: Job, history: History) -> Score:
        if not history.evaluations:
            raise EnvError("Faults broke every evaluation episode, so the trial has no score.")
        best = self._run.state.ranking.candidates[0]
        means = [statistics.fmean(logs["scores"]) for logs in history.evaluations]
        # A best model may be newer than the checkpoint that a killed run went on from.
        found: Any = {"scores": [best.score], "mean": best.score}
        for logs, mean in zip(history.evaluations, means, strict=True):
            found = logs if mean == best.score else found
        model = _best_model(job)
        overall = statistics.fmean(means)
        return Score(found["scores"], found["mean"], means[-1], overall, "shared", model)

    def _score_again(self, spec: TrialSpec, job: Job, score: Score) -> None:
        options = EvaluateOptions(
            episodes=job.profile.fresh_episodes,
            actors=job.actors,
            seed=FIRST_FRESH_SEED,
            max_episode_steps=job.profile.cap,
            step_timeout=spec.fit_options.get("step_timeout", "auto"),
            verbose=0,
        )
        env = spec.eval_env or self._run.require_env("evaluate")
        self._agent.restore_best()
        result = evaluate_run(self._run, env, options)
        score.values = list(map(spec.scorer, result.returns, result.lengths, result.infos))
        score.mean_return, score.basis = result.mean, "fresh"

    def _model_name(self, job: Job) -> str:
        return f"step-{self._run.state.ranking.candidates[0].step}"


class _ScoredEpisodes(Callback):
    """A history has no `info`, so what the user's measure makes of it is kept in a file."""

    def __init__(self, job: Job, scorer: Scorer) -> None:
        self._file = RunFolder(job.folder).logs / SCORES_FILE
        self._scorer = scorer

    def on_episode_end(self, episode: int, logs: Logs) -> None:
        value = self._scorer(logs["episode_return"], logs["episode_length"], logs["info"])
        append_to_journal(self._file, {"episode": episode, "score": value})

    def read(self, episodes: int) -> list[float]:
        stored = {entry["episode"]: entry["score"] for entry in read_journal(self._file)}
        return [stored[episode] for episode in range(episodes) if episode in stored]


class DropInRunner(Runner):
    """Runs a PyLessons agent. Only its loop can play, so its training episodes are its score."""

    def __init__(self, agent_spec: DropInAgentSpec, spec: TrialSpec, job: Job) -> None:
        keras.utils.set_random_seed(job.seed % 2**32)
        self._agent = agent_spec.build(spec.env, spec.settings)
        redirect_files(self._agent, job.folder / "files")
        self._scored = _ScoredEpisodes(job, spec.scorer)
        self._steps = 0

    def _train(self, spec: TrialSpec, job: Job, options: dict[str, Any]) -> History:
        options = {name: value for name, value in options.items() if name not in _NOT_FOR_SCRIPTS}
        options["callbacks"] += [self._scored] if spec.scorer.name else []
        with contextlib.closing(self._agent.env):
            return self._agent.run_parallel(**options)

    def _score(self, spec: TrialSpec, job: Job, history: History) -> Score | None:
        returns, self._steps = history.history["episode_return"], history.steps
        values = self._scored.read(len(returns)) if spec.scorer.name else returns
        if not values:
            return None
        count = min(_AVERAGED_EPISODES, (len(values) + 1) // 2)
        recent, model = values[-count:], _best_model(job)
        means = map(statistics.fmean, (returns[-count:], recent, values))
        return Score(recent, next(means), next(means), next(means), "training", model)

    def _score_again(self, spec: TrialSpec, job: Job, score: Score) -> None:
        """Nothing was selected on those episodes, so they are as good as fresh."""

    def _model_name(self, job: Job) -> str:
        return f"step-{self._steps}"


def _best_model(job: Job) -> str:
    return BestFiles(RunFolder(job.folder)).find_best().relative_to(job.folder).as_posix()


def _keep_model(job: Job, score: Score, name: str, *, overwrite: bool = True) -> None:
    best = job.folder / score.model
    score.model = f"{SCORED_MODELS}{name}{best.suffix}"
    if overwrite or not (job.folder / score.model).exists():
        with replacing(job.folder / score.model) as temporary:
            shutil.copyfile(best, temporary)


def new_runner(spec: TrialSpec, job: Job) -> Runner:
    if isinstance(spec.agent_spec, DropInAgentSpec):
        return DropInRunner(spec.agent_spec, spec, job)
    assert isinstance(spec.agent_spec, NativeAgentSpec)
    return NativeRunner(spec.agent_spec, spec, job)
