"""What an ApiVersions request needs, and a view of its response."""

from differential.rig.codec import Struct

SOFTWARE = {"ClientSoftwareName": "differential", "ClientSoftwareVersion": "1.0"}


def only_the_error(answer: Struct) -> None:
    for field in answer.keys() - {"ErrorCode"}:
        del answer[field]
