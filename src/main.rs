//! The `rouse` command line. It only wires the crates together.

/// As `println!`, except that a reader which has gone, such as `head`, is no reason to panic.
macro_rules! say {
    ($($argument:tt)*) => {
        if let Err(error) = std::io::Write::write_all(&mut std::io::stdout(), (format!($($argument)*) + "\n").as_bytes())
            && error.kind() != std::io::ErrorKind::BrokenPipe
        {
            eprintln!("error: cannot write the output: {error}");
            std::process::exit(1);
        }
    };
}

mod bench;
mod children;
mod device;
mod doctor;
mod follow;
mod gateway;
mod gpu;
mod keys;
mod memory;
mod models;
mod named_source;
mod operator;
mod plan;
mod prompt;
mod ps;
mod push;
mod replay;
mod serve;
mod signals;
mod table;
mod usage;
mod worker;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Parser;
use rouse_gateway::{TEMPLATES_COMMAND, THREAD_STACK_BYTES, run_templates};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Builder;
use tracing_subscriber::EnvFilter;

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// Serve models over OpenAI's API, waking each on demand
    Serve(Box<serve::Serve>),
    /// Predict a model's memory and wake time, before any download
    Plan(plan::Plan),
    /// Print the prompt that each chat request on standard input would become
    Prompt(prompt::Prompt),
    /// Show a server's models and workers
    Ps(ps::Ps),
    /// Sum usage records: requests, tokens, device-seconds and cost
    Usage(usage::Usage),
    /// Simulate a trace: GPU-hours and waits, beside two baselines
    Replay(Box<replay::Replay>),
    /// Copy a checkpoint to S3
    Push(push::Push),
    /// Measure any OpenAI-compatible server under load
    Bench(bench::Bench),
    /// Report on the GPUs and CUDA, check the kernels, and measure them
    Doctor(doctor::Doctor),
    /// Manage API keys
    #[command(subcommand)]
    Keys(keys::Keys),
    /// Print the Kubernetes CRDs of this version
    Crds,
    /// Take requests in a cluster (the chart runs this)
    Gateway(gateway::Gateway),
    /// Turn Models into worker pods (the chart runs this)
    Operator(operator::Operator),
    /// Host models on one device (`serve` and the operator start this)
    Worker(worker::Worker),
}

impl Command {
    async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Serve(command) => command.run().await,
            Self::Plan(command) => command.run().await,
            Self::Prompt(command) => command.run().await,
            Self::Ps(command) => command.run().await,
            Self::Usage(command) => command.run(),
            Self::Replay(command) => command.run().await,
            Self::Push(command) => command.run().await,
            Self::Bench(command) => command.run().await,
            Self::Doctor(command) => command.run().await,
            Self::Keys(command) => command.run().await,
            Self::Crds => {
                say!("{}", rouse_operator::crds().trim_end());
                Ok(())
            }
            Self::Gateway(command) => command.run().await,
            Self::Operator(command) => command.run().await,
            Self::Worker(command) => command.run().await,
        }
    }
}

fn main() -> ExitCode {
    if std::env::args_os().skip(1).eq([TEMPLATES_COMMAND]) {
        return run_templates().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let command = Command::parse();
    if matches!(command, Command::Worker(_) | Command::Operator(_)) {
        rouse_runtime::limit_arenas();
    }
    // The doctor's models come and go in the middle of its report.
    let usual = if matches!(command, Command::Doctor(_)) { "error,rouse=warn" } else { "error,rouse=info" };
    let filter = EnvFilter::try_from_env("ROUSE_LOG").unwrap_or_else(|_| usual.into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    logs.with_ansi(std::io::stderr().is_terminal()).with_writer(std::io::stderr).init();

    // Every waiting request holds a connection, and the usual soft limit is only 1,024.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).ok();

    let runtime = Builder::new_multi_thread().enable_all().thread_stack_size(THREAD_STACK_BYTES).build();
    let outcome = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(command.run());
        // A grammar that is compiling cannot be cancelled, and must not delay the exit.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
