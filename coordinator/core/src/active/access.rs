//! Changing and owning users, ACLs and quotas.

use millrace_metadata::access::{
    AccessChange, Acl, DecoyKey, Quota, QuotaEntity, QuotaSelector, User, check_user_name,
    principal,
};
use millrace_metadata::{Change, ClusterSpec, OwningResource};

use super::topics::identity;
use crate::draft::Draft;
use crate::{
    AccessEdit, AdminOutcome, AdminRejection, DeclaredUser, MAX_ACLS, MAX_USERS, Reason, Response,
};

pub(super) fn answer(outcomes: impl IntoIterator<Item = Result<(), AdminRejection>>) -> Response {
    Response::AdminResults(
        outcomes.into_iter().map(|it| it.map(|()| AdminOutcome::default())).collect(),
    )
}

/// On a Kafka client's word.
pub(super) fn alter(
    draft: &mut Draft,
    edit: AccessEdit,
    validate_only: bool,
    key: DecoyKey,
) -> Result<(), AdminRejection> {
    let access = draft.access();
    let change = match edit {
        AccessEdit::AddAcl(acl) if access.has_acl(&acl) => return Ok(()),
        AccessEdit::RemoveAcl(acl) if !access.has_acl(&acl) => return Ok(()),
        AccessEdit::AddAcl(acl) => {
            acl.check().map_err(|why| Reason::InvalidRequest.because(why))?;
            check_unowned(draft, acl.principal.strip_prefix("User:"))?;
            check_room(access.acl_count() + 1, MAX_ACLS, "ACLs")?;
            AccessChange::AddAcl(acl)
        }
        AccessEdit::RemoveAcl(acl) => {
            check_unowned(draft, acl.principal.strip_prefix("User:"))?;
            AccessChange::RemoveAcl(acl)
        }
        AccessEdit::Credentials { user: name, set, remove } => {
            check_user(draft, &name)?;
            check_unowned(draft, Some(&name))?;
            let new = || User { since: draft.next_sequence(), ..User::default() };
            let mut user = access.user(&name).cloned().unwrap_or_else(new);
            for mechanism in remove {
                let missing = format!("the user has no credential for {}", mechanism.name());
                user.credentials
                    .remove(&mechanism)
                    .ok_or(Reason::UnknownCredential.because(missing))?;
            }
            user.credentials.extend(set);
            match user.credentials.is_empty() {
                true => AccessChange::RemoveUser(name),
                false => AccessChange::SetUser(name, user),
            }
        }
        AccessEdit::Quota(entity, rates) => {
            if let QuotaEntity { user: QuotaSelector::Named(name), client_id } = &entity {
                // With a client id too, it would take precedence over the resource's.
                check_unowned(draft, Some(name)).or_else(|refusal| {
                    let is_removal = rates.iter().all(|(_, rate)| rate.is_none());
                    (is_removal && *client_id != QuotaSelector::Absent).then_some(()).ok_or(refusal)
                })?;
            }
            if draft.spec().client_quotas.contains_key(&entity) {
                return Err(Reason::Owned.because("the StreamCluster declares this quota"));
            }
            let known = access.quotas().get(&entity).copied();
            let mut quota = known.unwrap_or_default();
            rates.into_iter().for_each(|(flow, rate)| quota.set(flow, rate));
            if known.is_none() && quota != Quota::default() {
                check_room(access.quotas().len() + 1, MAX_USERS, "quotas")?;
            }
            AccessChange::SetQuota(entity, quota)
        }
    };
    if !validate_only {
        make(draft, change);
        ensure_key(draft, key);
    }
    Ok(())
}

/// Creates or adopts the user, and makes it what its owner declares.
pub(super) fn apply(
    draft: &mut Draft,
    declared: DeclaredUser,
    key: DecoyKey,
) -> Result<(), AdminRejection> {
    let DeclaredUser { name, user, rules, quota } = declared;
    check_user(draft, &name)?;
    let owner =
        user.owner.as_ref().ok_or(Reason::InvalidRequest.because("the owner is missing"))?;
    let known = draft.access().user(&name);
    if let Some(holder) = known.and_then(|it| it.owner.as_ref())
        && (&holder.namespace, &holder.name) != (&owner.namespace, &owner.name)
    {
        return Err(owned(&name, holder));
    }
    let acls: Vec<_> =
        rules.into_iter().map(|rule| Acl { principal: principal(&name), rule }).collect();
    acls.iter().try_for_each(Acl::check).map_err(|why| Reason::InvalidRequest.because(why))?;
    let others = draft.access().acl_count() - draft.access().rules_of(&principal(&name)).count();
    check_room(others + acls.len(), MAX_ACLS, "ACLs")?;

    let kept = known
        .filter(|it| it.owner.as_ref().map(identity) == Some(identity(owner)))
        .map(|it| it.since);
    let user = User { since: kept.unwrap_or(draft.next_sequence()), ..user };
    replace_rights(draft, &name, acls, quota);
    make(draft, AccessChange::SetUser(name, user));
    ensure_key(draft, key);
    Ok(())
}

