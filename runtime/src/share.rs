//! Divides a device's spare memory between the models that serve on it and those that are to wake.
//!
//! Each model has its KV floor whatever happens. The rest goes out in slabs, to the strongest claims
//! first, and is worked out afresh before every step. So it returns as soon as a stronger claim comes.

/// A model's KV grows by this much at a time, or by a block if that is more.
const SLAB_BYTES: u64 = 16 << 20;

/// In blocks of one model's KV. Its adapters make a second claim, with no floor.
#[derive(Clone, Copy, Debug, Default)]
pub struct Claim {
    pub block_bytes: u64,
    pub floor: usize,
    pub limit: usize,
    pub current: usize,
    /// The longest request that is running, and the longest that waits.
    pub running: usize,
    pub waiting: usize,
    /// For all its requests at once.
    pub working: usize,
    /// Prefixes, or adapters, that no request holds.
    pub cached: usize,
}

#[derive(Debug, PartialEq)]
pub struct Shares {
    pub blocks: Vec<usize>,
    /// How many of the arrivals, from the first, have their room.
    pub arrived: usize,
}

/// `spare` is what the floors leave, and `arrivals` is what each waking model needs of it.
pub fn share(mut spare: u64, claims: &[Claim], arrivals: &[u64]) -> Shares {
    let mut blocks: Vec<usize> = claims.iter().map(|claim| claim.floor).collect();
    // With `is_whole`, a part of what is wanted would be of no use.
    let mut grant = |spare: &mut u64, is_whole: bool, wanted: fn(&Claim) -> usize| {
        for (claim, blocks) in claims.iter().zip(&mut blocks) {
            let missing = wanted(claim).min(claim.limit).saturating_sub(*blocks) as u64;
            let given = missing.min(*spare / claim.block_bytes);
            if given == missing || !is_whole {
                *blocks += given as usize;
                *spare -= given * claim.block_bytes;
            }
        }
    };
    grant(&mut spare, false, |claim| claim.running.min(claim.current));
    let arrived = arrivals.iter().map_while(|bytes| spare.checked_sub(*bytes).map(|left| spare = left)).count();
    grant(&mut spare, true, |claim| claim.running);
    grant(&mut spare, true, |claim| claim.waiting);
    grant(&mut spare, false, |claim| claim.working.min(claim.current));
    grant(&mut spare, false, |claim| claim.in_slabs(claim.working));
    grant(&mut spare, false, |claim| claim.current);
    grant(&mut spare, false, |claim| claim.in_slabs(claim.working + claim.cached));
    Shares { blocks, arrived }
}

impl Claim {
    fn in_slabs(&self, blocks: usize) -> usize {
        let slab = (SLAB_BYTES / self.block_bytes).max(1) as usize;
        self.floor + blocks.saturating_sub(self.floor).next_multiple_of(slab)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spare_memory_goes_to_the_strongest_claim() {
        // Four blocks to a slab, and 20 to spare.
        const BLOCK: u64 = SLAB_BYTES / 4;
        let idle = Claim { block_bytes: BLOCK, floor: 10, limit: 100, current: 10, ..Claim::default() };
        let hoarder = Claim { current: 30, cached: 30, ..idle };
        let batch = Claim { current: 30, working: 30, running: 5, ..idle };
        let long = Claim { running: 25, ..batch };
        for (why, claims, arrivals, blocks, arrived) in [
            ("on demand, by slabs", [Claim { working: 11, ..idle }, idle], &[][..], [14, 10], 0),
            ("prefixes stay while nobody asks", [hoarder, idle], &[], [30, 10], 0),
            ("requests before prefixes", [hoarder, Claim { working: 18, ..idle }], &[], [22, 18], 0),
            ("a batch keeps what it uses", [Claim { working: 18, ..idle }, batch], &[], [10, 30], 0),
            ("a wake before a batch", [batch, idle], &[15], [15, 10], 1),
            ("a long request before a wake", [long, idle], &[5, 1, 0], [25, 10], 1),
            ("a long request before a batch", [batch, Claim { waiting: 22, ..idle }], &[], [18, 22], 0),
            ("no part of a long request", [batch, Claim { waiting: 31, ..idle }], &[], [30, 10], 0),
        ] {
            let arrivals: Vec<u64> = arrivals.iter().map(|blocks| blocks * BLOCK).collect();
            assert_eq!(share(20 * BLOCK, &claims, &arrivals), Shares { blocks: blocks.into(), arrived }, "{why}");
        }
    }
}
