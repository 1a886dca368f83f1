"""Refusals whose words hold nothing from the data, so that a language model may read them."""

from ....storage.errors import UsageError


class BadCall(UsageError):
    """A call names no skill, or its parameters are wrong. The message repeats only what the caller sent."""


class Unavailable(UsageError):
    """What was asked for does not exist. `plain` says so in fixed words, and `detail` may add names and numbers."""

    def __init__(self, plain: str, detail: str = "") -> None:
        super().__init__(f"{plain} {detail}".strip())
        self.plain = plain
