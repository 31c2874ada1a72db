"""Millrace's resources, as they are applied."""


def manifest(kind: str, name: str, spec: dict) -> dict:
    head = {"apiVersion": "millrace.dev/v1", "kind": kind}
    return {**head, "metadata": {"name": name}, "spec": spec}
