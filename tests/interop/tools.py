"""Runs Kafka's command-line tools by main class, as their scripts do."""

import subprocess

from harness import kafka
from interop import builds


def run(stage, main_class: str, arguments: str, text: str = "", succeeds: bool = True) -> str:
    command = command_line(stage, main_class, arguments)
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout if succeeds else done.stdout + done.stderr


def command_line(stage, main_class: str, arguments: str) -> list[str]:
    words = ["--bootstrap-server", stage.bootstrap, *arguments.split()]
    return kafka.java(main_class, *words, jvm=builds.brief_jvm())
