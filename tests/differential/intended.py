"""The intended differences, by their ids in docs/compatibility.md, which gives the reasons."""

from differential.rig.allowance import Allow

_WRITTEN = "Responses[*].PartitionResponses[0]"
_MISREAD = "faulty_batch/stray-bytes|faulty_batch/deltas"
_UNREADABLE = "faulty_batch/deltas-compressed|faulty_batch/not-gzip"

INTENDED: dict[str, list[Allow]] = {
    "strict-batches": [
        Allow(_MISREAD, f"{_WRITTEN}.ErrorCode", kafka=0, millrace=87),
        Allow(_MISREAD, f"{_WRITTEN}.BaseOffset", kafka=0, millrace=-1),
    ],
    "named-batch-errors": [
        Allow(_UNREADABLE, f"{_WRITTEN}.ErrorCode", kafka=-1, millrace=87),
        Allow("faulty_batch/unknown-codec", f"{_WRITTEN}.ErrorCode", kafka=-1, millrace=76),
    ],
    "any-software-name": [Allow("software_name/*", "ErrorCode", kafka=42, millrace=0)],
}
