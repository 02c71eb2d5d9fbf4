"""Notices a fork of a process in which TensorFlow has started, as it would hang in the child."""

import os
import sys

_is_forked = False


def _note_fork() -> None:
    global _is_forked
    context = getattr(sys.modules.get("tensorflow.python.eager.context"), "_context", None)
    _is_forked |= getattr(context, "_initialized", False)


def refuse_forked_tensorflow() -> None:
    if _is_forked:
        raise RuntimeError(
            "This process is a fork of one that has used TensorFlow, which cannot run in a fork. "
            'Start processes with `multiprocessing.get_context("spawn")`, or use `krp.sweep` to '
            "train several seeds or settings at once."
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
