//! One file of a [`MemoryDisk`](super::MemoryDisk): what is cached, and what a power cut leaves.

use std::mem;

const SECTOR_BYTES: usize = 512;

#[derive(Debug, Default)]
pub(super) struct Content {
    visible: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<Change>,
}

#[derive(Debug)]
enum Change {
    Write(usize, Vec<u8>),
    Resize(usize),
}

impl Content {
    pub(super) fn bytes(&self) -> &[u8] {
        &self.visible
    }

    pub(super) fn write(&mut self, position: usize, bytes: &[u8]) {
        self.change(Change::Write(position, bytes.to_vec()));
    }

    pub(super) fn resize(&mut self, size_bytes: usize) {
        // Dirty pages past the new end are dropped unwritten.
        for change in &mut self.unsynced {
            if let Change::Write(position, bytes) = change {
                bytes.truncate(size_bytes.saturating_sub(*position));
            }
        }
        self.change(Change::Resize(size_bytes));
    }

    fn change(&mut self, change: Change) {
        change.apply(&mut self.visible);
        self.unsynced.push(change);
    }

    pub(super) fn sync(&mut self) {
        mem::take(&mut self.unsynced).iter().for_each(|change| change.apply(&mut self.durable));
    }

    pub(super) fn fail_sync(&mut self) {
        self.unsynced.clear();
    }

    pub(super) fn crash(&mut self, dice: &mut Dice) {
        for change in mem::take(&mut self.unsynced) {
            change.apply_in_crash(&mut self.durable, dice);
        }
        self.visible = self.durable.clone();
    }

    /// Flips the bits of `mask` in every copy of the byte `at`.
    pub(super) fn flip(&mut self, at: usize, mask: u8) {
        let unsynced = self.unsynced.iter_mut().filter_map(|change| match change {
            Change::Write(position, bytes) => bytes.get_mut(at.checked_sub(*position)?),
            Change::Resize(_) => None,
        });
        let copies = unsynced.chain(self.visible.get_mut(at)).chain(self.durable.get_mut(at));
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

    fn apply_in_crash(&self, file: &mut Vec<u8>, dice: &mut Dice) {
        if !dice.loses() {
            return self.apply(file);
        }
        let Change::Write(position, bytes) = self else { return };
        match dice.below(3) {
            0 => overwrite(file, *position, &bytes[..dice.below(bytes.len() as u64 + 1) as usize]),
            1 => {
                for (n, sector) in bytes.chunks(SECTOR_BYTES).enumerate() {
                    if dice.below(2) == 0 {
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
pub(super) struct Dice {
    state: u64,
    loss_percent: u64,
}

impl Dice {
    pub(super) fn new(seed: u64) -> Dice {
        let mut dice = Dice { state: seed, loss_percent: 0 };
        dice.loss_percent = [10, 30, 60, 100][dice.below(4) as usize];
        dice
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
