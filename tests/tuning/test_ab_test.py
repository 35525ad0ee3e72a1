"""The one A/B test. Its users' tests cover it under noise; these pin its order, its pairing and its stops."""

import itertools

import pytest

from fatsimd.tuning.ab_test import ABTest, Criteria


def run(criteria, speedups, **options):
    """The candidate's samples give those speedups, over and over."""
    return ABTest(criteria).run(lambda: 1.0, itertools.cycle([1 / x for x in speedups]).__next__, **options)


def test_the_order_alternates():
    order = []
    ABTest(Criteria(3, 3)).run(lambda: order.append("A") or 1, lambda: order.append("B") or 1)
    assert "".join(order) == "ABBAAB"


@pytest.mark.parametrize(
    ("speedup", "may_win_early", "pairs"), [(0.5, False, 4), (1.005, False, 4), (2, False, 20), (2, True, 4)]
)
def test_a_loss_stops_it_early_and_a_win_only_if_that_is_allowed(speedup, may_win_early, pairs):
    result = run(Criteria(4, 20, may_win_early=may_win_early), [speedup])
    assert (result.pairs, result.candidate_wins) == (pairs, speedup == 2)
    assert result.speedup.estimate == pytest.approx(speedup)


def test_looks_can_be_spaced_by_doubling():
    assert [run(Criteria(5, 99, doubling=each), [0.6, 0.9]).pairs for each in (False, True)] == [7, 10]


def test_without_time_for_the_first_look_there_is_no_result():
    assert run(Criteria(2, 20), [2], is_out_of_time=lambda: True) is None
    assert run(Criteria(2, 20), [2], is_out_of_time=iter([False, False, True]).__next__).pairs == 3


def test_live_samples_are_paired_by_kind_after_the_warm_up():
    test = ABTest(Criteria(8, 8, warm_up_pairs=1))
    test.record(True, 99.0)
    test.record(False, 1.0)
    for size in [1, 100] * 8:
        assert test.decide() is None
        is_candidate = test.assign(size)
        test.record(is_candidate, size / 2 if is_candidate else size, size)
    assert test.decide().speedup.low == pytest.approx(2)
