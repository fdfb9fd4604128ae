//! `rouse push`.

use bytesize::ByteSize;
use rouse_checkpoint::Source;

#[derive(clap::Args)]
pub struct Push {
    /// s3://bucket/prefix, hf://org/name[@revision] (or a bare org/name), or a folder
    source: Source,

    /// Where the files go, in a bucket that exists
    #[arg(value_name = "s3://BUCKET/PREFIX")]
    destination: Source,
}

impl Push {
    pub async fn run(self) -> anyhow::Result<()> {
        let files = rouse_checkpoint::push(&self.source, &self.destination).await?;
        let size = ByteSize(files.iter().map(|file| file.size).sum());
        say!("pushed {} files ({size}) to {}", files.len(), self.destination);
        Ok(())
    }
}
