"""TRANSITIONAL"""

from fatsimd.tuning.profiles.plan_profiler import PlanProfiler

Stopwatch = PlanProfiler
