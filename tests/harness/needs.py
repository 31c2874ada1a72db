"""What a test may find missing. In CI that is a failure."""

import os
import shutil

import pytest


def need(is_there: bool, what: str) -> None:
    if not is_there:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"it needs {what}")


def need_program(name: str) -> None:
    need(shutil.which(name) is not None, name)
