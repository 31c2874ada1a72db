//! `millrace cluster set-password`, which creates a SCRAM user even if no Kafka client is
//! authorized to do so yet.

use std::io::{self, IsTerminal, Read};

use millrace_rpc::proto::AlterAccessRequest;
use millrace_rpc::proto::alter_access_request::edit::Kind;
use millrace_rpc::proto::alter_access_request::{Credentials, Edit};

use crate::admin::AdminClient;
use crate::failure::Failure;

const MAX_BYTES: usize = 1024;

pub(super) async fn set(user: String, admin: &AdminClient) -> Result<(), Failure> {
    let seed = millrace_runtime::random_uuid().to_be_bytes();
    let credentials = millrace_sasl::derive_credentials(read_password()?.as_bytes(), &seed);
    let set = credentials.into_iter().map(Into::into);
    let edit = Credentials { user, set: set.collect(), remove: Vec::new() };
    let edits = vec![Edit { kind: Some(Kind::Credentials(edit)) }];
    admin.alter_access(&AlterAccessRequest { edits, validate_only: false }).await
}

/// Reads the password, without the byte order mark and the line ending that an editor may have
/// added.
fn read_password() -> Result<String, Failure> {
    let usage = |problem: &str| Failure::Usage(format!("the password on standard input {problem}"));
    if io::stdin().is_terminal() {
        return Err(usage("must come from a file or a pipe: a terminal would show it"));
    }
    let mut bytes = Vec::new();
    // The limit leaves room for UTF-16, a byte order mark and a line ending.
    let read = io::stdin().take(4 * MAX_BYTES as u64).read_to_end(&mut bytes);
    read.map_err(Failure::system("read the password"))?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        return Err(usage("is not UTF-8"));
    }
    match text.trim_end_matches(['\r', '\n']) {
        line if !(1..=MAX_BYTES).contains(&line.len()) => {
            Err(usage(&format!("must have 1 to {MAX_BYTES} bytes")))
        }
        line if line.contains(['\n', '\r', '\0']) => Err(usage("must be one line of text")),
        line => Ok(line.to_owned()),
    }
}
