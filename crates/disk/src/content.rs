//! One file of a [`MemoryDisk`](super::MemoryDisk): what is cached, and what a power cut leaves.

use std::mem;

const SECTOR_BYTES: usize = 512;

#[derive(Clone, Debug, Default)]
pub(super) struct Content {
    visible: Vec<u8>,
    durable: Vec<u8>,
    unflushed: Vec<Change>,
    /// The file's size, if space beyond its written bytes has been allocated.
    allocated_bytes: u64,
}

#[derive(Clone, Debug)]
enum Change {
    Write(usize, Vec<u8>),
    Resize(usize),
}

impl Content {
    pub(super) fn bytes(&self) -> &[u8] {
        &self.visible
    }

    pub(super) fn size_bytes(&self) -> u64 {
        self.allocated_bytes.max(self.visible.len() as u64)
    }

    pub(super) fn allocate(&mut self, size_bytes: u64) {
        self.allocated_bytes = self.allocated_bytes.max(size_bytes);
    }

    pub(super) fn write(&mut self, position: usize, bytes: &[u8]) {
        self.change(Change::Write(position, bytes.to_vec()));
    }

    pub(super) fn resize(&mut self, size_bytes: usize) {
        let only_frees_allocation =
            (self.visible.len()..self.allocated_bytes as usize).contains(&size_bytes);
        self.allocated_bytes = self.allocated_bytes.min(size_bytes as u64);
        if only_frees_allocation {
            return;
        }
        // Dirty pages past the new end are dropped unwritten.
        for change in &mut self.unflushed {
            if let Change::Write(position, bytes) = change {
                bytes.truncate(size_bytes.saturating_sub(*position));
            }
        }
        self.change(Change::Resize(size_bytes));
    }

    fn change(&mut self, change: Change) {
        change.apply(&mut self.visible);
        self.unflushed.push(change);
    }

    pub(super) fn sync(&mut self) {
        mem::take(&mut self.unflushed).iter().for_each(|change| change.apply(&mut self.durable));
    }

    pub(super) fn fail_fsync(&mut self) {
        self.unflushed.clear();
    }

    pub(super) fn crash(&mut self, random: &mut CrashRandom) {
        for change in mem::take(&mut self.unflushed) {
            change.apply_in_crash(&mut self.durable, random);
        }
        self.visible = self.durable.clone();
    }

    /// Flips the bits of `mask` in every copy of the byte `at`.
    pub(super) fn flip(&mut self, at: usize, mask: u8) {
        let unflushed = self.unflushed.iter_mut().filter_map(|change| match change {
            Change::Write(position, bytes) => bytes.get_mut(at.checked_sub(*position)?),
            Change::Resize(_) => None,
        });
        let copies = unflushed.chain(self.visible.get_mut(at)).chain(self.durable.get_mut(at));
        copies.for_each(|byte| *byte ^= mask);
    }
}

impl Change {
    fn apply(&self, file: &mut Vec<u8>) {
        match self {
            Change::Write(position, bytes) => overwrite(file, *position, bytes),
            Change::Resize(size_bytes) => file.resize(*size_bytes, 0),
        }
    }

    fn apply_in_crash(&self, file: &mut Vec<u8>, random: &mut CrashRandom) {
        if !random.loses() {
            return self.apply(file);
        }
        let Change::Write(position, bytes) = self else { return };
        match random.below(3) {
            0 => {
                overwrite(file, *position, &bytes[..random.below(bytes.len() as u64 + 1) as usize])
            }
            1 => {
                for (n, sector) in bytes.chunks(SECTOR_BYTES).enumerate() {
                    if random.below(2) == 0 {
                        overwrite(file, position + n * SECTOR_BYTES, sector);
                    }
                }
            }
            _ => {}
        }
    }
}

fn overwrite(file: &mut Vec<u8>, position: usize, bytes: &[u8]) {
    if !bytes.is_empty() {
        let end = position + bytes.len();
        file.resize(file.len().max(end), 0);
        file[position..end].copy_from_slice(bytes);
    }
}

/// SplitMix64, and how harsh this crash is.
#[derive(Debug)]
pub(super) struct CrashRandom {
    state: u64,
    loss_percent: u64,
}

impl CrashRandom {
    pub(super) fn new(seed: u64) -> CrashRandom {
        let mut random = CrashRandom { state: seed, loss_percent: 0 };
        random.loss_percent = [10, 30, 60, 100][random.below(4) as usize];
        random
    }

    pub(super) fn loses(&mut self) -> bool {
        self.below(100) < self.loss_percent
    }

    fn below(&mut self, bound: u64) -> u64 {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ (self.state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) % bound
    }
}
