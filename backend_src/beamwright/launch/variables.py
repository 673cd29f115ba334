"""The environment variables that stand for flags."""

from collections.abc import Mapping

PREFIX = "BEAMWRIGHT_"


def variable_of(flag: str) -> str:
    return PREFIX + flag.removeprefix("--").replace("-", "_").upper()


def variables_for(values_by_flag: Mapping[str, str | None]) -> dict[str, str]:
    """The way to hand a key to a child: other users can read its arguments, but not these."""
    return {variable_of(flag): value for flag, value in values_by_flag.items() if value}


def without_flags(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment for a child command, which would otherwise take its parent's flags."""
    return {name: value for name, value in environment.items() if not name.startswith(PREFIX)}
