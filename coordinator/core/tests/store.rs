use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::world::*;

#[test]
fn nothing_is_answered_before_it_is_stored_not_even_a_refusal() {
    let mut world = World::founded(3);
    world.store = Store::Away;
    let [first, second] = [1, 2].map(|id| world.send(creation(topic(id, "t"))));
    world.wait(10_000);
    assert_eq!((world.reply(first), world.reply(second)), (None, None));
    assert!(matches!(world.ask(creation(topic(3, "u"))), Err(Rejection::Retriable(_))));

    world.store = Store::Up;
    world.wait(1000);
    let [first, second] = [first, second].map(|ticket| match world.reply(ticket) {
        Some(Ok(Response::AdminResults(mut results))) => results.remove(0),
        other => panic!("{other:?}"),
    });
    assert_eq!(first.unwrap().id, Some(TopicId(1)));
    assert_eq!(second.unwrap_err().reason, Reason::AlreadyExists);
}

#[test]
fn a_write_that_landed_unannounced_is_not_repeated() {
    let mut world = World::founded(3);
    let writes = world.writes;
    world.store = Store::LosingAnswers;
    world.create(topic(1, "t")).unwrap();
    world.wait(10_000);
    assert_eq!((world.writes, world.has_resigned), (writes + 1, false));
}

#[test]
fn a_death_that_ended_while_the_store_was_away_changes_nothing() {
    let mut world = World::trio();
    world.store = Store::Away;
    world.wait(3000);
    world.judge(&[0], BrokerHealth::Unresponsive);
    world.judge(&[0], BrokerHealth::Alive);
    world.store = Store::Up;
    world.wait(1000);
    world.expect("leader 0, in sync 0 1 2");
}

#[test]
fn a_replaced_holder_resigns_whether_it_writes_or_rests() {
    for writes in [true, false] {
        let mut world = World::trio();
        let successor = World::claim(world.stored.clone(), 3, Vec::new());
        assert_eq!(successor.stored.position().term, Term(2));
        world.stored = successor.stored.clone();
        if writes {
            world.kill(&[0])
        } else {
            world.wait(2000)
        }
        assert!(world.has_resigned);
        assert_eq!(world.stored, successor.stored);
        assert_eq!(world.ask(Request::Describe), Err(Rejection::NotActive));
    }
}

#[test]
fn a_copy_is_brought_up_by_deltas_or_else_by_a_snapshot() {
    let mut world = World::trio();
    let copy = world.stored.clone();
    let catch_up = |world: &World, at| world.published.as_ref().unwrap().catch_up(at);
    assert_eq!(catch_up(&world, Some(copy.position())), CatchUp::UpToDate);
    assert_eq!(catch_up(&world, None), CatchUp::Snapshot);
    assert_eq!(
        catch_up(&world, Some(MetadataPosition { hash: 1, ..copy.position() })),
        CatchUp::UnknownHistory
    );

    world.kill(&[1, 2]);
    let CatchUp::Deltas(deltas) = catch_up(&world, Some(copy.position())) else { panic!() };
    let apply = |state: ClusterState, bytes| state.apply(&Delta::decode(bytes).unwrap()).unwrap();
    assert_eq!(deltas.into_iter().fold(ClusterState::clone(&copy), apply), *world.stored);

    (0..300).for_each(|_| world.propose(&[0]));
    assert_eq!(catch_up(&world, Some(copy.position())), CatchUp::Snapshot);
}
