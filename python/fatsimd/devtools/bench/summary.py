"""TRANSITIONAL"""

TESTS = ("prompt", "generation")
