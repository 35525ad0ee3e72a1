"""Profiles of real work, and re-planning that follows them. Nothing here knows about models or audio.

A front end adds counts to a `recorder`; `plan_profiler` does that for a plan of the library. The result is a
`profile`, made of `tables`, which the `cache` keeps and the `replanner` acts on.
"""
