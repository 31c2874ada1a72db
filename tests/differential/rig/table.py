"""The table of every API against its callers.

A row is a scenario that loops over `callers`. Kafka's responses are the expectation here too, but
`callers` also checks what the row claims: that its needs are enough, and that none can be spared.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from differential.rig import schema
from differential.rig.acls import Grant, Kind, Op
from differential.rig.codec import Struct
from differential.rig.scenario import scenario
from differential.rig.secured import SecuredCluster

# The authorization failures of a topic, a group, the cluster and a transactional id.
_REFUSALS = {29, 30, 31, 53}
_IMPLIED_BY = {
    Op.DESCRIBE: {Op.READ, Op.WRITE, Op.DELETE, Op.ALTER},
    Op.DESCRIBE_CONFIGS: {Op.ALTER_CONFIGS},
}

ROWS: set[str] = set()


def row(api: str, *versions: int):
    """All callers are played in these versions, or else in the latest."""
    ROWS.add(api)
    return scenario(api, only=versions or [-1], secured=True)


def refused(answer) -> bool:
    if isinstance(answer, dict):
        code = answer.get("ErrorCode", answer.get("PartitionErrorCode"))
        return code in _REFUSALS or refused(list(answer.values()))
    return isinstance(answer, list) and any(map(refused, answer))


def callers(
    c: SecuredCluster,
    *needs: Grant,
    instead: Grant | None = None,
    hides: bool = False,
    witness: Callable[[], object] | None = None,
    older: Iterable[int] | None = None,
    **others: Sequence[Grant],
) -> Iterator[None]:
    """Acts as each caller in turn. The loop's first step must take exactly `needs`.

    - `anonymous` and `denied` hold nothing. Beside the latest version, `denied` tries the `older`
      ones, which by default are all.
    - `without-X` holds every operation on the resource but the need X and those that imply it.
    - `forbidden-X` holds all that too, and is denied X.
    - These must be denied or, if the API `hides`, be told less. `witness` then records, as the
      super user, what they would have changed.
    - `allowed` holds `needs`, and `instead` a grant that does as well.
    - `others` hold what they are given.
    - `describing` and `prefixed` hold Describe and `needs` on all the run's names, missing or not.
    """
    lacking = {"denied": []} | _short_of(needs, instead)
    more = {"allowed": needs} | ({"instead": [instead]} if instead else {})
    more |= {name.replace("_", "-"): grants for name, grants in others.items()}
    if any(need.kind != Kind.CLUSTER for need in needs):
        more["describing"] = [need.but(operation=Op.DESCRIBE).prefixed() for need in needs]
        more["prefixed"] = [need.prefixed() for need in needs]
    c.admit(lacking | more)
    first: dict[str, Struct] = {}

    def turn(caller: str, *how) -> Iterator[None]:
        with c.acting_as(caller, *how) as answers:
            yield
        first[caller] = answers[0]

    yield from turn("anonymous", c.connect_anonymously())
    for caller in lacking:
        yield from turn(caller)
    *earlier, latest = schema.request(c.api).versions
    if older is None:
        older = earlier if c.version(c.api) == latest else []
    for version in older:
        yield from turn(f"denied-v{version}", c.log_in(c.name("denied")), version)
    if witness:
        witness()
    for caller in more:
        yield from turn(caller)

    for caller in ("allowed", "instead") if instead else ("allowed",):
        assert not refused(first[caller]), f"{caller} was refused: {first[caller]}"
    for caller in ("anonymous", *lacking) if needs else ():
        held_back = first[caller] != first["allowed"] if hides else refused(first[caller])
        assert held_back, f"{caller} was not held back: {first[caller]}"


def _short_of(needs: Sequence[Grant], instead: Grant | None) -> dict[str, list[Grant]]:
    found = {}
    for need in needs:
        name = f"{need.operation.name}-{need.kind.name}".lower()
        every = [need.but(operation=op) for op in Op if op != Op.ALL]
        every = [grant for grant in every if grant != instead]
        enough = {need.operation, *_IMPLIED_BY.get(need.operation, ())}
        rest = [other for other in needs if other != need]
        found[f"without-{name}"] = rest + [it for it in every if it.operation not in enough]
        found[f"forbidden-{name}"] = [*rest, *every, need.denied()]
    return found
