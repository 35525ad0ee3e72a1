"""What a gate can say. It passes by returning, and otherwise raises."""

from typing import Literal, NamedTuple

from fatsimd._errors import Error

Status = Literal["passed", "waived", "failed", "unjudged"]

CANNOT_JUDGE = 125  # the exit status with which `git bisect run` skips a commit


class Verdict(NamedTuple):
    status: Status
    detail: str


class Failed(Error):
    """The evidence is against the build."""


class Unjudged(Error):
    """There is no evidence, which keeps the gate closed too."""


def require(condition: object, failure: str) -> None:
    if not condition:
        raise Failed(failure)
