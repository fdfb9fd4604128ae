//! Copying a checkpoint to S3.

use futures::StreamExt;
use rouse_api::rpc::{Access, File};

use crate::adapter::ADAPTER_CONFIG;
use crate::checkpoint::{CONFIG, SERVING_FILES};
use crate::store::Bucket;
use crate::{Checkpoint, Error, Source, TensorIndex, progress_bar};

/// Larger files go in parts of this size.
const PART_BYTES: u64 = 16 << 20;
/// S3's limit for one object.
const MAX_PARTS: u64 = 10_000;

/// Copies the files of `source`, unchanged, and returns their list.
pub async fn push(source: &Source, destination: &Source) -> Result<Vec<File>, Error> {
    let refused = |cause, remedy| Error::Refused { place: destination.to_string(), cause, remedy };
    let Source::S3 { bucket, prefix } = destination else {
        return Err(refused("only S3 can be pushed to".to_owned(), "write the destination as s3://bucket/prefix"));
    };
    let bucket = Bucket::connect(bucket, prefix, &Access::default()).await;
    let existing = bucket.list().await?;
    let listed = Checkpoint::list(source, &Access::default()).await?;
    let checkpoint = if listed.is_adapter() { listed.into_adapter()? } else { listed.into_model().await? };
    let mut files = checkpoint.revision().files.clone();

    // Such a file would be served as part of the new checkpoint, and deleting is the user's choice.
    let is_stale = |old: &&File| SERVING_FILES.contains(&&*old.path) && files.iter().all(|new| new.path != old.path);
    if let Some(stale) = existing.iter().find(is_stale) {
        let cause = format!("it holds {} of another checkpoint", stale.path);
        return Err(refused(cause, "push to an empty prefix, or delete that object"));
    }
    // Truncated weights are found here rather than on the first wake.
    TensorIndex::read(&checkpoint).await?;

    // A prefix without its config is no checkpoint, so a first push that breaks off serves nothing.
    files.sort_by_key(|file| [CONFIG, ADAPTER_CONFIG].contains(&&*file.path));
    let bar = progress_bar(format!("pushing to {destination}"), files.iter().map(|file| file.size).sum());
    for file in &files {
        let part_bytes = PART_BYTES.max(file.size.div_ceil(MAX_PARTS));
        let read_part = async |start: u64| {
            let part = checkpoint.read(file, start..file.size.min(start + part_bytes)).await?;
            bar.inc(part.len() as u64);
            Ok(part)
        };
        if file.size <= part_bytes {
            bucket.put(&file.path, read_part(0).await?).await?;
        } else {
            let starts = futures::stream::iter((0..file.size).step_by(part_bytes as usize));
            bucket.put_parts(&file.path, starts.map(read_part).buffered(2)).await?;
        }
    }
    Ok(files)
}
