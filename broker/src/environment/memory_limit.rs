//! Finding the memory that this process may use.

use std::fs;
use std::path::Path;

/// Assumed on a system that has no `/proc`.
const DEFAULT_LIMIT_BYTES: u64 = 4 << 30;

/// Returns the lowest limit of the process's cgroup and those above it, or the machine's memory if that is
/// less. It reads a few small files.
pub fn memory_limit_bytes() -> u64 {
    lowest_limit(|path| fs::read_to_string(path).ok()).unwrap_or(DEFAULT_LIMIT_BYTES)
}

fn lowest_limit(read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let text = |path: &Path| read(path).unwrap_or_default();
    let machine_kib = field(&text("/proc/meminfo".as_ref()), "MemTotal:");
    let mut limits = Vec::from_iter(machine_kib.map(|size_kib| size_kib << 10));
    let memberships = text("/proc/self/cgroup".as_ref());
    for mount in text("/proc/self/mountinfo".as_ref()).lines().filter_map(CgroupMount::parse) {
        let Some(cgroup) = mount.own_cgroup(&memberships) else { continue };
        // A container may see only its own cgroup, mounted as if it were the root.
        let relative = Path::new(cgroup).strip_prefix(mount.root).unwrap_or("".as_ref());
        for directory in relative.ancestors().map(|path| Path::new(mount.point).join(path)) {
            for name in ["memory.max", "memory.high", "memory.limit_in_bytes"] {
                // Version 2 writes "max" for no limit, and version 1 a huge number.
                limits.extend(text(&directory.join(name)).trim().parse::<u64>().ok());
            }
            // Version 1 also reports the limit of the cgroups above those that are visible.
            limits
                .extend(field(&text(&directory.join("memory.stat")), "hierarchical_memory_limit"));
        }
    }
    limits.into_iter().min()
}

/// Returns the number on the line that starts with `name`.
fn field(text: &str, name: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name))?;
    rest.split_whitespace().next()?.parse().ok()
}

/// A mounted hierarchy that may have the memory controller.
struct CgroupMount<'a> {
    /// The cgroup that is mounted.
    root: &'a str,
    point: &'a str,
    /// How `/proc/self/cgroup` names the hierarchy. The name of version 2's is empty.
    controller: &'static str,
}

impl<'a> CgroupMount<'a> {
    fn parse(line: &'a str) -> Option<CgroupMount<'a>> {
        let (mount, file_system) = line.split_once(" - ")?;
        let controller = match file_system.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => "",
            ["cgroup", _, options] if options.split(',').any(|name| name == "memory") => "memory",
            _ => return None,
        };
        let mut fields = mount.split(' ').skip(3);
        Some(CgroupMount { root: fields.next()?, point: fields.next()?, controller })
    }

    fn own_cgroup<'m>(&self, memberships: &'m str) -> Option<&'m str> {
        memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == self.controller).then_some(path)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const V2_MOUNT: &str = "30 25 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw,nsdelegate";

    fn limit(cgroup: &str, mounts: &str, files: &[(&str, &str)]) -> Option<u64> {
        let process = [
            ("/proc/meminfo", "MemTotal:  1000 kB\nMemFree: 1 kB\n"),
            ("/proc/self/cgroup", cgroup),
            ("/proc/self/mountinfo", mounts),
        ];
        lowest_limit(|path| {
            let found = process.iter().chain(files).find(|(name, _)| path == Path::new(name));
            found.map(|(_, content)| content.to_string())
        })
    }

    #[test]
    fn the_lowest_limit_of_nested_cgroups_counts() {
        let files = [
            ("/cg/pod/broker/memory.max", "max\n"),
            ("/cg/pod/broker/memory.high", "700\n"),
            ("/cg/pod/memory.max", "500\n"),
            ("/cg/other/memory.max", "100\n"),
        ];
        assert_eq!(limit("0::/pod/broker\n", V2_MOUNT, &files), Some(500));
        assert_eq!(limit("0::/pod/broker\n", V2_MOUNT, &files[..2]), Some(700));
        assert_eq!(limit("0::/\n", V2_MOUNT, &[("/cg/memory.max", "300\n")]), Some(300));
    }

    #[test]
    fn a_container_on_version_1_sees_its_own_cgroup_as_the_root() {
        let cgroups = "5:cpu,cpuacct:/elsewhere\n4:memory:/docker/a\n0::/\n";
        let mount = "40 36 0:36 /docker/a /cg/memory ro - cgroup cgroup rw,memory";
        let files = [
            ("/cg/memory/memory.limit_in_bytes", "900\n"),
            ("/cg/memory/memory.stat", "cache 1\nhierarchical_memory_limit 800\n"),
        ];
        assert_eq!(limit(cgroups, mount, &files[..1]), Some(900));
        assert_eq!(limit(cgroups, mount, &files), Some(800));
    }

    #[test]
    fn without_a_lower_limit_the_machines_memory_counts() {
        let files = [("/cg/memory.max", "9223372036854771712\n")];
        assert_eq!(limit("0::/\n", V2_MOUNT, &files), Some(1000 << 10));
        assert_eq!(limit("", "", &[]), Some(1000 << 10));
        assert_eq!(lowest_limit(|_| None), None);
    }
}
