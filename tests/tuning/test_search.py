"""The search, on an invented machine: its kernels cost what a test says, and its time is made up."""

import random
import statistics
from array import array
from dataclasses import dataclass, field

import pytest

from fatsimd._errors import UnsupportedError
from fatsimd.core.sensors import Reading
from fatsimd.tuning.benchmarks import Benchmark, Harness
from fatsimd.tuning.search import Registry, Workload, search
from fatsimd.tuning.settings import Setting

UP, DOWN = SITES = "matmul.q4_0 128x64", "matmul.q8_0 64x128"


@dataclass
class Machine:
    """Each hook is given a site and its setting, with the instruction set that really runs."""

    cost: object = lambda site, setting: 1.0
    cost_in_whole: object = None
    answer: object = lambda site, setting: 1.0
    celsius: object = lambda site, setting: None
    megahertz: object = lambda site, setting: None
    isas: tuple = ("scalar", "avx2", "avx512")
    failing: tuple = ()  # in verification
    refused: bool = False  # AMX, by the OS
    rows: int = 512
    cores: float = 4.0
    noise: float = 0.0
    seed: int = 0
    now: float = 0.0
    banned: list = field(default_factory=list)
    verified: list = field(default_factory=list)
    asked: set = field(default_factory=set)  # the instruction sets that any run requested

    def usable(self, operation):
        return [isa for isa in self.isas if f"{operation}.{isa}" not in self.banned]

    def verifies(self, kernel):
        self.verified.append(kernel)
        if self.refused and kernel.endswith(".amx"):
            raise UnsupportedError(f"{kernel} may not run")
        return kernel not in self.failing

    def benchmark(self, settings, cost):
        result = array("f", [0] * len(settings))

        def run():
            for index, (site, setting) in enumerate(settings.items()):
                usable = self.usable(site.split()[0])
                default = [isa for isa in usable if isa != "amx"][-1]
                isa = setting.isa if setting.isa in usable else default
                self.asked.add(setting.isa)
                self.last = site, Setting(**setting.changes | {"isa": isa})
                self.now += 0.01 * cost(*self.last) * self.random.lognormvariate(0, self.noise)
                result[index] = self.answer(*self.last)

        return Benchmark(run, result)

    def search(self, budget=90, shape="vector", baseline=()):
        self.random = random.Random(self.seed)

        def whole(settings):
            every = {site: settings.get(site, Setting()) for site in SITES}
            return self.benchmark(every, self.cost_in_whole or self.cost)

        sites = {
            site: lambda setting, site=site: self.benchmark({site: setting}, self.cost) for site in SITES
        }
        harness = Harness(
            lambda: self.now,
            lambda: self.now * self.cores,
            lambda: Reading(self.megahertz(*self.last)),
            lambda: Reading(self.celsius(*self.last)),
        )
        registry = Registry(self.banned.append, self.usable, self.verifies)
        workload = Workload(shape, 4, sites, whole, whole({}), rows=self.rows)
        return search(workload, dict(baseline), budget, registry, harness)


def reasons(outcome, **fields):
    return {row["reason"] for row in outcome.rejected if fields.items() <= row.items()}


def faster_with(factor=0.8, only=None, **fields):
    return lambda site, s: factor if fields.items() <= s.changes.items() and only in (None, site) else 1.0


@pytest.mark.parametrize(("shape", "fields"), [("vector", {"prefetch": 2048}), ("tile", {"tile": 96})])
def test_a_real_gain_is_found_through_noise_and_only_where_it_is(shape, fields):
    outcome = Machine(faster_with(only=UP, **fields), noise=0.03, seed=1).search(shape=shape)
    assert outcome.settings == {UP: Setting(**fields)}
    assert outcome.gain.low < 2 / 1.8 < outcome.gain.high  # as it is for 95% of the seeds
    assert reasons(outcome, site=DOWN, **fields) == {"no_gain"}


