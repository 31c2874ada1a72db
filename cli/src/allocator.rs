//! Configures glibc's allocator. This is the only `unsafe` code in the project.

/// Must be called before any thread is started.
///
/// Each arena may retain memory that its threads have freed. A process with a small memory limit
/// therefore gets fewer arenas, and each retains less.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub(crate) fn configure(memory_limit_bytes: u64) {
    let cores = std::thread::available_parallelism().map_or(1, usize::from) as u64;
    let arenas = cores.min(memory_limit_bytes >> 28).max(cores.min(2));
    // Below 1 GiB, each record buffer gets its own mapping, so a freed buffer never stays resident.
    let (mmap_bytes, trim_bytes) = match memory_limit_bytes >> 30 {
        0 => (256 << 10, 1 << 20),
        _ => (8 << 20, 16 << 20),
    };
    let settings = [
        // By default there are up to eight arenas per core, and each retains its threads' read
        // buffers.
        ("MALLOC_ARENA_MAX", libc::M_ARENA_MAX, arenas.try_into().unwrap_or(i32::MAX)),
        // By default freed buffers return to the kernel, and the next fetch faults them in again.
        ("MALLOC_MMAP_THRESHOLD_", libc::M_MMAP_THRESHOLD, mmap_bytes),
        ("MALLOC_TRIM_THRESHOLD_", libc::M_TRIM_THRESHOLD, trim_bytes),
    ];
    for (overriding_variable, setting, value) in settings {
        if std::env::var_os(overriding_variable).is_none() {
            #[expect(
                unsafe_code,
                reason = "mallopt takes two integers, and no other thread runs yet"
            )]
            unsafe {
                libc::mallopt(setting, value);
            }
        }
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub(crate) fn configure(_memory_limit_bytes: u64) {}
