"""Incremental fetches (KIP-227), each session on one connection."""

from differential.rig import log, topics
from differential.rig.log import FetchSession, reading
from differential.rig.records import at, batch
from differential.rig.scenario import scenario


@scenario("Fetch", since=7)
def incremental_fetch(c, version):
    t = topics.create(c, replicas=[[0]] * 3)
    log.append(c, t, batch(at(1, 2)))
    s = FetchSession(c, "opened", reading(t, 0, [0, 1]))
    s.next("offset-not-advanced")
    s.next("caught-up", reading(t, 2))
    log.append(c, t, batch(), 1)
    s.next("new-data")
    s.next("added", reading(t, 1, [1]), reading(t, 0, [2]))
    s.next("epoch-behind", SessionEpoch=s.epoch - 1)
    s.next("epoch-ahead", SessionEpoch=s.epoch + 1)
    s.next("out-of-range", reading(t, 9, [2]))
    s.next("error-repeated")
    forgotten = {"Topic": t.name, "TopicId": t.id, "Partitions": [2, 7]}
    s.next("forgotten", ForgottenTopicsData=[forgotten])
    log.append(c, t, batch(), 2)
    s.next("stays-forgotten")
    s.next("missing-topic", reading(topics.missing(c)))
    s.next("closed", reading(t), SessionEpoch=-1)
    s.next("after-closing")
    log.fetch(c, "epoch-without-id", reading(t), SessionEpoch=1)
    FetchSession(c, "opened-empty")


@scenario("Fetch", only=[12, -1])
def incremental_changes(c, version):
    t = topics.create(c, replicas=[[0]] * 2)
    for partition in (0, 1):
        log.append(c, t, batch(at(1, 2)), partition)
    s = FetchSession(c, "opened", reading(t, 0, [0, 1]), MaxBytes=1)
    # A partition that returned data goes to the back, so that none starves.
    for turn in range(3):
        s.next(f"turn-{turn}", MaxBytes=1)
    s.next("caught-up", reading(t, 2, [0, 1]))
    log.trim(c, None, t.name, 1)
    s.next("log-start-moved")
    for partition in (0, 1):
        log.append(c, t, batch(), partition)
    s.next("only-the-high-watermark-fits", MaxBytes=1)
    s.next("other-way-to-name-topics", version=13 if version == 12 else 12)
    topics.delete(c, t)
    topics.settle(c)
    s.next("topic-deleted")
    s.next("replaced", reading(topics.missing(c)), SessionEpoch=0)
    s.next("after-replacing")


@scenario("Fetch", only=[11, -1])
def incremental_hint(c, version):
    t = topics.create(c, replicas=[[0, 1]])
    log.append(c, t, batch())
    log.await_follower(c, t, 1, 1)
    s = FetchSession(c, "opened", reading(t, 1))
    s.next("nothing-new")
    s.next("suggested", RackId="b")
    s.next("suggested-again", RackId="b")
