import warnings

from keras_rl_parallel.callbacks.base import BuiltIn, Logs

_PATIENCE_EPISODES = 50


class FlatReturnsWarning(BuiltIn):
    """Internal: warns once if a run's first episodes all score the same.

    Equal returns later on are no cause for alarm: a solved task often gives them. Nor is a
    reward for a goal that episodes reach at different times, as the discount favours the quicker.
    """

    def on_episode_end(self, episode: int, logs: Logs) -> None:
        if episode + 1 != _PATIENCE_EPISODES:
            return
        columns = self.agent.history.history
        pays_for_a_goal = logs["episode_return"] and len(set(columns["episode_length"])) > 1
        if len(set(columns["episode_return"])) == 1 and not pays_for_a_goal:
            warnings.warn(
                f"All {_PATIENCE_EPISODES} episodes so far had the same return, "
                f"{logs['episode_return']:g}, so there may be nothing to learn from. Likely "
                "causes: the env ignores the action; the reward is constant; or the goal is too "
                "rare to reach by chance before the time limit (reward progress towards it, or "
                "raise `max_episode_steps` or `epsilon_decay_steps`).",
                stacklevel=1,
            )
