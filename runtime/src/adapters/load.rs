//! Brings an adapter into host memory, packed for the back end and for its base: from the node's cache, or else from its
//! source.

use rouse_api::Format;
use rouse_api::rpc::{AdapterOrder, Revision};
use rouse_backend::{Backend, Bytes, LowRank, MatrixShape, PackedAdapter, Placed, Up};
use rouse_checkpoint::{Adapter, Cache, Change, Checkpoint, Config, Entry, Error, Part, Site, Sites, TensorIndex};
use tokio::task::spawn_blocking;

use crate::load::LoadError;

pub struct Loaded {
    pub packed: PackedAdapter,
    pub device_bytes: u64,
    /// The cache entry that the weights are a mapping of, if they are one.
    _entry: Option<Entry>,
}

/// Where each matrix lies, and the length of them all. This order is on disk, so changing it needs a new version of the
/// cache's format.
fn place<B: Backend>(sites: &Sites) -> (Vec<Option<LowRank>>, usize) {
    let mut end = 0;
    let mut next = |rows, columns| {
        let (shape, start) = (MatrixShape { rows, columns, format: Format::Bf16 }, end);
        end += shape.packed_bytes::<B>();
        Placed { range: start..end, shape }
    };
    let mut of_site = |site: &Site| {
        let down = next(site.ranks(), site.columns);
        let up = |it: &Change| Up {
            matrix: next(it.padded_outputs(), it.padded_rank()),
            first_output: it.start_and_lead().0,
            scale: it.scale,
        };
        LowRank { down, ups: site.changes.iter().map(up).collect() }
    };
    (sites.0.iter().map(|site| site.as_ref().map(&mut of_site)).collect(), end)
}

/// `file` is the whole of it.
fn pack<B: Backend>(sites: &Sites, index: &TensorIndex, file: &[u8]) -> Result<Bytes, Error> {
    let (places, length) = place::<B>(sites);
    let mut weights = vec![0; length];
    // Each tensor goes in from a row on, and zeros fill the rest.
    let mut fill = |Placed { range, shape }: &Placed, parts: &mut dyn Iterator<Item = (usize, &Part)>| {
        let mut values = vec![0; 2 * shape.rows * shape.columns];
        for (first_row, part) in parts {
            let tensor = index.tensor(part)?;
            let stored = tensor.to_bf16(&file[tensor.start as usize..][..part.rows() * tensor.row_bytes as usize]);
            let rows = values.chunks_mut(2 * shape.columns).skip(first_row).zip(stored.chunks(2 * part.columns()));
            rows.for_each(|(to, from)| to[..from.len()].copy_from_slice(from));
        }
        weights[range.clone()].copy_from_slice(&shape.pack::<B>(&values));
        Ok::<_, Error>(())
    };
    for (Site { changes, .. }, LowRank { down, ups }) in sites.0.iter().flatten().zip(places.iter().flatten()) {
        let starts = changes.iter().scan(0, |end, it| Some(std::mem::replace(end, *end + it.padded_rank())));
        fill(down, &mut starts.zip(changes.iter().map(|it| &it.down)))?;
        for (change, up) in changes.iter().zip(ups) {
            fill(&up.matrix, &mut std::iter::once((change.start_and_lead().1, &change.up)))?;
        }
    }
    Ok(weights.into())
}

impl Loaded {
    fn new<B: Backend>(sites: &Sites, weights: Bytes, entry: Option<Entry>) -> Option<Self> {
        let ((placed, length), device_bytes) = (place::<B>(sites), sites.device_bytes(B::DEVICE));
        (length == weights.len()).then(|| Self {
            packed: PackedAdapter { weights, sites: placed },
            device_bytes,
            _entry: entry,
        })
    }

    /// It blocks.
    fn from_cache<B: Backend>(cache: &Cache, id: &str, base: &Config) -> Option<Self> {
        let entry = cache.open(id, B::PACKING)?;
        let sites = Adapter::from_json(entry.notes())?.fit(base).ok()?;
        Self::new::<B>(&sites, entry.weights(), Some(entry))
    }

    pub async fn bring<B: Backend>(
        AdapterOrder { revision, access }: AdapterOrder,
        (base_revision, base): &(Revision, Config),
        cache: &Cache,
    ) -> Result<Self, LoadError> {
        let (revision, cache) = (revision.unwrap_or_default(), cache.clone());
        let id = Adapter::cache_id(&revision, base_revision);
        let read_cache = {
            let (cache, id, base) = (cache.clone(), id.clone(), base.clone());
            move || Self::from_cache::<B>(&cache, &id, &base)
        };
        if let Some(loaded) = spawn_blocking(read_cache).await? {
            return Ok(loaded);
        }
        let checkpoint = Checkpoint::open(revision, &access.unwrap_or_default()).await?;
        let (adapter, index) = Adapter::read(&checkpoint).await?;
        let (sites, mut content) = (adapter.fit(base)?, Vec::new());
        for (file, length) in index.files() {
            checkpoint.stream(file, 0..length, |bytes| content.extend_from_slice(bytes)).await?;
        }
        spawn_blocking(move || {
            let weights = pack::<B>(&sites, &index, &content)?;
            let entry = (cache.max_bytes > 0).then(|| cache.publish(&id, B::PACKING, &weights, &adapter.to_json()));
            let warn = |error: &_| tracing::warn!("cannot cache an adapter in {}: {error}", cache.folder.display());
            let entry = entry.and_then(|outcome| outcome.inspect_err(warn).ok());
            let weights = entry.as_ref().map_or(weights, Entry::weights);
            Ok(Self::new::<B>(&sites, weights, entry).expect("it was packed for these sites"))
        })
        .await?
    }
}
