//! `rouse keys`.

use std::io::Write;
use std::num::NonZeroU32;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use rouse_api::keys::{Key, new_key, with_key};

use crate::command::examples;

#[derive(clap::Subcommand)]
pub enum Keys {
    /// Make an API key, store its hash, and print it once
    #[command(after_help = examples(&[
        ("For `rouse serve --api-keys`", "rouse keys create ci --file keys.yaml"),
        ("For the chart, with limits", "rouse keys create web --secret rouse-keys -n rouse --tokens-per-minute 200000"),
    ]))]
    Create {
        #[command(flatten)]
        terms: Terms,

        /// The file for --api-keys; it is made if it is absent
        #[arg(long, value_name = "FILE", required_unless_present = "secret", conflicts_with = "secret")]
        file: Option<PathBuf>,

        /// Or the chart's Secret, in the cluster of the current kubeconfig
        #[arg(long, value_name = "NAME")]
        secret: Option<String>,

        /// The Secret's namespace [default: the kubeconfig's]
        #[arg(short, long)]
        namespace: Option<String>,
    },
}

#[derive(clap::Args)]
pub struct Terms {
    /// Who it is for
    name: String,

    /// Keys share cached prompts only if they name the same tenant
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,

    /// The models that it may use, such as chat,team-* [default: all]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    models: Option<Vec<String>>,

    /// In a model's queue, its requests go before those of lower ones [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,

    /// Beyond this many requests, it gets 429
    #[arg(long, value_name = "N")]
    requests_per_minute: Option<NonZeroU32>,

    /// Beyond this many tokens of prompts and output, it gets 429
    #[arg(long, value_name = "N")]
    tokens_per_minute: Option<NonZeroU32>,

    /// Beyond this many requests that wait or run, it gets 429
    #[arg(long, value_name = "N")]
    max_concurrency: Option<NonZeroU32>,
}

impl From<Terms> for Key {
    fn from(terms: Terms) -> Self {
        let Terms { name, tenant, models, priority, requests_per_minute, tokens_per_minute, max_concurrency } = terms;
        let sha256 = String::new();
        Self { name, sha256, tenant, models, priority, requests_per_minute, tokens_per_minute, max_concurrency }
    }
}

fn add_to_file(path: &Path, entry: &Key, key: &str) -> anyhow::Result<()> {
    std::fs::OpenOptions::new().create(true).append(true).mode(0o600).open(path)?;
    let path = path.canonicalize()?;
    let folder = path.parent().context("it is not a file")?;
    // The file is replaced whole, so the lock that makes other writers wait is its folder's.
    let turn = std::fs::File::open(folder)?;
    turn.lock()?;
    let (content, old) = (with_key(&std::fs::read(&path)?, entry, key)?, path.metadata()?);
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
        let (Self::Create { terms, file, secret, namespace }, key) = (self, new_key());
        let entry = Key::from(terms);
        match (file, secret.unwrap_or_default()) {
            (Some(path), _) => {
                add_to_file(&path, &entry, &key).with_context(|| format!("cannot add to {}", path.display()))?
            }
            (None, secret) => rouse_operator::add_key(namespace, &secret, &entry, &key)
                .await
                .with_context(|| format!("cannot add to the Secret {secret}"))?,
        }
        say!("{key}");
        Ok(())
    }
}
