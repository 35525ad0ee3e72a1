"""Runs the requests of any API on one model, within the limits of the server."""
