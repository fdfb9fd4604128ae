//! `rouse keys`.

use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use rouse_api::keys::{new_key, with_key};

#[derive(clap::Subcommand)]
pub enum Keys {
    /// Make an API key, store its hash, and print it once
    Create {
        /// Who it is for. Keys do not share cached prompts
        name: String,

        /// The file for --api-keys; it is made if it is absent
        #[arg(long, value_name = "FILE", required_unless_present = "secret")]
        file: Option<PathBuf>,

        /// Or the chart's Secret, in the cluster of the current kubeconfig
        #[arg(long, env = "ROUSE_KEYS_SECRET", value_name = "NAME")]
        secret: Option<String>,

        /// The Secret's namespace [default: the kubeconfig's]
        #[arg(short, long)]
        namespace: Option<String>,
    },
}

fn add_to_file(path: &Path, name: &str, key: &str) -> anyhow::Result<()> {
    std::fs::OpenOptions::new().create(true).append(true).mode(0o600).open(path)?;
    let path = path.canonicalize()?;
    let folder = path.parent().context("it is not a file")?;
    // The file is replaced whole, so the lock that makes other writers wait is its folder's.
    let turn = std::fs::File::open(folder)?;
    turn.lock()?;
    let (content, old) = (with_key(&std::fs::read(&path)?, name, key)?, path.metadata()?);
    let mut new = tempfile::NamedTempFile::new_in(folder)?;
    new.write_all(content.as_bytes())?;
    new.as_file().set_permissions(old.permissions())?;
    // Only root may give a file away, and for anybody else it is most likely their own.
    std::os::unix::fs::fchown(new.as_file(), Some(old.uid()), Some(old.gid())).ok();
    new.as_file().sync_all()?;
    Ok(new.persist(path).map(drop)?)
}

impl Keys {
    pub async fn run(self) -> anyhow::Result<()> {
        let (Self::Create { name, file, secret, namespace }, key) = (self, new_key());
        match (file, secret.unwrap_or_default()) {
            (Some(path), _) => {
                add_to_file(&path, &name, &key).with_context(|| format!("cannot add to {}", path.display()))?
            }
            (None, secret) => rouse_operator::add_key(namespace, &secret, &name, &key)
                .await
                .with_context(|| format!("cannot add to the Secret {secret}"))?,
        }
        say!("{key}");
        Ok(())
    }
}
