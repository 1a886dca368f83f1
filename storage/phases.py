"""The contrast phases, and how users spell them."""

import re

PHASES = {
    "non_contrast": ("noncontrast", "native", "plain", "unenhanced", "precontrast", "pre", "nc"),
    "arterial": ("arterial", "art", "earlyarterial", "ap", "hap"),
    "late_arterial": ("latearterial",),
    "portal_venous": ("portalvenous", "portal", "venous", "pv", "pvp"),
    "delayed": ("delayed", "late", "equilibrium"),
}


def phase_called(text: str) -> str | None:
    """The phase that a word stands for, whatever its letter case and separators."""
    word = re.sub(r"[\W_]|phase", "", text.casefold())
    return next((name for name, spellings in PHASES.items() if word in spellings), None)
