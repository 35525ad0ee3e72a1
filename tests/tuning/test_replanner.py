"""The re-planner on a made-up machine, whose clock moves by what each plan is said to cost."""

import random

import pytest

import fatsimd
from fatsimd.tuning.profiles.recorder import Recorder
from fatsimd.tuning.profiles.replanner import Candidate, Replanner, ReplannerConfig

CONFIG = ReplannerConfig(window_seconds=1, window_calls=50, pairs=32, test_seconds=20, retest_seconds=5)


class Machine:
    def __init__(self, costs, candidates=None, noise=0.05, seed=0):
        """A plan is a name, and `costs` has its milliseconds for each unit of size."""
        self.costs, self.noise, self.random = costs, noise, random.Random(seed)
        self.now, self.ran, self.recorder = 0.0, [], Recorder("work", ("size",))
        candidates = candidates or [Candidate("new", lambda plan: None if plan == "new" else "new")]
        options = {"config": CONFIG, "timer": lambda: self.now, "background": lambda work: work()}
        self.replanner = Replanner("old", self.recorder.profile, lambda profile: candidates, **options)

    def work(self, calls, sizes=(10,)):
        for _ in range(calls):
            size = self.random.choice(sizes)
            self.ran.append(plan := self.replanner.begin(size))
            cost = self.costs.get((plan, size)) or self.costs[plan]
            self.now += (seconds := cost * size / 1000 * self.random.lognormvariate(0, self.noise))
            self.recorder.shape((size,), 1, int(1e9 * seconds))
            self.replanner.end()
        return [decision["kind"] for decision in self.replanner.receipt()["decisions"]]


def test_a_faster_plan_is_promoted_watched_and_rolled_back():
    machine, heard = Machine({"old": 1.0, "new": 0.8}), []
    with fatsimd.subscribe(heard.append):
        assert machine.work(3000) == ["tuning_started", "tuning_promoted"]
        assert machine.replanner.plan == "new" and 0 < machine.ran[1000:].count("old") < 50
        machine.costs["new"] = 1.3
        assert machine.work(4000)[2:] == ["regression"]
    assert machine.ran[-200:] == ["old"] * 200 and machine.replanner.receipt()["swaps"] == 2
    assert [event.kind for event in heard] == ["tuning_started", "tuning_promoted", "regression"]
    assert heard[1].details["low"] < 1.25 < heard[1].details["high"]


def test_a_slower_plan_is_rejected_early():
    machine = Machine({"old": 1.0, "new": 2.0})
    assert machine.work(1000) == ["tuning_started", "tuning_rejected"]
    assert machine.ran.count("new") == 9


def test_noise_is_no_gain():
    for seed in range(20):
        machine = Machine({"old": 1.0, "new": 1.0}, noise=0.3, seed=seed)
        assert machine.work(300, (1, 10, 100)) == ["tuning_started", "tuning_rejected"]


def test_like_is_compared_with_like():
    """The sizes differ a hundredfold, and the plans by a tenth."""
    assert Machine({"old": 1.0, "new": 0.9}).work(300, (1, 10, 100))[-1] == "tuning_promoted"


def test_a_gain_on_many_short_calls_does_not_hide_a_loss_on_the_long_ones():
    machine = Machine({"old": 1.0, "new": 0.5, ("new", 200): 1.2})
    assert machine.work(300, (1, 1, 1, 200)) == ["tuning_started", "tuning_rejected"]


def test_only_drift_starts_another_round():
    machine = Machine({"old": 1.0, "new": 1.5, ("new", 40): 0.5})
    assert machine.work(3000) == ["tuning_started", "tuning_rejected"]
    assert machine.work(500, (40,))[-1] == "tuning_promoted"


def test_a_candidate_that_fails_or_gets_no_work_holds_nothing_up():
    def failing(plan):
        raise MemoryError

    rare = Candidate("rare", lambda plan: "rare", lambda size: size == 99)
    machine = Machine({"old": 1, "new": 0.5}, [Candidate("", failing), rare, Candidate("", lambda _: "new")])
    machine.work(2500)
    reasons = [decision.get("reason") for decision in machine.replanner.receipt()["decisions"]]
    assert (reasons[1:], machine.replanner.plan) == (["failed", "budget", None], "new")


def test_rare_work_is_judged_on_the_pairs_that_came_in_time():
    machine = Machine({"old": 1.0, "new": 0.5}, [Candidate("", lambda _: "new", lambda size: size == 11)])
    assert machine.work(2500, (11, *[10] * 50))[-1] == "tuning_promoted"
    assert 8 <= machine.replanner.receipt()["decisions"][-1]["pairs"] < CONFIG.pairs


def test_the_work_never_waits_for_the_background():
    machine, waiting = Machine({"old": 1.0, "new": 0.5}), []
    machine.replanner._background = waiting.append
    assert machine.work(1000) == [] and len(waiting) == 1
    waiting.pop()()
    assert machine.work(100) == ["tuning_started"]
    assert machine.ran[-100:].count("new") == pytest.approx(50, abs=1)
