//! The settings of glibc's allocator, and the only `unsafe` code.

/// To be called before any thread is started.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub(crate) fn configure() {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let settings = [
        // By default there are up to eight a core, and each keeps the buffers of its threads' reads.
        ("MALLOC_ARENA_MAX", libc::M_ARENA_MAX, cores.try_into().unwrap_or(i32::MAX)),
        // By default those buffers go back to the kernel, and are faulted in again for the next fetch.
        ("MALLOC_MMAP_THRESHOLD_", libc::M_MMAP_THRESHOLD, 8 << 20),
        ("MALLOC_TRIM_THRESHOLD_", libc::M_TRIM_THRESHOLD, 16 << 20),
    ];
    for (overriding_variable, setting, value) in settings {
        if std::env::var_os(overriding_variable).is_none() {
            #[expect(unsafe_code, reason = "it takes two integers, and no other thread runs yet")]
            unsafe {
                libc::mallopt(setting, value);
            }
        }
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub(crate) fn configure() {}
