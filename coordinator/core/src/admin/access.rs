//! Changes users, ACLs and quotas, for Kafka clients and for the resources that own them.

use std::num::NonZeroU64;

use millrace_credentials::{ScramCredential, ScramMechanism};
use millrace_metadata::access::{
    AccessChange, Acl, DecoyKey, Quota, QuotaEntity, QuotaSelector, QuotaType, User,
    check_user_name, principal,
};
use millrace_metadata::{Change, ClusterSpec, OwningResource};

use super::validation::{has_same_name, is_same_object};
use crate::draft::Draft;
use crate::limits::{MAX_ACLS, MAX_USERS};
use crate::request::{AccessEdit, AdminRejection, DeclaredUser, Reason};

/// Applies one edit that a Kafka client has requested.
pub(crate) fn alter_access(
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
            acl.check().map_err(|error| Reason::InvalidRequest.with_message(error))?;
            check_acl_not_owned(draft, &acl)?;
            check_limit(access.acl_count() + 1, MAX_ACLS, "ACLs")?;
            AccessChange::AddAcl(acl)
        }
        AccessEdit::RemoveAcl(acl) => {
            check_acl_not_owned(draft, &acl)?;
            AccessChange::RemoveAcl(acl)
        }
        AccessEdit::Credentials { user, set, remove } => {
            credentials_change(draft, user, set, remove)?
        }
        AccessEdit::Quota(entity, rates) => quota_change(draft, entity, rates)?,
    };
    if !validate_only {
        apply_if_changed(draft, change);
        ensure_decoy_key(draft, key);
    }
    Ok(())
}

fn credentials_change(
    draft: &Draft,
    name: String,
    set: Vec<(ScramMechanism, ScramCredential)>,
    remove: Vec<ScramMechanism>,
) -> Result<AccessChange, AdminRejection> {
    check_user(draft, &name)?;
    check_user_not_owned(draft, &name)?;
    let mut user = match draft.access().user(&name) {
        Some(user) => user.clone(),
        None => User { since: draft.next_sequence(), ..User::default() },
    };
    for mechanism in remove {
        if user.credentials.remove(&mechanism).is_none() {
            let message = format!("the user has no credential for {}", mechanism.name());
            return Err(Reason::UnknownCredential.with_message(message));
        }
    }
    user.credentials.extend(set);
    if user.credentials.is_empty() {
        return Ok(AccessChange::RemoveUser(name));
    }
    Ok(AccessChange::SetUser(name, user))
}

fn quota_change(
    draft: &Draft,
    entity: QuotaEntity,
    rates: Vec<(QuotaType, Option<NonZeroU64>)>,
) -> Result<AccessChange, AdminRejection> {
    if let QuotaSelector::Named(name) = &entity.user {
        // A quota for an owned user and a client id would take precedence over the resource's
        // quota, so a client may only remove it.
        let is_removal = rates.iter().all(|(_, rate)| rate.is_none());
        if !is_removal || entity.client_id == QuotaSelector::Absent {
            check_user_not_owned(draft, name)?;
        }
    }
    if draft.spec().client_quotas.contains_key(&entity) {
        return Err(Reason::Owned.with_message("the StreamCluster declares this quota"));
    }
    let quotas = draft.access().quotas();
    let existing = quotas.get(&entity).copied();
    let mut quota = existing.unwrap_or_default();
    for (quota_type, rate) in rates {
        quota.set(quota_type, rate);
    }
    if existing.is_none() && quota != Quota::default() {
        check_limit(quotas.len() + 1, MAX_USERS, "quotas")?;
    }
    Ok(AccessChange::SetQuota(entity, quota))
}

/// Creates or adopts the user, and makes it match what its StreamUser declares.
pub(crate) fn apply_user(
    draft: &mut Draft,
    declared: DeclaredUser,
    key: DecoyKey,
) -> Result<(), AdminRejection> {
    let DeclaredUser { name, mut user, rules, quota } = declared;
    check_user(draft, &name)?;
    let Some(owner) = &user.owner else {
        return Err(Reason::InvalidRequest.with_message("the owner is missing"));
    };
    // The user keeps its `since` only under the same owner, so that a client which authenticated
    // before an adoption gets none of the new ACLs.
    let mut since = draft.next_sequence();
    if let Some(existing) = draft.access().user(&name)
        && let Some(current_owner) = &existing.owner
    {
        if !has_same_name(current_owner, owner) {
            return Err(user_is_owned(&name, current_owner));
        }
        if is_same_object(current_owner, owner) {
            since = existing.since;
        }
    }
    let principal = principal(&name);
    let acls: Vec<_> =
        rules.into_iter().map(|rule| Acl { principal: principal.clone(), rule }).collect();
    acls.iter()
        .try_for_each(Acl::check)
        .map_err(|error| Reason::InvalidRequest.with_message(error))?;
    let other_acls = draft.access().acl_count() - draft.access().rules_of(&principal).count();
    check_limit(other_acls + acls.len(), MAX_ACLS, "ACLs")?;

    user.since = since;
    replace_acls_and_quota(draft, &name, acls, quota);
    apply_if_changed(draft, AccessChange::SetUser(name, user));
    ensure_decoy_key(draft, key);
    Ok(())
}

