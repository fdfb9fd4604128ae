//! What can be known of a model without downloading its weights.

use std::io::Read;

use bytes::Bytes;
use rouse_api::rpc::Access;

use crate::checkpoint::MAX_METADATA_BYTES;
use crate::{Checkpoint, Config, Error, Footprint, Source};

pub struct Survey {
    json: Bytes,
    /// Unless there is only a config file.
    checkpoint: Option<Checkpoint>,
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
            return Ok(Self { json: json.into(), checkpoint: None });
        }
        let mut checkpoint = Checkpoint::list(source, &Access::default()).await?;
        checkpoint.refuse_adapter()?;
        let json = checkpoint.config_json().await?;
        if checkpoint.shards().next().is_some() {
            checkpoint.pin().await?;
        }
        Ok(Self { json, checkpoint: Some(checkpoint) })
    }

    fn with_weights(&self) -> Option<&Checkpoint> {
        self.checkpoint.as_ref().filter(|it| it.shards().next().is_some())
    }

    /// The size of its shards. `None` if there is only a config.
    pub fn stored_bytes(&self) -> Option<u64> {
        Some(self.with_weights()?.shards().map(|shard| shard.size).sum())
    }

    /// For the native engine. The headers of any shards agree with it.
    pub async fn config(&self) -> Result<Config, Error> {
        let Some(checkpoint) = &self.checkpoint else { return Config::parse(&self.json) };
        let config = checkpoint.config().await?;
        if self.with_weights().is_some() {
            checkpoint.check_tensors(&config).await?;
        }
        Ok(config)
    }

    pub async fn footprint(&self) -> Result<Footprint, Error> {
        match self.with_weights() {
            Some(checkpoint) => checkpoint.footprint().await,
            None => Footprint::parse(&self.json),
        }
    }
}
