//! `rouse cache`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use jiff::Timestamp;
use serde_json::json;

use crate::command::examples;
use crate::table::{size, table};
use crate::units;

#[derive(clap::Args)]
pub struct Folder {
    /// Where packed weights and compiled kernels are kept [default: rouse/weights in $XDG_CACHE_HOME or ~/.cache]
    #[arg(long, env = "ROUSE_CACHE_DIR", value_name = "DIR")]
    cache_dir: Option<PathBuf>,
}

impl Folder {
    pub fn path(&self) -> PathBuf {
        let standard = || {
            let named = std::env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
            named.unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache")).join("rouse/weights")
        };
        self.cache_dir.clone().unwrap_or_else(standard)
    }

    pub fn cache(&self, size: ByteSize) -> rouse_checkpoint::Cache {
        rouse_checkpoint::Cache { folder: self.path(), max_bytes: size.as_u64() }
    }
}

#[derive(clap::Subcommand)]
pub enum Cache {
    /// Show each entry's size, when it was last loaded, and whether it is in use
    #[command(after_help = examples(&[("The one that `serve` uses", "rouse cache list")]))]
    List {
        #[command(flatten)]
        folder: Folder,

        /// Print JSON instead of a table
        #[arg(long)]
        json: bool,
    },

    /// Delete the entries that are not in use, the stalest first
    #[command(after_help = examples(&[
        ("All of them", "rouse cache prune"),
        ("Those that have not been loaded for a month", "rouse cache prune --older-than 30d"),
        ("See what would go to leave 20 GiB", "rouse cache prune --keep 20GiB --dry-run"),
    ]))]
    Prune {
        #[command(flatten)]
        folder: Folder,

        /// Only those that were last loaded at least this long ago
        #[arg(long, value_name = "TIME", default_value = "0s", value_parser = units::time)]
        older_than: Duration,

        /// Stop once the cache is no larger than this
        #[arg(long, value_name = "SIZE", default_value = "0", value_parser = units::size)]
        keep: ByteSize,

        /// Only say what would be deleted
        #[arg(long)]
        dry_run: bool,
    },
}

impl Cache {
    pub fn run(self) -> anyhow::Result<()> {
        let (Self::List { folder, .. } | Self::Prune { folder, .. }) = &self;
        let (entries, outcome) = match self {
            Self::List { .. } => (folder.cache(ByteSize(0)).list(), "are in"),
            Self::Prune { older_than, keep, dry_run, .. } => (
                folder.cache(keep).prune(older_than, dry_run),
                if dry_run { "would be deleted from" } else { "were deleted from" },
            ),
        };
        let path = folder.path().display().to_string();
        let remedy = || format!("cannot use the cache in {path}; check --cache-dir, and run as the folder's owner");
        let (entries, mut rows, mut objects) = (entries.with_context(remedy)?, Vec::new(), Vec::new());
        for entry in &entries {
            let loaded = Timestamp::try_from(entry.loaded)?.strftime("%FT%TZ").to_string();
            objects.push(json!({
                "revision": entry.revision,
                "form": entry.form,
                "bytes": entry.bytes,
                "last_loaded": loaded,
                "in_use": entry.is_in_use,
            }));
            let in_use = if entry.is_in_use { "yes" } else { "no" };
            rows.push(vec![entry.revision.clone(), entry.form.clone(), size(entry.bytes), loaded, in_use.into()]);
        }
        let bytes = entries.iter().map(|entry| entry.bytes).sum();
        if let Self::List { json: true, .. } = self {
            say!("{:#}", json!({"folder": path, "bytes": bytes, "entries": objects}));
            return Ok(());
        }
        if !rows.is_empty() {
            say!("{}\n", table(&["REVISION", "FORM", "SIZE", "LAST LOADED", "IN USE"], rows));
        }
        say!("{} {outcome} {path}", size(bytes));
        Ok(())
    }
}
