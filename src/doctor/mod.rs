//! `rouse doctor`.

mod report;

use std::num::NonZeroU32;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use rouse_cuda::{Cuda, Survey};
use rouse_doctor::{Load, SHAPE_NAMES, check_models, check_operations, named_shape};

use crate::device::{Settings, Wish};
use crate::models::batch;
use crate::signals::Signals;
use report::Report;

#[derive(clap::Args)]
pub struct Doctor {
    /// Which GPU to check, counted from 0 [default: the first that can be used]
    #[arg(long, value_name = "N")]
    gpu: Option<usize>,

    /// Only compile the kernels for these GPUs, and say what each takes of one. This needs NVRTC, but no GPU
    #[arg(long, value_name = "sm_NN,...", value_delimiter = ',', value_parser = architecture, conflicts_with = "bench")]
    compile: Vec<u32>,

    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    settings: Settings,

    /// Also measure the GPU, with random weights. They take twice their size under --cache-dir meanwhile
    #[arg(long, help_heading = "Measuring")]
    bench: bool,

    /// llama-3.1-8b, llama-3.2-1b, or a config.json
    #[arg(long, default_value = SHAPE_NAMES[0], requires = "bench", help_heading = "Measuring")]
    shape: String,

    /// Streams that decode together, as far as the GPU has room
    #[arg(long, value_name = "N", default_value = "128", value_parser = batch, requires = "bench", help_heading = "Measuring")]
    batch: NonZeroU32,

    /// Of each stream. Prompts for prefill are four times as long
    #[arg(long, value_name = "TOKENS", default_value = "512", requires = "bench", help_heading = "Measuring")]
    context: u32,
}

fn architecture(text: &str) -> Result<u32, &'static str> {
    let number = text.strip_prefix("sm_").and_then(|number| number.parse().ok());
    number.filter(|number| *number >= 80).ok_or("use sm_80 or a later one, such as sm_90")
}

impl Doctor {
    pub async fn run(self) -> anyhow::Result<()> {
        let mut report = Report::new(self.json);
        report.survey(&Survey::take());
        let outcome = if self.compile.is_empty() { self.examine(&mut report).await } else { self.compile(&mut report) };
        report.finish(&outcome);
        outcome
    }

    fn compile(&self, report: &mut Report) -> anyhow::Result<()> {
        let mut spills = Vec::new();
        for &architecture in &self.compile {
            let kernels = rouse_cuda::compile_for(architecture)?;
            report.kernels(architecture, &kernels);
            spills.extend(
                kernels.iter().filter(|it| it.spilled_bytes > 0).map(|it| format!("{} on sm_{architecture}", it.name)),
            );
        }
        ensure!(
            spills.is_empty(),
            "registers spill in {}, which makes it slow; try another version of CUDA",
            spills.join(", ")
        );
        Ok(())
    }

    async fn examine(&self, report: &mut Report) -> anyhow::Result<()> {
        let unknown =
            || format!("cannot read the shape `{}`; name {} or a config.json", self.shape, SHAPE_NAMES.join(", "));
        let shape = named_shape(&self.shape).map_or_else(|| std::fs::read(&self.shape), Ok).with_context(unknown)?;
        let choice = self.settings.device.choose()?;
        report.choice(&choice);
        if choice.gpus.is_empty() && (self.bench || self.gpu.is_some() && self.settings.device == Wish::Auto) {
            bail!(
                "--bench and --gpu are for a GPU, but this would run on {}; `rouse bench` measures any server",
                choice.reason
            );
        }
        let (folder, mut signals) = (self.settings.cache_folder(), Signals::new()?);
        let scratch = std::fs::create_dir_all(&folder)
            .and_then(|()| tempfile::Builder::new().prefix("doctor-").tempdir_in(&folder));
        let scratch =
            scratch.with_context(|| format!("cannot write to {}; choose another --cache-dir", folder.display()))?;
        let work = async {
            match choice.gpus.first() {
                Some(first) => self.examine_gpu(self.gpu.unwrap_or(first.ordinal), shape, scratch.path(), report).await,
                None => {
                    let cpu = Arc::new(self.settings.cpu()?);
                    report.findings("operations", check_operations(&*cpu));
                    report.findings("whole models", check_models(&cpu, scratch.path()).await);
                    report.verdict()
                }
            }
        };
        // Whatever happens, the scratch folder goes.
        tokio::select! { outcome = work => outcome, () = signals.next() => bail!("it was interrupted") }
    }

    async fn examine_gpu(
        &self,
        ordinal: usize,
        shape: Vec<u8>,
        scratch: &Path,
        report: &mut Report,
    ) -> anyhow::Result<()> {
        let mut cuda = Cuda::unchecked(ordinal, &self.settings.kernel_folder())?;
        // The plain ones first, since a fast one that faults ends all checking.
        for (group, is_plain) in [("plain kernels", true), ("fast kernels", false)] {
            cuda.set_plain(is_plain);
            report.findings(group, check_operations(&cuda));
        }
        let cuda = Arc::new(cuda);
        report.findings("whole models", check_models(&cuda, scratch).await);
        report.verdict()?;
        if self.bench {
            let load = Load { batch: self.batch.get(), context: self.context };
            report.figures(&self.shape, &rouse_doctor::bench(cuda, shape, load, scratch).await?);
        }
        Ok(())
    }
}
