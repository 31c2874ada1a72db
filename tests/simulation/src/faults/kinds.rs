//! The kinds of faults. `docs/internals/simulator.md` describes each.

macro_rules! faults {
    ($($name:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub(crate) enum Fault {
            $($name,)*
        }

        impl Fault {
            pub(super) const ALL: &[Fault] = &[$(Fault::$name,)*];
        }
    };
}

faults! {
    Kill,
    KillAll,
    Stop,
    PowerCut,
    PowerCutAll,
    Pause,
    KillCoordinator,
    ChangeRelease,
    ClockJump,
    Isolate,
    Split,
    OneWay,
    Congestion,
    ResetConnections,
    FailedFsync,
    ReadOnlyDisk,
    FullDisk,
    CrawlingDisk,
    HungDisk,
    CorruptBatch,
    CorruptMetadata,
    NewVolume,
    OlderSnapshot,
    CloneCluster,
    StoreUnreachable,
    StoreLosesResponses,
    StoreRolledBack,
    BucketUnreachable,
    BucketOutage,
    BucketDeniesAccess,
    BucketThrottles,
    BucketLosesResponses,
    BucketWritesLate,
    DamagedObject,
    OlderManifest,
    TieringDisabled,
}

impl Fault {
    pub(super) fn needs_bucket(self) -> bool {
        self >= Fault::BucketUnreachable
    }
}