pub(super) fn release(
    draft: &mut Draft,
    name: String,
    owner: &OwningResource,
) -> Result<(), AdminRejection> {
    match draft.access().user(&name).and_then(|it| it.owner.as_ref()) {
        // The uid counts here: a late request of a predecessor must not revoke a successor.
        Some(holder) if identity(holder) != identity(owner) => return Err(owned(&name, holder)),
        Some(_) => {
            replace_rights(draft, &name, Vec::new(), Quota::default());
            make(draft, AccessChange::RemoveUser(name));
        }
        None => {}
    }
    Ok(())
}

/// Brings the quotas in line with a spec that has just replaced `before`.
pub(super) fn follow_spec(draft: &mut Draft, before: &ClusterSpec) {
    let declared = draft.spec().client_quotas.clone();
    for entity in before.client_quotas.keys().chain(declared.keys()) {
        let quota = declared.get(entity).copied().unwrap_or_default();
        make(draft, AccessChange::SetQuota(entity.clone(), quota));
    }
}

/// `acls` are in order.
fn replace_rights(draft: &mut Draft, name: &str, acls: Vec<Acl>, quota: Quota) {
    let principal = principal(name);
    let held = draft.access().rules_of(&principal).cloned();
    let held = held.map(|rule| Acl { principal: principal.clone(), rule });
    let stale: Vec<_> = held.filter(|acl| acls.binary_search(acl).is_err()).collect();
    stale.into_iter().for_each(|acl| make(draft, AccessChange::RemoveAcl(acl)));
    acls.into_iter().for_each(|acl| make(draft, AccessChange::AddAcl(acl)));
    make(draft, AccessChange::SetQuota(QuotaEntity::of_user(name), quota));
}

fn ensure_key(draft: &mut Draft, key: DecoyKey) {
    if draft.access().decoy_key().is_none() && draft.access().users().len() > 0 {
        make(draft, AccessChange::SetDecoyKey(key));
    }
}

/// Unless it would change nothing.
fn make(draft: &mut Draft, change: AccessChange) {
    let access = draft.access();
    let holds_already = match &change {
        AccessChange::SetUser(name, user) => access.user(name) == Some(user),
        AccessChange::RemoveUser(name) => access.user(name).is_none(),
        AccessChange::AddAcl(acl) => access.has_acl(acl),
        AccessChange::RemoveAcl(acl) => !access.has_acl(acl),
        AccessChange::SetQuota(entity, quota) => {
            access.quotas().get(entity).copied().unwrap_or_default() == *quota
        }
        AccessChange::SetDecoyKey(_) => false,
    };
    if !holds_already {
        if let AccessChange::SetUser(user, _) | AccessChange::RemoveUser(user) = &change {
            let verb = if matches!(change, AccessChange::SetUser(..)) { "set" } else { "removed" };
            tracing::info!(target: "millrace::audit", "changed: {verb} the user {user:?}");
        }
        draft.change(Change::Access(change));
    }
}

fn check_user(draft: &Draft, name: &str) -> Result<(), AdminRejection> {
    check_user_name(name).map_err(|why| Reason::InvalidRequest.because(why))?;
    let is_new = draft.access().user(name).is_none();
    check_room(draft.access().users().len() + usize::from(is_new), MAX_USERS, "users")
}

fn check_unowned(draft: &Draft, name: Option<&str>) -> Result<(), AdminRejection> {
    let found = name.and_then(|name| Some((name, draft.access().user(name)?.owner.as_ref()?)));
    found.map_or(Ok(()), |(name, holder)| Err(owned(name, holder)))
}

fn check_room(count: usize, max: usize, what: &str) -> Result<(), AdminRejection> {
    let full = || Reason::InvalidRequest.because(format!("a cluster has at most {max} {what}"));
    (count <= max).then_some(()).ok_or_else(full)
}

fn owned(user: &str, OwningResource { namespace, name, .. }: &OwningResource) -> AdminRejection {
    Reason::Owned.because(format!(
        "the user {user:?} is owned by the StreamUser {name:?} in namespace {namespace:?}"
    ))
}
