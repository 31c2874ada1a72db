//! A `millrace dev` process that cannot outlive its test.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::{env, fs, thread};

use rustix::process::{Pid, Signal, kill_process};

use super::{TIMEOUT, eventually};

pub(super) struct Dev {
    process: Child,
    /// Kills the process when its input closes, which covers a test run that is itself killed.
    watchdog: Child,
}

#[derive(Clone, Copy)]
pub(crate) enum Stop {
    Terminate,
    Kill,
}

impl Dev {
    /// Returns the process and its brokers' addresses. Its log goes to [`log`].
    pub(super) fn start(directory: &Path) -> (Dev, String) {
        let log_file = fs::File::options().create(true).append(true).open(directory.join("log"));
        let mut process = Command::new(binary())
            .args(["dev", "--port", "0", "--data-dir"])
            .arg(directory.join("data"))
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(log_file.unwrap())
            .spawn()
            .unwrap();
        let stdout = BufReader::new(process.stdout.take().unwrap());
        let watchdog = Command::new("sh")
            .args(["-c", "read -r _; kill -KILL \"$0\"", &process.id().to_string()])
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        let dev = Dev { process, watchdog };

        let (sender, ready) = mpsc::sync_channel(1);
        thread::spawn(move || {
            for line in
                stdout.lines().map_while(Result::ok).filter(|line| line.starts_with("ready"))
            {
                sender.try_send(line).ok();
            }
        });
        let line = ready.recv_timeout(TIMEOUT);
        let line = line.unwrap_or_else(|_| panic!("never ready; the log:\n{}", log(directory)));
        let addresses = line.split_whitespace().find(|word| word.starts_with("127.0.0.1:"));
        (dev, addresses.expect("the ready line holds addresses").to_owned())
    }

    pub(super) fn stop(mut self, how: Stop) {
        if let Stop::Terminate = how {
            kill_process(Pid::from_child(&self.process), Signal::TERM).unwrap();
            let status = eventually("the process ends", || self.process.try_wait().unwrap());
            assert!(status.success(), "a clean stop ended with {status}");
        }
    }
}

impl Drop for Dev {
    fn drop(&mut self) {
        // The watchdog is killed first, so that it cannot signal a process id that has been reused.
        for child in [&mut self.watchdog, &mut self.process] {
            child.kill().ok();
            child.wait().ok();
        }
    }
}

/// Returns the binary that `MILLRACE_BIN` names, or else the one that Cargo last built with this
/// test's profile. `cargo test --workspace` builds that binary before it runs any test.
fn binary() -> PathBuf {
    let binary = match env::var_os("MILLRACE_BIN") {
        Some(path) if !path.is_empty() => PathBuf::from(path),
        _ => {
            // This test is `target/PROFILE/deps/protocol-HASH`.
            let test_executable = env::current_exe().unwrap();
            let profile_directory = test_executable.ancestors().nth(2).unwrap();
            profile_directory.join("millrace")
        }
    };
    assert!(
        binary.is_file(),
        "there is no binary at {binary:?}: run `cargo build`, or set MILLRACE_BIN to an absolute path"
    );
    binary
}

pub(super) fn log(directory: &Path) -> String {
    fs::read_to_string(directory.join("log")).unwrap_or_default()
}
