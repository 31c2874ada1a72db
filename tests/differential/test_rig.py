"""The comparison notices what it should, and only that. These need no cluster."""

from uuid import uuid4

import pytest

from differential.rig.allowance import Allow
from differential.rig.compare import Difference, Step, compare
from differential.rig.connection import CLOSED
from differential.rig.normalise import Normaliser


def differences(kafka, millrace, partial=None) -> list[str]:
    normalise = Normaliser("run-", [])
    sides = ({"s": Step("Api", 1, normalise(answer), partial)} for answer in (kafka, millrace))
    return [str(difference).removeprefix("Api v1 s ") for difference in compare(*sides)]


def listing(**codes):
    return {"L": [{"Name": name, "Code": code} for name, code in codes.items()]}


@pytest.mark.parametrize(
    ("kafka", "millrace", "expected"),
    [
        (listing(a=0, b=3), listing(b=3, a=0), []),
        (listing(a=0, b=3), listing(a=0, b=6), ["L[b].Code: kafka=3 millrace=6"]),
        ({"L": None}, {"L": []}, ["L: kafka=None millrace=[]"]),
        ({"Records": b""}, {"Records": None}, ["Records: kafka=[] millrace=None"]),
        ({"IsrNodes": [0, 1]}, {"IsrNodes": [1, 0]}, []),
        ({"Replicas": [0, 1]}, {"Replicas": [1, 0]}, ["Replicas: kafka=[0, 1] millrace=[1, 0]"]),
        ({"TopicId": uuid4()}, {"TopicId": uuid4()}, []),
        ({"SessionId": 7}, {"SessionId": 0}, ["SessionId: kafka='<present>' millrace=0"]),
        ({"ErrorMessage": "no"}, {"ErrorMessage": "never"}, []),
        ({"ErrorMessage": None}, {"ErrorMessage": "why"}, []),
        (
            {"ErrorMessage": "why"},
            {"ErrorMessage": ""},
            ["ErrorMessage: kafka='<present>' millrace=None"],
        ),
        (CLOSED, listing(), ["outcome: kafka='closed' millrace='answered'"]),
    ],
)
def test_comparison(kafka, millrace, expected):
    assert differences(kafka, millrace) == expected


def test_a_repeated_entry_counts():
    assert differences({"L": listing(a=0)["L"] * 2}, listing(a=0))[0].startswith("L[a#2]")


def test_a_partial_list_may_be_shorter_but_neither_longer_nor_empty():
    assert not differences(listing(a=0, b=0), listing(a=0), "L")
    assert differences(listing(a=0), listing(a=0, b=0), "L")
    assert differences(listing(a=0), listing(), "L")


def test_an_allowance_covers_only_what_it_names():
    difference = Difference("Api", 1, "s/step", "L[a].Code", 3, 6)
    assert Allow("s/other|s/step", "L[*].Code", 3, 6, [1]).covers(difference)
    assert not Allow("s/st", "*").covers(difference)
    assert not Allow("*", "L[b].Code").covers(difference)
    assert not Allow("*", "*", kafka=0).covers(difference)
    assert not Allow("*", "*", millrace=0).covers(difference)
    assert not Allow("*", "*", versions=[2]).covers(difference)
