"""Carries an episode's last `info` to the calling process, whatever the env put in it."""

import pickle
from typing import Any

import cloudpickle


def pack_info(info: Any) -> dict[str, bytes]:
    if not isinstance(info, dict):
        return {}
    packed = {}
    for key, value in info.items():
        try:
            packed[str(key)] = cloudpickle.dumps(value)
        except Exception:
            packed[str(key)] = pickle.dumps(repr(value))
    return packed


def unpack_info(packed: dict[str, bytes]) -> dict[str, Any]:
    info = {}
    for key, value in packed.items():
        try:
            info[key] = pickle.loads(value)
        except Exception as error:
            info[key] = f"<could not be copied from the actor: {error}>"
    return info
