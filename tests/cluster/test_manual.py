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

each_page = pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.stem)
FOLDERS = {it.name for it in paths.ROOT.iterdir() if it.is_dir()} - {"target"}
# With --help, these parse their arguments and do nothing.
PARSERS = {"millrace", "kubectl", "helm", "kind", "cargo"}
# Of these, only the paths are checked here.
OTHERS = {"curl", "docker", "echo", "grep", "kcat", "printf", "python"}
PLACEHOLDERS = {"COMMAND": "dev"}
# These name a flag, and are not meant to be typed.
MENTIONS = {
    "helm --wait",
    "millrace cluster status --coordinator",
    "millrace coordinator --data-dir",
    "millrace dev -f",
}


def output(*command: object) -> str:
    return programs.output(command, cwd=paths.ROOT)


def packages() -> set[str]:
    def read(folder: str) -> dict:
        return tomllib.loads((paths.ROOT / folder / "Cargo.toml").read_text())

    return {read(it)["package"]["name"] for it in read(".")["workspace"]["members"]}


def values_of(flag: str, words: list[str]) -> list[str]:
    return [value for name, value in itertools.pairwise(words) if name == flag]


def check_path(word: str) -> None:
    if (found := re.fullmatch(r"([\w.]+)/[\w./*-]*", word)) and found[1] in FOLDERS:
        assert list(paths.ROOT.glob(word.rstrip("/"))), f"{word} does not exist"


def check_variable(name: str) -> None:
    output("grep", "-rqw", name, "cli", "crds", "crates", "tests")


def check_command(words: list[str]) -> None:
    while assignment := re.match(r"([A-Z0-9_]+)=", words[0]):
        check_variable(assignment[1])
        words = words[1:]
    program, *arguments = (PLACEHOLDERS.get(it, it) for it in words if it != "...")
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
    # Twice, since a flag that lacks its value takes the first, and the command would then run.
    output(paths.binary() if program == "millrace" else program, *ours, "--help", "--help")
    if program == "helm" and (values := values_of("--set", ours)):
        # The chart's schema refuses a value that it does not know.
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
    assert {it.language for it in blocks} <= languages
    scripts = [it.text for it in blocks if it.language == "sh"]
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
    """For a status, which `millrace validate` ignores."""
    types = {dict: "object", list: "array", str: "string", int: "integer", bool: "boolean"}
    assert types[type(value)] == schema["type"], value
    if isinstance(value, dict):
        for name, field in value.items():
            check_fields(field, schema["properties"][name])
    elif isinstance(value, list):
        for item in value:
            check_fields(item, schema["items"])


def test_manifests():
    found = [it for page in manual.PAGES for it in manual.blocks(page) if it.language == "yaml"]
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
            # Part of a cluster. `recovery` has the same form in its status as in its spec.
            (spec,) = yaml.safe_load(text).values()
            if "allowedNamespaces" in spec:
                spec["listeners"] = [{"name": "a", "port": 1, "authentication": {"type": "Scram"}}]
            text = json.dumps(manifest("StreamCluster", "events", spec))
        verdict = json.loads(Commands()("validate -f - -o json", stdin=text.encode()))
        assert verdict == {"valid": True, "errors": [], "warnings": []}, block


@each_page
def test_links(page):
    for link in re.findall(r"\]\(([^)]+)\)", manual.prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in manual.anchors(target), link


def test_the_readme_lists_every_page():
    readme, *others = manual.PAGES
    text = readme.read_text()
    assert [it for it in others if f"]({it.relative_to(paths.ROOT)})" not in text] == []


def test_the_code_map_has_every_folder_and_crate():
    members = tomllib.loads((paths.ROOT / "Cargo.toml").read_text())["workspace"]["members"]
    folders = [it for it in FOLDERS if not it.startswith(".")]
    mapped = manual.spans(paths.ROOT / "docs" / "architecture.md")
    assert {*members, *folders} - set(mapped) == set()
