"""The Ray actor that holds a placement on a node, and runs one child process there at a time.

The child is the same process as on the calling machine, so a crash or a hang in it costs no Ray
worker. This module imports only what Ray itself brings: it must start on a node that lacks more.
"""

import dataclasses
import os
import shutil
import tempfile
import threading
import time
import uuid
from pathlib import Path

from keras_rl_parallel.common.machine import CLOSE_SECONDS
from keras_rl_parallel.common.user_code import (
    COPIES_FOLDER,
    COPIES_VARIABLE,
    SCRATCH_VARIABLE,
    copy_under,
)
from keras_rl_parallel.runtime import channel
from keras_rl_parallel.runtime.cluster.messages import (
    LOST_SECONDS,
    Assembly,
    Call,
    Deliver,
    Layout,
    ProcessUpdate,
    Start,
)
from keras_rl_parallel.runtime.local import LocalProcess, Reaper
from keras_rl_parallel.runtime.process import Exit, Listener

_ANSWER_SECONDS = 1.0
_MOST_WAITING_BYTES = 4 << 20
_MOST_OUTPUT_BYTES = 256 << 10
# Measuring takes a look at every process, and a run needs it only until its plan is settled.
_MEASURED_DELIVERIES = 64


class _Generation:
    """One child, and what it has said that is not fetched yet."""

    def __init__(self, start: Start, marker: str, reaper: Reaper) -> None:
        self.number = start.generation
        self.deliveries = 0
        self._changed = threading.Condition()
        self._payloads: list[bytes] = []
        self._exit_code: int | None = None
        self._is_told = self._is_unwanted = self._is_replaced = False
        self._output = b""
        listener = Listener(self._hear, self._note_end)
        self.child = LocalProcess(
            start.spec, listener, self._keep_output, f"{marker}/{start.generation}/", reaper
        )

    def update(self) -> ProcessUpdate:
        with self._changed:
            self._changed.wait_for(self._has_update, _ANSWER_SECONDS)
            payloads, self._payloads, code = self._payloads, [], self._exit_code
            output, self._output = self._output, b""
            self._is_told = code is not None
            self._changed.notify_all()
        is_measured = payloads and self.deliveries <= _MEASURED_DELIVERIES
        usage = (self.child.cpu_seconds(), self.child.memory()) if is_measured else None
        return ProcessUpdate(self.number, payloads, output, usage, code)

    def end(self, seconds: float = 0.0) -> None:
        with self._changed:
            self._is_unwanted = True
            self._changed.notify_all()
        if not self.child.is_cleared:
            self.child.clear(seconds)

    def give_way(self) -> None:
        """Let whoever waits for its updates turn to its successor."""
        with self._changed:
            self._is_replaced = True
            self._changed.notify_all()

    def _has_update(self) -> bool:
        has_ended = self._exit_code is not None and not self._is_told
        return bool(self._payloads) or has_ended or self._is_replaced

    def _has_space(self) -> bool:
        return self._is_unwanted or sum(map(len, self._payloads)) < _MOST_WAITING_BYTES

    def _hear(self, payload: bytes) -> None:
        with self._changed:
            self._payloads.append(payload)
            self._changed.notify_all()
            self._changed.wait_for(self._has_space)  # The child goes at the network's pace.

    def _note_end(self, ending: Exit) -> None:
        with self._changed:
            self._exit_code = ending.code
            self._changed.notify_all()

    def _keep_output(self, output: bytes) -> None:
        with self._changed:
            self._output = (self._output + output)[-_MOST_OUTPUT_BYTES:]


class Relay:
    """Runs one child at a time. Ray calls `carry_out` and `fetch` from two threads."""

    def __init__(self, layout: Layout, has_gpus: bool) -> None:
        copies = Path(__file__).parents[3] / COPIES_FOLDER
        folder = copy_under(copies, Path(layout.folder))
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = str(folder)
        self._import_path = tuple(str(copy_under(copies, Path(p))) for p in layout.import_path)
        self._scratch = Path(tempfile.mkdtemp(prefix="krp-"))
        self._overrides = {COPIES_VARIABLE: str(copies), SCRATCH_VARIABLE: str(self._scratch)}
        self._overrides |= {} if has_gpus else {"CUDA_VISIBLE_DEVICES": "-1"}
        self._marker = uuid.uuid4().hex
        self._reaper = Reaper(self._marker, is_orphan=True)
        self._generation: _Generation | None = None
        self._has_started = threading.Event()
        self._asked_at = time.monotonic()
        threading.Thread(target=self._end_if_abandoned, daemon=True).start()

    def node_id(self) -> str:
        import ray

        self._asked_at = time.monotonic()
        return ray.get_runtime_context().get_node_id()

    def carry_out(
        self, steps: list[Start | Deliver | Call], keys: list[int], *shared: bytes
    ) -> None:
        """Ray has fetched `shared`, the parts with those keys, from its object store."""
        parts = dict(zip(keys, shared, strict=True))
        for step in steps:
            if isinstance(step, Start):
                self._start(step)
                continue
            assert self._generation is not None
            if isinstance(step, Deliver):
                whole = Assembly(step.payload, {key: parts[key] for key in step.keys})
                self._generation.deliveries += 1
                self._generation.child.send(channel.encode(whole) if step.keys else step.payload)
            elif step.name == "clear":
                self._generation.end(**step.options)
            else:
                getattr(self._generation.child, step.name)(**step.options)

    def fetch(self) -> ProcessUpdate | None:
        self._asked_at = time.monotonic()
        self._has_started.wait(_ANSWER_SECONDS)
        return self._generation.update() if self._generation else None

    def close(self, seconds: float) -> None:
        """Give the child so long to close its envs."""
        if generation := self._generation:
            generation.child.dismiss()
            generation.child.wait(seconds)
            generation.end()
        self._reaper.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _start(self, start: Start) -> None:
        spec = dataclasses.replace(
            start.spec,
            overrides=self._overrides | start.spec.overrides,
            import_path=self._import_path,
            folder=self._folder,
        )
        if last := self._generation:
            last.end()
        self._generation = _Generation(start._replace(spec=spec), self._marker, self._reaper)
        self._has_started.set()
        if last:
            last.give_way()

    def _end_if_abandoned(self) -> None:
        """Its successor has the same env indices, so it must not linger behind a broken link."""
        while time.monotonic() - self._asked_at < LOST_SECONDS:
            time.sleep(1)
        self.close(CLOSE_SECONDS)
        os._exit(1)
