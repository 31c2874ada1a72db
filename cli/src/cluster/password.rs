//! `millrace cluster set-password`: makes a SCRAM user, with no Kafka client that is allowed to.

use std::io::{self, IsTerminal, Read};

use millrace_rpc::proto::AlterAccessRequest;
use millrace_rpc::proto::alter_access_request::edit::Kind;
use millrace_rpc::proto::alter_access_request::{Credentials, Edit};

use crate::failure::Failure;
use crate::link::Link;

const MAX_BYTES: usize = 1024;

pub(super) async fn set(user: String, link: &Link) -> Result<(), Failure> {
    let seed = millrace_runtime::random_uuid().to_be_bytes();
    let set =
        millrace_sasl::derive_credentials(read()?.as_bytes(), &seed).into_iter().map(Into::into);
    let edit = Credentials { user, set: set.collect(), remove: Vec::new() };
    let edits = vec![Edit { kind: Some(Kind::Credentials(edit)) }];
    link.alter_access(&AlterAccessRequest { edits, validate_only: false }).await
}

/// Without what an editor adds to a file of one line.
fn read() -> Result<String, Failure> {
    let usage = |why: &str| Failure::Usage(format!("the password, on standard input, {why}"));
    if io::stdin().is_terminal() {
        return Err(usage("must come from a file or a pipe: a terminal would show it"));
    }
    let mut bytes = Vec::new();
    let read = io::stdin().take(2 * MAX_BYTES as u64).read_to_end(&mut bytes);
    read.map_err(Failure::system("read the password"))?;
    let text = str::from_utf8(&bytes).map_err(|_| usage("is not UTF-8"))?;
    match text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']) {
        line if !(1..=MAX_BYTES).contains(&line.len()) => {
            Err(usage(&format!("must have 1 to {MAX_BYTES} bytes")))
        }
        line if line.contains(['\n', '\r', '\0']) => Err(usage("must be one line of text")),
        line => Ok(line.to_owned()),
    }
}
