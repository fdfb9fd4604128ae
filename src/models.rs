//! The models that the command line and its manifests name, and following those files as they change.

use std::collections::{HashMap, HashSet};
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use rouse_api::{MAX_BATCH, ModelSpec, Scaling, read_manifests};
use rouse_checkpoint::Source;
use tokio::sync::watch;

use crate::named_source::NamedSource;

/// Files are read this often, which works on every file system and through swapped links. A change
/// counts once it has been read twice, so that a file is not taken while it is being written.
const POLL_PERIOD: Duration = Duration::from_millis(500);

// The flags below are the defaults of manifests too.
#[derive(Clone, clap::Args)]
pub struct Models {
    /// s3://bucket/prefix, hf://org/name[@revision] (or a bare org/name), or a folder
    #[arg(value_name = "[NAME=]SOURCE", required_unless_present = "files")]
    sources: Vec<NamedSource>,

    /// A file of `Model` manifests; may be repeated
    #[arg(short = 'f', long = "file", value_name = "FILE")]
    files: Vec<PathBuf>,

    /// Move a model to host memory this long after its last request ends
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    park_after: Duration,

    /// Unload a model this long after its last request ends; a worker without models exits
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = humantime::parse_duration)]
    release_after: Duration,

    /// Fail a request that has waited this long in the queue
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = humantime::parse_duration)]
    max_wait: Duration,

    /// Limit a prompt and its reply to this many tokens [default: the checkpoint's context]
    #[arg(long, value_name = "TOKENS")]
    max_context: Option<NonZeroU32>,

    /// Requests that a replica runs at once; the rest wait
    #[arg(long, value_name = "N", default_value = "64", value_parser = batch)]
    max_batch: NonZeroU32,
}

pub fn batch(text: &str) -> Result<NonZeroU32, String> {
    let number = text.parse().ok().filter(|number: &NonZeroU32| number.get() <= MAX_BATCH);
    number.ok_or_else(|| format!("use a number from 1 to at most {MAX_BATCH}"))
}

type Contents = Vec<Result<Vec<u8>, String>>;

impl Models {
    pub async fn read(&self) -> anyhow::Result<Vec<ModelSpec>> {
        self.specs(&self.contents().await, &[])
    }

    /// The models now, and a task that keeps them current. A bad edit is logged, and changes nothing.
    pub async fn follow(self) -> anyhow::Result<(watch::Receiver<Vec<ModelSpec>>, impl Future<Output = ()>)> {
        let mut taken = self.contents().await;
        let (sender, receiver) = watch::channel(self.specs(&taken, &[])?);
        let task = async move {
            let (mut seen, mut tried) = (taken.clone(), taken.clone());
            while !self.files.is_empty() {
                tokio::time::sleep(POLL_PERIOD).await;
                let before = std::mem::replace(&mut seen, self.contents().await);
                if seen != before || seen == tried {
                    continue;
                }
                let is_blank =
                    |content: &Result<Vec<u8>, String>| content.as_ref().is_ok_and(|it| it.trim_ascii().is_empty());
                let emptied = self
                    .files
                    .iter()
                    .zip(taken.iter().zip(&seen))
                    .find(|(_, (old, new))| is_blank(new) && !is_blank(old));
                let outcome = match emptied {
                    // Most likely the command that writes it is slow, or has failed.
                    Some((path, _)) => {
                        Err(anyhow::anyhow!("{} is empty; to remove its models, leave a comment in it", path.display()))
                    }
                    None => self.specs(&seen, &sender.borrow()),
                };
                tried = before;
                match outcome {
                    Ok(specs) => {
                        tracing::info!(models = specs.len(), "the manifests have changed");
                        sender.send_replace(specs);
                        taken.clone_from(&tried);
                    }
                    Err(error) => tracing::error!("the models stay as they were: {error:#}"),
                }
            }
        };
        Ok((receiver, task))
    }

    async fn contents(&self) -> Contents {
        let mut contents = Vec::new();
        for path in &self.files {
            contents.push(tokio::fs::read(path).await.map_err(|error| format!("{error}; check the path after -f")));
        }
        contents
    }

    fn specs(&self, contents: &Contents, current: &[ModelSpec]) -> anyhow::Result<Vec<ModelSpec>> {
        let Self { park_after, release_after, max_wait, max_context, max_batch, .. } = *self;
        let scaling = Scaling { park_after, release_after, max_wait, ..Scaling::default() };
        let defaults = ModelSpec { max_context, max_batch, scaling, ..ModelSpec::default() };
        let from_flag = |NamedSource { name, source, aliases }: NamedSource| ModelSpec {
            name,
            source: source.to_string(),
            aliases,
            ..defaults.clone()
        };
        let mut specs: Vec<ModelSpec> = self.sources.iter().cloned().map(from_flag).collect();
        for (path, content) in self.files.iter().zip(contents) {
            let mut read = || {
                for mut spec in
                    read_manifests(content.as_ref().map_err(|cause| anyhow::anyhow!("{cause}"))?, &defaults)?
                {
                    let source: Source = spec.source.parse().with_context(|| format!("the model `{}`", spec.name))?;
                    spec.source = source.to_string();
                    specs.push(spec);
                }
                anyhow::Ok(())
            };
            read().with_context(|| format!("cannot use {}", path.display()))?;
        }
        settle_names(&mut specs, current).map(|()| specs)
    }
}

/// A name is claimed once. An alias stays with the model that has it now, or else goes to the first
/// that asks, and the log tells the others.
fn settle_names(specs: &mut [ModelSpec], current: &[ModelSpec]) -> anyhow::Result<()> {
    let mut owners = HashMap::new();
    for spec in specs.iter() {
        if let Some((_, older)) = owners.insert(spec.name.to_string(), (spec.name.clone(), spec.source.clone())) {
            let ModelSpec { source, name, .. } = spec;
            bail!(
                "{source} cannot have the name `{name}`, which {older} has; rename one, with NAME=SOURCE or `metadata.name`"
            );
        }
    }
    let held: HashSet<_> =
        current.iter().flat_map(|spec| spec.aliases.iter().map(|alias| (&spec.name, alias))).collect();
    for ModelSpec { name, source, aliases, .. } in specs.iter() {
        for alias in aliases.iter().filter(|alias| held.contains(&(name, *alias))) {
            owners.entry(alias.clone()).or_insert((name.clone(), source.clone()));
        }
    }
    for ModelSpec { name, source, aliases, .. } in specs {
        aliases.retain(|alias| {
            let (owner, _) = owners.entry(alias.clone()).or_insert((name.clone(), source.clone()));
            if owner != name {
                tracing::warn!(model = %name, "the alias `{alias}` is ignored, since it stands for `{owner}`");
            }
            owner == name
        });
    }
    Ok(())
}
