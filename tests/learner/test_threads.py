import pytest

from keras_rl_parallel.common import machine
from keras_rl_parallel.learner.threads import Load, ThreadCount, current_load


class Machine:
    """Shares its cores evenly among threads and busy processes, on a fake clock."""

    def __init__(self, monkeypatch, cores, quota=None, physical=None, most=64):
        monkeypatch.setattr(machine, "allowed_cores", lambda: set(range(cores)))
        monkeypatch.setattr(machine, "usable_cores", lambda: quota or cores)
        monkeypatch.setattr(machine, "physical_cores", lambda: physical or cores)
        self.cores, self.has_quota = cores, quota is not None
        self.load = Load(0, 0, 0)
        self.count = ThreadCount(most, lambda: self.load.clock, lambda: self.load)

    def settle(self, strangers=0, actors=0):
        for _ in range(20):
            wanted = self.count.current + strangers + actors
            share = min(1, self.cores / wanted)
            ours = share * (self.count.current + actors) * self.has_quota
            self.count.record(self.count.current, share * self.count.current)
            self.load = Load(
                *(a + b for a, b in zip(self.load, [1, share * wanted, ours], strict=True))
            )
            self.count.choose()
        return self.count.current


def test_threads_follow_the_cores_that_others_leave_free(monkeypatch):
    laptop = Machine(monkeypatch, 4)
    assert [laptop.settle(actors=n) for n in (0.1, 1, 3, 8, 0)] == [4, 3, 1, 1, 4]


@pytest.mark.parametrize("busy", [1, 2, 4, 6])
def test_threads_give_way_to_busy_processes_on_a_larger_machine(monkeypatch, busy):
    server = Machine(monkeypatch, 8)
    assert [server.settle(), server.settle(strangers=busy)] == [8, 8 - busy]


def test_an_actor_that_mostly_waits_leaves_both_of_two_cores(monkeypatch):
    assert [Machine(monkeypatch, 2).settle(actors=n) for n in (0.4, 1, 4)] == [2, 1, 1]


def test_a_containers_quota_holds_with_the_actors_in_it(monkeypatch):
    container = Machine(monkeypatch, 64, quota=4)
    assert [container.settle(strangers=20, actors=n) for n in (0, 2)] == [4, 2]


def test_neither_hyperthreads_nor_a_small_update_get_more_threads(monkeypatch):
    assert Machine(monkeypatch, 8, physical=4).settle() == 4
    assert Machine(monkeypatch, 8, most=2).settle() == 2


def test_the_count_can_be_fixed(monkeypatch):
    monkeypatch.setenv("KRP_LEARNER_THREADS", " 3")
    assert Machine(monkeypatch, 2).settle(strangers=5) == 3


@pytest.mark.parametrize("text", ["0", "all", "1.5", "-1", "9999"])
def test_a_bad_count_is_refused(monkeypatch, text):
    monkeypatch.setenv("KRP_LEARNER_THREADS", text)
    with pytest.raises(ValueError, match="KRP_LEARNER_THREADS to be a number of threads"):
        ThreadCount(4)


def test_the_real_load_counts_work():
    before = current_load()
    while (now := current_load()).machine == before.machine and now.clock < before.clock + 30:
        pass
    assert now.machine > before.machine
