"""ApiVersions, and versions that nobody serves."""

from differential.rig import schema
from differential.rig.scenario import CASES, scenario
from differential.rig.versions import SOFTWARE, only_the_error


def _apis() -> list[str]:
    return sorted({case.api for case in CASES})


def _only_ours(answer):
    keys = {schema.request(api).key for api in _apis()}
    answer["ApiKeys"] = [api for api in answer.ApiKeys if api.ApiKey in keys]


@scenario("ApiVersions")
def api_versions(c, version):
    c.step("listed", "ApiVersions", view=_only_ours, **SOFTWARE)


@scenario("ApiVersions", since=3)
def software_name(c, version):
    for label, name in {"empty": "", "odd": "two words/é"}.items():
        c.step(label, "ApiVersions", view=only_the_error, **SOFTWARE | {"ClientSoftwareName": name})


@scenario("ApiVersions", only=[-1])
def unserved_versions(c, version):
    connection = c.connect(0)
    c.step("too-new", "ApiVersions", connection, version=version + 1, **SOFTWARE)
    c.step("still-open", "ApiVersions", connection, version=0, view=_only_ours)
    for api in _apis():
        served = schema.request(api).versions
        if api != "ApiVersions":
            c.step(f"{api}-too-new", api, version=served.stop)
        for old in range(served.start):
            acks = {"Acks": 1} if api == "Produce" else {}
            c.step(f"{api}-v{old}", api, version=old, **acks)