def test_the_gain_is_unbiased_and_its_interval_has_the_stated_coverage():
    cost = faster_with(only=UP, prefetch=2048)
    gains = [Machine(cost, noise=0.03, seed=seed).search(4).gain for seed in range(60)]
    assert sum(gain.low < 2 / 1.8 < gain.high for gain in gains) >= 52  # 57 are expected
    assert statistics.geometric_mean(gain.estimate for gain in gains) == pytest.approx(2 / 1.8, rel=0.003)


def test_width_and_threads_are_chosen_together():
    def cost(site, setting):  # either change alone is a loss
        return {("avx512", None): 1.0, ("avx2", 2): 0.7}.get((setting.isa, setting.threads), 1.3)

    assert Machine(cost).search().settings == dict.fromkeys(SITES, Setting("avx2", 2))


def test_a_wide_set_is_gated_by_shape():
    def cost(site, setting):
        return 1.0 if setting.isa == "avx512" else 0.8 if site == DOWN else 1.5

    assert Machine(cost).search().settings == {DOWN: Setting("avx2")}


def test_noise_alone_promotes_nothing():
    assert [Machine(noise=0.3, seed=seed).search(10).settings for seed in range(20)] == [{}] * 20


def test_a_gain_that_the_whole_does_not_show_is_dropped():
    outcome = Machine(faster_with(prefetch=256), faster_with(1.1, prefetch=256)).search()
    assert (outcome.settings, reasons(outcome, prefetch=256)) == ({}, {"not_confirmed"})


def test_a_stored_setting_that_has_become_slow_is_replaced():
    outcome = Machine(faster_with(1.3, prefetch=256)).search(baseline={UP: Setting(prefetch=256)})
    assert outcome.settings == {}
    assert outcome.gain.low > 1


def test_a_busy_machine_does_not_talk_it_into_fewer_threads():
    outcome = Machine(faster_with(threads=1), cores=1.5).search()
    assert (outcome.settings, reasons(outcome, threads=1)) == ({}, {"machine_busy"})


@pytest.mark.parametrize("wrong", ["avx2", "avx512"], ids=["candidate", "baseline"])
def test_a_wrong_kernel_is_banned_however_fast(wrong):
    machine = Machine(faster_with(0.5, isa=wrong), answer=faster_with(1.0000001, only=UP, isa=wrong))
    outcome = machine.search()
    assert machine.banned == [f"matmul.q4_0.{wrong}"]
    assert reasons(outcome, site=UP, isa=wrong) == {"wrong_result"}
    assert outcome.settings.get(UP, Setting()).isa != wrong


def test_a_kernel_that_fails_verification_is_banned_though_it_has_no_rival():
    machine = Machine(isas=("scalar", "avx2"), failing=("matmul.q8_0.avx2",))
    assert reasons(machine.search(), site="matmul.q8_0") == {"wrong_result"}
    assert machine.banned == ["matmul.q8_0.avx2"]


def test_the_signs_of_nans_are_no_wrong_result():
    machine = Machine(answer=lambda site, setting: float("nan" if setting.isa == "avx2" else "-nan"))
    assert "wrong_result" not in reasons(machine.search())


SENSORS = {
    "thermal_pressure": lambda hot: {"celsius": lambda site, setting: 97 if hot(setting) else 70},
    "clock_drop": lambda hot: {"megahertz": lambda site, setting: 2100 if hot(setting) else 3000},
}


@pytest.mark.parametrize("reason", SENSORS)
def test_a_wide_set_under_pressure_stays_only_if_it_is_faster_even_so(reason):
    sensors = SENSORS[reason](lambda setting: setting.isa == "avx512")
    outcome = Machine(faster_with(0.995, isa="avx2"), **sensors).search()
    assert outcome.settings == dict.fromkeys(SITES, Setting("avx2"))
    assert reasons(outcome, isa="avx512") == {reason}
    assert Machine(faster_with(isa="avx512"), **sensors).search().settings == {}


