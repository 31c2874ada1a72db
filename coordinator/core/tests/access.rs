//! Users, ACLs and quotas, and the resources that own them.

use std::num::NonZeroU64;

use millrace_coordinator_core::{AccessEdit, DeclaredUser, Reason, Request};
use millrace_credentials::{ScramCredential, ScramMechanism};
use millrace_metadata::OwningResource;
use millrace_metadata::access::{
    Acl, AclRule, DecoyKey, Effect, Operation, PatternKind, Quota, QuotaEntity, QuotaSelector,
    QuotaType, ResourceKind, User, principal,
};

use crate::harness::*;

const RATE: Option<NonZeroU64> = NonZeroU64::new(1000);

fn rule(name: &str) -> AclRule {
    let (kind, pattern) = (ResourceKind::Topic, PatternKind::Literal);
    let (operation, effect) = (Operation::Read, Effect::Allow);
    AclRule { kind, name: name.into(), pattern, operation, effect, host: "*".into() }
}

fn acl(name: &str) -> Acl {
    Acl { principal: principal("app"), rule: rule(name) }
}

fn password(salt: u8) -> (ScramMechanism, ScramCredential) {
    let (stored_key, server_key) = (vec![1], vec![2]);
    (
        ScramMechanism::ScramSha512,
        ScramCredential { salt: vec![salt], iterations: 4096, stored_key, server_key },
    )
}

fn set_password(salt: u8) -> AccessEdit {
    AccessEdit::Credentials { user: "app".into(), set: vec![password(salt)], remove: Vec::new() }
}

fn owner(name: &str, uid: &str) -> OwningResource {
    OwningResource {
        namespace: "shop".into(),
        name: name.into(),
        uid: uid.into(),
        ..OwningResource::default()
    }
}

impl TestCluster {
    fn outcome_of(&mut self, request: Request) -> Result<(), Reason> {
        self.admin_request(request).map(drop).map_err(|rejection| rejection.reason)
    }

    fn alter(&mut self, edit: AccessEdit) -> Result<(), Reason> {
        self.outcome_of(Request::AlterAccess {
            edits: vec![edit],
            validate_only: false,
            key: DecoyKey(1),
        })
    }

    fn apply_user(
        &mut self,
        owner: OwningResource,
        salt: u8,
        topics: &[&str],
    ) -> Result<(), Reason> {
        let user =
            User { credentials: [password(salt)].into(), owner: Some(owner), ..User::default() };
        let rules = topics.iter().map(|name| rule(name)).collect();
        let declared = DeclaredUser {
            name: "app".into(),
            user,
            rules,
            quota: Quota { produce: RATE, fetch: None },
        };
        self.outcome_of(Request::ApplyUser(declared, DecoyKey(2)))
    }

    fn since(&self) -> u64 {
        self.stored.access().user("app").unwrap().since.0
    }

    fn readable(&self) -> Vec<&str> {
        self.stored.access().acls().map(|(_, rule)| &*rule.name).collect()
    }
}

#[test]
fn a_new_password_keeps_the_user_and_removing_the_last_credential_deletes_it() {
    let mut cluster = TestCluster::bootstrapped(1);
    cluster.alter(set_password(1)).unwrap();
    let since = cluster.since();
    cluster.alter(set_password(2)).unwrap();
    assert_eq!(cluster.since(), since);
    let remove = vec![ScramMechanism::ScramSha512];
    let removal = AccessEdit::Credentials { user: "app".into(), set: Vec::new(), remove };
    cluster.alter(removal.clone()).unwrap();
    assert_eq!(cluster.alter(removal), Err(Reason::UnknownCredential));
    cluster.alter(set_password(2)).unwrap();
    assert!(cluster.since() > since);
}

#[test]
fn a_resource_replaces_what_it_adopts_and_then_nobody_else_changes_it() {
    let mut cluster = TestCluster::bootstrapped(1);
    cluster.alter(set_password(1)).unwrap();
    cluster.alter(AccessEdit::AddAcl(acl("old"))).unwrap();
    let unowned_since = cluster.since();
    cluster.apply_user(owner("mine", "1"), 2, &["a", "b"]).unwrap();
    assert_eq!(cluster.readable(), ["a", "b"]);
    assert!(cluster.since() > unowned_since, "the old password gets none of the new ACLs");
    assert_eq!(cluster.stored.access().decoy_key(), Some(DecoyKey(1)));

    let before = cluster.stored.clone();
    let with_client =
        QuotaEntity { client_id: QuotaSelector::Default, ..QuotaEntity::of_user("app") };
    for edit in [
        set_password(3),
        AccessEdit::AddAcl(acl("c")),
        AccessEdit::RemoveAcl(acl("a")),
        AccessEdit::Quota(QuotaEntity::of_user("app"), vec![(QuotaType::Produce, None)]),
        AccessEdit::Quota(with_client, vec![(QuotaType::Produce, RATE)]),
    ] {
        assert_eq!(cluster.alter(edit), Err(Reason::Owned));
    }
    assert_eq!(cluster.apply_user(owner("other", "2"), 2, &[]), Err(Reason::Owned));
    assert_eq!(cluster.apply_user(owner("mine", "1"), 3, &["c", ""]), Err(Reason::InvalidRequest));
    assert_eq!(cluster.apply_user(owner("mine", "1"), 2, &["a", "b"]), Ok(()));
    assert_eq!(cluster.stored, before, "nothing was written");

    let since = cluster.since();
    cluster
        .apply_user(
            OwningResource { config_keys: ["c".into()].into(), ..owner("mine", "1") },
            3,
            &["c"],
        )
        .unwrap();
    assert_eq!((cluster.since(), cluster.readable()), (since, vec!["c"]));
}

#[test]
fn only_its_owner_revokes_a_user_and_that_leaves_nothing() {
    let mut cluster = TestCluster::bootstrapped(1);
    let release = |uid| Request::ReleaseUser { name: "app".into(), owner: owner("mine", uid) };
    cluster.apply_user(owner("mine", "1"), 1, &["a"]).unwrap();
    cluster.apply_user(owner("mine", "2"), 1, &["a"]).unwrap();
    assert_eq!(cluster.outcome_of(release("1")), Err(Reason::Owned));
    assert_eq!(cluster.describe().owned_users, [("app".to_owned(), owner("mine", "2"))]);
    assert_eq!(
        [cluster.outcome_of(release("2")), cluster.outcome_of(release("2"))],
        [Ok(()), Ok(())]
    );
    let access = cluster.stored.access();
    assert_eq!((access.users().len(), access.acl_count(), access.quotas().len()), (0, 0, 0));
}

#[test]
fn declared_quotas_come_and_go_with_the_spec_and_leave_the_others() {
    let mut cluster = TestCluster::bootstrapped(1);
    let client = |id: &str| QuotaEntity {
        user: QuotaSelector::Absent,
        client_id: QuotaSelector::Named(id.into()),
    };
    let limit = |id| AccessEdit::Quota(client(id), vec![(QuotaType::Fetch, RATE)]);
    cluster.alter(limit("theirs")).unwrap();
    let quota = Quota { produce: RATE, fetch: None };
    cluster.declare(|spec| spec.client_quotas = [(client("ours"), quota)].into()).unwrap();
    assert_eq!(cluster.alter(limit("ours")), Err(Reason::Owned));
    assert_eq!(cluster.stored.access().quotas()[&client("ours")], quota);
    cluster.declare(|spec| spec.client_quotas.clear()).unwrap();
    assert!(cluster.stored.access().quotas().keys().eq([&client("theirs")]));
}
