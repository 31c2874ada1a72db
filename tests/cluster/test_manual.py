"""Every command, manifest, path and link in the manual is one that exists."""

import itertools
import json
import re
import tomllib

import pytest
import yaml

from harness import manual, paths, programs
from harness.commands import Commands
from harness.manifests import manifest
from harness.needs import need_program


def page_id(page) -> str:
    return str(page.relative_to(paths.ROOT))


each_page = pytest.mark.parametrize("page", manual.PAGES, ids=page_id)
DIRECTORIES = {path.name for path in paths.ROOT.iterdir() if path.is_dir()} - {"target"}
# With --help, these programs parse their arguments and do nothing else.
PARSERS = {"millrace", "kubectl", "helm", "kind", "cargo"}
# For these programs, only the paths in their arguments are checked here.
OTHERS = {"curl", "docker", "echo", "grep", "kcat", "printf", "python"}
PLACEHOLDERS = {"COMMAND": "dev"}
# These code spans only name a flag, and are not complete commands.
MENTIONS = {
    "helm --wait",
    "millrace cluster status --coordinator",
    "millrace coordinator --data-dir",
    "millrace dev -f",
}


def output(*command: object) -> str:
    return programs.output(command, cwd=paths.ROOT)


def packages() -> set[str]:
    def read(directory: str) -> dict:
        return tomllib.loads((paths.ROOT / directory / "Cargo.toml").read_text())

    return {read(member)["package"]["name"] for member in read(".")["workspace"]["members"]}


def values_of(flag: str, words: list[str]) -> list[str]:
    return [value for name, value in itertools.pairwise(words) if name == flag]


def check_path(word: str) -> None:
    if (found := re.fullmatch(r"([\w.]+)/[\w./*-]*", word)) and found[1] in DIRECTORIES:
        assert list(paths.ROOT.glob(word.rstrip("/"))), f"{word} does not exist"


def check_variable(name: str) -> None:
    output("grep", "-rqw", name, "cli", "crds", "crates", "tests")


def check_command(words: list[str]) -> None:
    while assignment := re.match(r"([A-Z0-9_]+)=", words[0]):
        check_variable(assignment[1])
        words = words[1:]
    program, *arguments = (PLACEHOLDERS.get(word, word) for word in words if word != "...")
    for word in words:
        check_path(word)
    if program not in PARSERS:
        assert program in OTHERS or (paths.ROOT / program).is_file(), f"what is {program}?"
        return
    ours = arguments[: arguments.index("--")] if "--" in arguments else arguments
    theirs = arguments[len(ours) + 1 :]
    if program == "kubectl" and theirs:
        check_command(theirs)
    if program == "cargo":
        assert set(values_of("-p", ours)) <= packages()
        if ours[0] == "run" and "-p" not in ours:
            check_command(["millrace", *theirs])
        if ours[:2] == ["+nightly", "fuzz"]:
            assert (paths.ROOT / "tests" / "fuzz" / "targets" / f"{ours[-1]}.rs").is_file()
            return
    if program != "millrace":
        need_program(program)
    # Pass --help twice: a flag that lacks its value consumes the first, and the command would run.
    output(paths.binary() if program == "millrace" else program, *ours, "--help", "--help")
    if program == "helm" and (values := values_of("--set", ours)):
        # The chart's schema rejects a value that it does not know.
        output(
            "helm",
            "template",
            "charts/millrace",
            "--kube-version=1.34.0",
            f"--set={','.join(values)}",
        )


@each_page
def test_commands(page):
    blocks = list(manual.blocks(page))
    languages = {"sh", "console", "yaml", "json", "dockerfile", "text", "mermaid"}
    assert {block.language for block in blocks} <= languages
    scripts = [block.text for block in blocks if block.language == "sh"]
    for span in manual.spans(page):
        check_path(span)
        program, *arguments = span.split()
        if program in PARSERS and arguments and span not in MENTIONS:
            scripts.append(span)
        if re.fullmatch(r"MILLRACE_\w+", name := span.partition("=")[0]):
            check_variable(name)
    for script in scripts:
        for words in manual.commands(script):
            check_command(words)


@pytest.mark.parametrize(
    "line",
    [
        "millrace consume orders --form start",
        "millrace consume orders --from never",
        "echo | millrace produse orders",
        "kubectl exec pod -- millrace group lsit",
        "kubectl apply -f deploy/absent",
        "kubectl wait --four=condition=Ready",
        "helm install a charts/millrace --set image.tga=dev",
        "cargo test -p millrace-absent",
        "cargo run --release -- dve",
        "MILLRACE_" + "ABSENT=1 tests/run",
        "tests/walk",
    ],
)
def test_a_wrong_command_is_caught(line):
    *_, words = manual.commands(line)
    with pytest.raises(AssertionError):
        check_command(words)


def check_fields(value, schema: dict) -> None:
    """Checks a status against its schema, because `millrace validate` ignores the status."""
    types = {dict: "object", list: "array", str: "string", int: "integer", bool: "boolean"}
    assert types[type(value)] == schema["type"], value
    if isinstance(value, dict):
        for name, field in value.items():
            check_fields(field, schema["properties"][name])
    elif isinstance(value, list):
        for item in value:
            check_fields(item, schema["items"])


def test_manifests():
    blocks = [block for page in manual.PAGES for block in manual.blocks(page)]
    found = [block for block in blocks if block.language == "yaml"]
    assert found
    for block in found:
        text = block.text
        if text.startswith("status:"):
            definition = yaml.safe_load((paths.ROOT / "crds" / "streamclusters.yaml").read_text())
            schema = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
            check_fields(yaml.safe_load(text), schema)
            if not text.startswith("status:\n  recovery:"):
                continue
        if not text.startswith("apiVersion"):
            # The block is part of a StreamCluster. `recovery` has one form in status and spec.
            (spec,) = yaml.safe_load(text).values()
            if "allowedNamespaces" in spec:
                spec["listeners"] = [{"name": "a", "port": 1, "authentication": {"type": "Scram"}}]
            text = json.dumps(manifest("StreamCluster", "events", spec))
        result = json.loads(Commands()("validate -f - -o json", stdin=text.encode()))
        assert result == {"valid": True, "errors": [], "warnings": []}, block


@pytest.mark.parametrize("page", [*manual.PAGES, paths.ROOT / "CHANGELOG.md"], ids=page_id)
def test_links(page):
    for link in manual.links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in manual.anchors(target), link


@pytest.mark.parametrize("index", ["README.md", "docs/README.md"])
def test_the_index_links_to_every_page(index):
    page = paths.ROOT / index
    linked = {(page.parent / link).resolve() for link in manual.links(page)}
    assert set(manual.PAGES) - linked - {page, paths.ROOT / "README.md"} == set()


def test_the_code_map_has_every_directory_and_crate():
    members = tomllib.loads((paths.ROOT / "Cargo.toml").read_text())["workspace"]["members"]
    directories = [name for name in DIRECTORIES if not name.startswith(".")]
    mapped = manual.spans(paths.ROOT / "docs" / "architecture.md")
    assert {*members, *directories} - set(mapped) == set()
