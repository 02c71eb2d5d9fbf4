"""The names, arguments and flags that a release has offered stay as they are."""

import configparser

import public_api
from helpers import ROOT

RELEASED = ROOT / "tests/released"


def test_no_public_name_argument_or_flag_is_lost_or_added_unawares():
    now, released = public_api.lines(), set(public_api.FILE.read_text().splitlines())
    assert not released - now, "Programs that use these would break."
    assert not now - released, (
        "Hide these, or run tests/support/public_api.py to keep them for good."
    )


def test_the_oldest_versions_that_are_tested_are_those_declared():
    (setup := configparser.ConfigParser()).read(RELEASED.parents[1] / "setup.cfg")
    pins = (RELEASED.parents[1] / ".ci/oldest.txt").read_text().split("\n\n")[0].splitlines()[1:]
    floors = {pin.replace("==", ">=").removesuffix(".0") for pin in pins}
    declared = {line.partition(",")[0] for line in setup["options"]["install_requires"].split()}
    assert len(floors) == 4 and floors <= declared
