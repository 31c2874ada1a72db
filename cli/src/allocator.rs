//! The one setting that glibc's allocator is given, and the only `unsafe` code.

/// By default glibc gives threads up to eight arenas a core, and each keeps what was freed in it.
/// Every thread that has read from the disk then holds on to megabytes of buffers.
///
/// To be called before any thread is started. `MALLOC_ARENA_MAX` overrides it.
pub(crate) fn keep_to_an_arena_a_core() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if std::env::var_os("MALLOC_ARENA_MAX").is_none()
        && let Ok(cores) = std::thread::available_parallelism()
        && let Ok(arenas) = cores.get().try_into()
    {
        #[expect(unsafe_code, reason = "it takes two integers, and no other thread allocates yet")]
        unsafe {
            libc::mallopt(libc::M_ARENA_MAX, arenas);
        }
    }
}
