"""A trial's folder on two machines."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import write

from keras_rl_parallel.sweeps.folder_sync import FilePiece, FolderSync

pytestmark = pytest.mark.skipif(os.name == "nt", reason="clusters need Linux")


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(f.relative_to(folder)): f.read_bytes() for f in files if ".arriving" not in f.parts}


def test_synced_folders_agree_after_random_changes_on_either_side_and_send_only_those():
    rng, sides = np.random.default_rng(0), [FolderSync("k", Path(name)) for name in "ab"]
    for _ in range(40):
        source, target = rng.permutation(sides)
        before, sent = contents(source.folder), []
        for number in rng.choice(8, 3).tolist():
            file = source.folder / f"in {number % 2}" / f"é{number}.{['json', 'npz'][number > 3]}"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.unlink(missing_ok=True)
            if size := rng.choice([0, 9, 99, 3 << 20], p=[0.3, 0.3, 0.3, 0.1]):
                file.write_bytes(rng.bytes(size))
        source.send(sent.append)
        for message in sent:
            target.take(pickle.loads(pickle.dumps(message)))
        after = contents(source.folder)
        assert contents(target.folder) == after
        changed = {name for name in after if before.get(name) != after[name]}
        assert {message.name for message in sent if isinstance(message, FilePiece)} == changed


def test_synced_folder_holds_a_whole_checkpoint_whenever_the_link_breaks_or_the_run_writes_on():
    def checkpoint(number):
        write(f"node/checkpoints/{number}.npz", "arrays")
        write(f"node/checkpoints/{number}.json", json.dumps([f"{number}.npz"]))
        for old in Path("node/checkpoints").glob(f"{number - 1}.*"):
            old.unlink()

    def post(message):
        home.take(message)
        markers = list(Path("home/checkpoints").glob("*.json"))
        assert len(markers) == 1 and markers[0].with_suffix(".npz").read_text() == "arrays"
        if written := next(later, None):
            checkpoint(written)

    node, home, later = FolderSync("k", Path("node")), FolderSync("k", Path("home")), iter([3, 4])
    checkpoint(1)
    write("node/logs/owner-1.json", "{}")
    write("node/best/.half-written.keras", "")
    node.send(home.take)
    checkpoint(2)
    write("home/notes.txt", "the user's")
    node.send(post)
    shutil.rmtree("node")
    assert sorted(contents("home")) == ["checkpoints/4.json", "checkpoints/4.npz", "notes.txt"]
