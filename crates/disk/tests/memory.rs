//! What a power cut leaves on a disk in memory.

use std::path::Path;

use millrace_disk::{Disk, MemoryDisk};

#[test]
fn removing_a_directory_does_not_take_the_files_of_its_successor() {
    let [logs, topic, log, file] = ["/logs", "/logs/a", "/logs/a/0", "/logs/a/0/x"].map(Path::new);
    let disk = MemoryDisk::new();
    disk.create_dir(topic).unwrap();
    disk.fsync_dir(Path::new("/")).unwrap();
    disk.fsync_dir(logs).unwrap();
    disk.remove_dir(topic).unwrap();
    disk.create_dir(log).unwrap();
    disk.create(file).unwrap();
    [log, topic, logs].into_iter().for_each(|dir| disk.fsync_dir(dir).unwrap());
    disk.crash(0);
    assert_eq!(disk.files_below(logs), [file]);
}
