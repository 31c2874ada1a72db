"""The intended differences, by their ids in docs/compatibility.md, which gives the reasons."""

from differential.rig.allowance import Allow

INTENDED: dict[str, list[Allow]] = {}