/// Removes the user of a deleted StreamUser, with its ACLs and its quota.
pub(crate) fn release_user(
    draft: &mut Draft,
    name: String,
    owner: &OwningResource,
) -> Result<(), AdminRejection> {
    let Some(current_owner) = owner_of(draft, &name) else { return Ok(()) };
    // The uid must match too: a late request for a deleted resource must not revoke the user of a
    // new resource with the same name.
    if !is_same_object(current_owner, owner) {
        return Err(user_is_owned(&name, current_owner));
    }
    replace_acls_and_quota(draft, &name, Vec::new(), Quota::default());
    apply_if_changed(draft, AccessChange::RemoveUser(name));
    Ok(())
}

/// Updates the quotas that the spec declares, after that spec has replaced `previous`.
pub(crate) fn update_declared_quotas(draft: &mut Draft, previous: &ClusterSpec) {
    let declared = draft.spec().client_quotas.clone();
    for entity in previous.client_quotas.keys().chain(declared.keys()) {
        let quota = declared.get(entity).copied().unwrap_or_default();
        apply_if_changed(draft, AccessChange::SetQuota(entity.clone(), quota));
    }
}

/// `acls` must be sorted.
fn replace_acls_and_quota(draft: &mut Draft, name: &str, acls: Vec<Acl>, quota: Quota) {
    debug_assert!(acls.is_sorted(), "the ACLs come from an ordered set");
    let principal = principal(name);
    let existing = draft.access().rules_of(&principal).cloned();
    let existing = existing.map(|rule| Acl { principal: principal.clone(), rule });
    let removed: Vec<_> = existing.filter(|acl| acls.binary_search(acl).is_err()).collect();
    for acl in removed {
        apply_if_changed(draft, AccessChange::RemoveAcl(acl));
    }
    for acl in acls {
        apply_if_changed(draft, AccessChange::AddAcl(acl));
    }
    apply_if_changed(draft, AccessChange::SetQuota(QuotaEntity::of_user(name), quota));
}

fn ensure_decoy_key(draft: &mut Draft, key: DecoyKey) {
    if draft.access().decoy_key().is_none() && draft.access().users().len() > 0 {
        apply_if_changed(draft, AccessChange::SetDecoyKey(key));
    }
}

fn apply_if_changed(draft: &mut Draft, change: AccessChange) {
    let access = draft.access();
    let is_unchanged = match &change {
        AccessChange::SetUser(name, user) => access.user(name) == Some(user),
        AccessChange::RemoveUser(name) => access.user(name).is_none(),
        AccessChange::AddAcl(acl) => access.has_acl(acl),
        AccessChange::RemoveAcl(acl) => !access.has_acl(acl),
        AccessChange::SetQuota(entity, quota) => {
            access.quotas().get(entity).copied().unwrap_or_default() == *quota
        }
        AccessChange::SetDecoyKey(_) => false,
    };
    if is_unchanged {
        return;
    }
    match &change {
        AccessChange::SetUser(name, _) => {
            tracing::info!(target: "millrace::audit", "changed: set the user {name:?}");
        }
        AccessChange::RemoveUser(name) => {
            tracing::info!(target: "millrace::audit", "changed: removed the user {name:?}");
        }
        _ => {}
    }
    draft.apply(Change::Access(change));
}

/// Checks the name, and that the cluster has space for the user if it is new.
fn check_user(draft: &Draft, name: &str) -> Result<(), AdminRejection> {
    check_user_name(name).map_err(|error| Reason::InvalidRequest.with_message(error))?;
    let is_new = draft.access().user(name).is_none();
    check_limit(draft.access().users().len() + usize::from(is_new), MAX_USERS, "users")
}

fn check_acl_not_owned(draft: &Draft, acl: &Acl) -> Result<(), AdminRejection> {
    match acl.principal.strip_prefix("User:") {
        Some(name) => check_user_not_owned(draft, name),
        None => Ok(()),
    }
}

fn check_user_not_owned(draft: &Draft, name: &str) -> Result<(), AdminRejection> {
    match owner_of(draft, name) {
        Some(owner) => Err(user_is_owned(name, owner)),
        None => Ok(()),
    }
}

fn check_limit(count: usize, max: usize, plural: &str) -> Result<(), AdminRejection> {
    if count > max {
        let message = format!("a cluster has at most {max} {plural}");
        return Err(Reason::InvalidRequest.with_message(message));
    }
    Ok(())
}

fn owner_of<'a>(draft: &'a Draft, user: &str) -> Option<&'a OwningResource> {
    draft.access().user(user)?.owner.as_ref()
}

fn user_is_owned(user: &str, owner: &OwningResource) -> AdminRejection {
    Reason::Owned.with_message(format!(
        "the user {user:?} is owned by the StreamUser {:?} in namespace {:?}",
        owner.name, owner.namespace
    ))
}
