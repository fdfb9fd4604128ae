//! The models that the command line and its manifests name, and following those files as they change.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use rouse_api::rpc::{Alias, Handling, Quantization};
use rouse_api::{Engine, MAX_BATCH, ModelSpec, Scaling, milliseconds, read_manifests, settle_aliases};
use rouse_checkpoint::Source;
use rouse_pool::Definition;
use tokio::sync::watch;

use crate::follow::Files;
use crate::named_source::NamedSource;
use crate::units;

// The flags below are the defaults of manifests too.
#[derive(Clone, clap::Args)]
pub struct Models {
    /// s3://bucket/prefix, hf://org/name[@revision] (or a bare org/name), or a folder
    #[arg(value_name = "[NAME=]SOURCE", required_unless_present = "files")]
    sources: Vec<NamedSource>,

    /// A file of `Model` manifests, which is read again when it changes; may be repeated
    #[arg(short = 'f', long = "file", value_name = "FILE")]
    files: Vec<PathBuf>,

    /// Move a model to host memory this long after its last request ends
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = units::time)]
    park_after: Duration,

    /// Unload a model this long after its last request ends; a worker without models exits
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = units::time)]
    release_after: Duration,

    /// Fail a request that has waited this long in the queue
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = units::time)]
    max_wait: Duration,

    /// After a reply with tool calls, evict its model and its KV last for this long
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = units::time)]
    tool_wait: Duration,

    /// Limit a prompt and its reply to this many tokens [default: the checkpoint's context]
    #[arg(long, value_name = "TOKENS")]
    max_context: Option<NonZeroU32>,

    /// Requests that a replica runs at once; the rest wait
    #[arg(long, value_name = "N", default_value = "64", value_parser = batch)]
    max_batch: NonZeroU32,

    /// The most prompt tokens in a step while other requests decode [default: as suits the device]
    #[arg(long, value_name = "TOKENS")]
    max_prefill_chunk: Option<NonZeroU32>,

    /// With int8, round the weights as they are loaded; only the CPU serves that
    #[arg(long, value_name = "none|int8", default_value = "none")]
    quantization: Quantization,

    /// With vllm, a worker runs a vLLM, which has more architectures and can use several GPUs
    #[arg(long, value_name = "native|vllm", default_value = "native")]
    engine: Engine,

    /// Compute one token of a reply in each step, and verify no drafts of the next
    #[arg(long)]
    no_speculation: bool,
}

pub fn batch(text: &str) -> Result<NonZeroU32, String> {
    let number = text.parse().ok().filter(|number: &NonZeroU32| number.get() <= MAX_BATCH);
    number.ok_or_else(|| format!("use a number from 1 to at most {MAX_BATCH}"))
}

impl Models {
    fn files(&self) -> Files {
        Files { what: "the manifests", paths: self.files.clone() }
    }

    pub async fn read(&self) -> anyhow::Result<Vec<ModelSpec>> {
        self.specs(&self.files().read().await.map_err(anyhow::Error::msg)?, &[])
    }

    /// The models now and after each change, each with the `groups` of workers that may serve it.
    pub async fn follow(
        self,
        groups: impl Fn(&ModelSpec) -> Vec<String> + Send + Sync + 'static,
        region: Option<String>,
    ) -> anyhow::Result<watch::Receiver<Vec<Definition>>> {
        let files = self.files();
        let parse = move |contents: &[Vec<u8>], taken: Option<(&[Vec<u8>], &Vec<Definition>)>| {
            let (before, current) = taken.map(|(before, current)| (before, current.as_slice())).unwrap_or_default();
            for ((path, old), new) in self.files.iter().zip(before).zip(contents) {
                // Most likely the command that writes it is slow, or has failed.
                if new.trim_ascii().is_empty() && !old.trim_ascii().is_empty() {
                    bail!("{} is empty; to remove its models, leave a comment in it", path.display());
                }
            }
            let current: Vec<ModelSpec> = current.iter().map(|definition| definition.spec.clone()).collect();
            let define = |spec: ModelSpec| {
                let elsewhere = "this server is in none of its `regions`; if it is, start it with --region";
                let problem = (!spec.may_be_in(region.as_deref())).then(|| elsewhere.to_owned());
                Definition { groups: groups(&spec), spec, problem, ..Definition::default() }
            };
            Ok(self.specs(contents, &current)?.into_iter().map(define).collect())
        };
        files.follow(parse).await
    }

    fn specs(&self, contents: &[Vec<u8>], current: &[ModelSpec]) -> anyhow::Result<Vec<ModelSpec>> {
        let Self {
            park_after, release_after, max_wait, max_context, max_batch, max_prefill_chunk, quantization, ..
        } = *self;
        if self.engine == Engine::Vllm && quantization != Quantization::None {
            bail!("--quantization is for the native engine; leave it or --engine out");
        }
        let defaults = ModelSpec {
            max_context,
            max_batch,
            max_prefill_chunk,
            quantization,
            vllm: (self.engine == Engine::Vllm).then(Box::default),
            speculates: !self.no_speculation,
            scaling: Scaling { park_after, release_after, max_wait, ..Scaling::default() },
            handling: Box::new(Handling { tool_wait_ms: milliseconds(self.tool_wait), ..Handling::default() }),
            ..ModelSpec::default()
        };
        let from_flag = |NamedSource { name, source, aliases }: NamedSource| ModelSpec {
            name,
            source: source.to_string(),
            aliases: aliases.into_iter().map(|name| Alias { name, weight: None }).collect(),
            ..defaults.clone()
        };
        let mut specs: Vec<ModelSpec> = Vec::new();
        let mut places = HashMap::new();
        let mut add = |spec: ModelSpec, place: String| {
            if let Some(older) = places.insert(spec.name.clone(), place.clone()) {
                bail!(
                    "{place} cannot have the name `{}`, which {older} has; rename one, with NAME=SOURCE or `metadata.name`",
                    spec.name
                );
            }
            specs.push(spec);
            Ok(())
        };
        for source in &self.sources {
            add(from_flag(source.clone()), source.source.to_string())?;
        }
        for (path, content) in self.files.iter().zip(contents) {
            let unusable = || format!("cannot use {}", path.display());
            for (line, mut spec) in read_manifests(content, &defaults).with_context(unusable)? {
                let normalised = Source::normalise(&mut spec);
                normalised
                    .with_context(|| format!("the model `{}` at line {line}", spec.name))
                    .with_context(unusable)?;
                add(spec, format!("the model at line {line} of {}", path.display()))?;
            }
        }
        for (model, refusal) in settle_aliases(&mut specs, current) {
            tracing::warn!(%model, "{refusal}");
        }
        Ok(specs)
    }
}
