"""Profiles of real work, and plans that follow them. It knows nothing of models or audio.

A front end feeds a `recorder`, through a `stopwatch` if its work is a plan of the library. That gives a
`profile`, which `files` stores, `views` shows, `drift` compares and the `replanner` acts on.
"""
