//! What can be known of a model without downloading its weights.

use std::io::Read;

use rouse_api::rpc::Access;

use crate::checkpoint::MAX_METADATA_BYTES;
use crate::{Checkpoint, Config, Error, Source};

pub struct Survey {
    pub config: Config,
    /// The size of its shards, whose headers agree with the config. `None` if there is only a config.
    pub stored_bytes: Option<u64>,
}

impl Survey {
    /// Takes a checkpoint, a place that holds its config alone, or the path of a config file.
    pub async fn of(source: &Source) -> Result<Self, Error> {
        if let Source::Folder(path) = source
            && path.is_file()
        {
            let mut json = Vec::new();
            let read = std::fs::File::open(path).and_then(|file| file.take(MAX_METADATA_BYTES).read_to_end(&mut json));
            read.map_err(|error| Error::io(path, &error))?;
            return Ok(Self { config: Config::parse(&json)?, stored_bytes: None });
        }
        let mut checkpoint = Checkpoint::list(source, &Access::default()).await?;
        checkpoint.refuse_adapter()?;
        let config = checkpoint.config().await?;
        if checkpoint.shards().next().is_none() {
            return Ok(Self { config, stored_bytes: None });
        }
        checkpoint.pin().await?;
        checkpoint.check_tensors(&config).await?;
        Ok(Self { config, stored_bytes: Some(checkpoint.shards().map(|shard| shard.size).sum()) })
    }
}