@pytest.mark.parametrize("reason", SENSORS)
def test_a_candidate_under_pressure_is_not_promoted(reason):
    sensors = SENSORS[reason](lambda setting: setting.prefetch == 2048)
    outcome = Machine(faster_with(prefetch=2048), **sensors).search()
    assert (outcome.settings, reasons(outcome, prefetch=2048)) == ({}, {reason})


def test_a_wide_set_that_only_wins_short_runs_is_gated():
    outcome = Machine(faster_with(isa="avx512"), faster_with(1.2, isa="avx512")).search()
    assert outcome.settings == dict.fromkeys(SITES, Setting("avx2"))
    assert reasons(outcome, isa="avx512") == {"slower_sustained"}


WITH_AMX = ("scalar", "sse41", "avx2", "avx512", "avx512vnni", "amx")


def test_amx_runs_prompts_only_where_it_is_verified_and_wins():
    machine = Machine(faster_with(0.5, only=UP, isa="amx"), isas=WITH_AMX)
    outcome = machine.search(shape="tile")
    assert outcome.settings == {UP: Setting("amx")}
    assert reasons(outcome, site=DOWN, isa="amx") == {"no_gain"}
    assert "matmul.q4_0.amx" in machine.verified
    assert "avx512vnni" not in machine.asked  # it is the baseline, which needs no request


@pytest.mark.parametrize(("shape", "rows"), [("vector", 512), ("tile", 15)])
def test_amx_is_not_even_asked_for_with_few_rows(shape, rows):
    machine = Machine(faster_with(0.5, isa="amx"), isas=WITH_AMX, rows=rows)
    assert machine.search(shape=shape).settings == {}
    assert "amx" not in machine.asked
    assert not [kernel for kernel in machine.verified if kernel.endswith(".amx")]


def test_a_refusal_of_amx_is_a_rejection():
    machine = Machine(faster_with(0.5, isa="amx"), isas=WITH_AMX, refused=True)
    outcome = machine.search(shape="tile", baseline={UP: Setting("amx")})
    assert (outcome.settings, machine.banned) == ({}, [])
    assert [row["reason"] for row in outcome.rejected if row.get("isa") == "amx"] == ["os_lacks_support"]


def test_a_wrong_amx_kernel_is_banned_before_it_runs():
    machine = Machine(faster_with(0.5, isa="amx"), isas=WITH_AMX, failing=("matmul.q4_0.amx",))
    assert machine.search(shape="tile").settings == {DOWN: Setting("amx")}
    assert machine.banned == ["matmul.q4_0.amx"]


def test_amx_is_not_blamed_for_a_wrong_default():
    machine = Machine(answer=faster_with(2.0, only=UP, isa="avx512vnni"), isas=WITH_AMX)
    machine.search(shape="tile")
    assert machine.banned == ["matmul.q4_0.avx512vnni"]


@pytest.mark.parametrize(
    ("isas", "compared"),
    [
        (("scalar", "sse41", "avx2"), set()),
        (("scalar", "sse41", "avx2", "avx512"), {"avx2"}),
        (("scalar", "neon", "dotprod", "i8mm"), {"dotprod"}),
    ],
)
def test_sets_that_cannot_win_get_no_time(isas, compared):
    machine = Machine(isas=isas)
    machine.search()
    assert machine.asked == {None, *compared}
    assert {kernel.rpartition(".")[2] for kernel in machine.verified} == {isas[-1], *compared}


def test_a_ban_brings_the_next_set_into_verification():
    machine = Machine(isas=("scalar", "sse41", "avx2"), failing=("matmul.q8_0.avx2", "matmul.q8_0.sse41"))
    machine.search()
    assert machine.banned == list(machine.failing)


@pytest.mark.parametrize("budget", [0.2, 0.6, 1, 3, 90])
def test_the_budget_holds(budget):
    machine = Machine(faster_with(prefetch=512), noise=0.05)
    outcome = machine.search(budget)
    assert machine.now <= 1.05 * budget
    assert ("budget" in reasons(outcome)) == (budget < 90)
    assert (outcome.seconds_needed is not None) == (budget == 0.2)
