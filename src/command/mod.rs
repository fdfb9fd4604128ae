//! The commands, and the examples in their help.

#[cfg(test)]
mod reference;
mod variables;

use clap::builder::{StyledStr, Styles};
use clap::{CommandFactory, FromArgMatches};
use clap_complete::Shell;

use crate::logs::Logs;
use crate::{
    bench, cache, doctor, gateway, keys, operator, plan, prompt, ps, push, replay, serve, usage, wake, worker,
};

#[derive(clap::Parser)]
#[command(version, about, after_help = examples(&[
    ("Serve a model from the hub", "rouse serve ibm-granite/granite-4.0-350m"),
    ("See whether it sleeps", "rouse ps"),
    ("Read a command's flags, variables and examples", "rouse help serve"),
]))]
pub struct Rouse {
    #[command(subcommand)]
    pub command: Command,

    #[command(flatten)]
    pub logs: Logs,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Serve models over HTTP, waking each on demand
    #[command(after_help = examples(&[
        ("A model from the hub", "rouse serve ibm-granite/granite-4.0-350m"),
        ("Two that take turns in 4 GiB", "rouse serve chat=s3://models/chat code=./code --memory 4GiB"),
        ("Those of a file, for whoever has a key", "rouse serve -f models.yaml --listen :8000 --api-keys keys.yaml"),
    ]))]
    Serve(Box<serve::Serve>),

    /// Predict a model's memory and wake time, before any download
    #[command(after_help = examples(&[
        ("On every known GPU", "rouse plan ibm-granite/granite-4.0-350m"),
        ("Fail unless it fits an L4", "rouse plan s3://models/chat --context 4096 --gpu L4"),
    ]))]
    Plan(plan::Plan),

    /// Print the prompt that each chat request on standard input would become
    #[command(after_help = examples(&[
        ("With the checkpoint's template", "rouse prompt ibm-granite/granite-4.0-350m < request.json"),
        ("With your own", "rouse prompt ./chat --chat-template chat.jinja < request.json"),
    ]))]
    Prompt(prompt::Prompt),

    /// Show a server's models and workers
    #[command(after_help = examples(&[
        ("Of the server on this machine", "rouse ps"),
        ("Of a gateway whose admin port is forwarded", "rouse ps --url localhost:9090 --json"),
    ]))]
    Ps(ps::Ps),

    /// Wake models ahead of their requests, and wait until they serve
    #[command(after_help = examples(&[
        ("Two, one after the other", "rouse wake chat code"),
        ("Through a gateway's admin port", "rouse wake chat --url localhost:9090 --api-key KEY"),
    ]))]
    Wake(wake::Move),

    /// Take models off their devices, once they have no request
    #[command(after_help = examples(&[("Free its memory now", "rouse park chat")]))]
    Park(wake::Move),

    /// Sum usage records: requests, tokens, device-seconds and cost
    #[command(after_help = examples(&[
        ("By model and key", "rouse usage ./usage"),
        ("Each key's days in one month", "rouse usage ./usage --by key,day --since 2030-01-01 --until 2030-02-01"),
    ]))]
    Usage(usage::Usage),

    /// Simulate a trace: GPU-hours and waits, beside two baselines
    #[command(after_help = examples(&[
        ("On at most 16 GPUs", "rouse replay -f models.yaml --trace requests.jsonl --gpu H100 --gpus 16"),
        ("One day, with a chart", "rouse replay ./chat --trace requests.jsonl --for 24h --svg trade-off.svg"),
    ]))]
    Replay(Box<replay::Replay>),

    /// Copy a checkpoint to S3
    #[command(after_help = examples(&[
        ("From the hub", "rouse push ibm-granite/granite-4.0-350m s3://models/granite-4.0-350m"),
    ]))]
    Push(push::Push),

    /// Measure any OpenAI-compatible server under load
    #[command(after_help = examples(&[
        ("Tool calls from BFCL", "rouse bench --requests 100 --concurrency 8"),
        ("One stream's speed", "rouse bench --random 512 --max-tokens 128 --concurrency 1 --requests 5"),
        ("Agents that come at random times", "rouse bench --turns 4 --rate 0.5"),
    ]))]
    Bench(bench::Bench),

    /// Report on the GPUs and CUDA, check the kernels, and measure them
    #[command(after_help = examples(&[
        ("Check this machine", "rouse doctor"),
        ("Measure its second GPU too", "rouse doctor --gpu-index 1 --bench"),
    ]))]
    Doctor(doctor::Doctor),

    /// Manage API keys
    #[command(subcommand)]
    Keys(keys::Keys),

    /// List and delete the weights that are kept on disk
    #[command(subcommand)]
    Cache(cache::Cache),

    /// Print the script that completes these commands in a shell
    #[command(after_help = examples(&[
        ("Bash", "rouse completions bash > ~/.local/share/bash-completion/completions/rouse"),
        ("Zsh, with ~/.zfunc in its fpath", "rouse completions zsh > ~/.zfunc/_rouse"),
        ("Fish", "rouse completions fish > ~/.config/fish/completions/rouse.fish"),
    ]))]
    Completions {
        /// Which shell
        shell: Shell,
    },

    /// Print the Kubernetes CRDs of this version
    #[command(after_help = examples(&[("Install or upgrade them", "rouse crds | kubectl apply --server-side -f -")]))]
    Crds,

    /// Take requests in a cluster (the chart runs this)
    #[command(after_help = examples(&[
        ("In a pod", "rouse gateway --operator https://rouse-operator:7000 --peer-certs /etc/rouse/peer --listen :8443"),
    ]))]
    Gateway(gateway::Gateway),

    /// Turn Models into worker pods (the chart runs this)
    #[command(after_help = examples(&[
        ("In a pod", "rouse operator --settings /etc/rouse/settings.json --identity operator-0 --listen 10.0.0.5"),
    ]))]
    Operator(operator::Operator),

    /// Host models on one device (`serve` and the operator start this)
    #[command(after_help = examples(&[("As a child of `serve`", "rouse worker --socket worker.sock --usable-memory 4GiB")]))]
    Worker(worker::Worker),
}

/// Each is a purpose and a command line.
pub fn examples(examples: &[(&str, &str)]) -> StyledStr {
    let header = *Styles::default().get_header();
    let lines: String = examples.iter().map(|(purpose, line)| format!("\n  # {purpose}\n  {line}")).collect();
    format!("{header}Examples:{header:#}{lines}").into()
}

impl Rouse {
    /// From the arguments and the environment. After help or a mistake, it exits.
    pub fn read() -> Self {
        Self::from_arg_matches(&variables::parse(Self::command())).unwrap_or_else(|error| error.exit())
    }

    pub async fn run(self) -> anyhow::Result<()> {
        match self.command {
            Command::Serve(command) => command.run(&self.logs).await,
            Command::Plan(command) => command.run().await,
            Command::Prompt(command) => command.run().await,
            Command::Ps(command) => command.run().await,
            Command::Wake(command) => command.run("wake").await,
            Command::Park(command) => command.run("park").await,
            Command::Usage(command) => command.run(),
            Command::Replay(command) => command.run().await,
            Command::Push(command) => command.run().await,
            Command::Bench(command) => command.run().await,
            Command::Doctor(command) => command.run().await,
            Command::Keys(command) => command.run().await,
            Command::Cache(command) => command.run(),
            Command::Completions { shell } => {
                // It would panic if it wrote to a reader that has gone.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "rouse", &mut script);
                say!("{}", String::from_utf8(script)?.trim_end());
                Ok(())
            }
            Command::Crds => {
                say!("{}", rouse_operator::crds().trim_end());
                Ok(())
            }
            Command::Gateway(command) => command.run().await,
            Command::Operator(command) => command.run().await,
            Command::Worker(command) => command.run().await,
        }
    }
}

/// Every command that does something, after the words that call it.
#[cfg(test)]
fn leaves() -> Vec<(Vec<String>, clap::Command)> {
    fn below(words: &[String], command: &clap::Command) -> Vec<(Vec<String>, clap::Command)> {
        let each = |child: &clap::Command| {
            let words = [words, &[child.get_name().to_owned()]].concat();
            if child.has_subcommands() { below(&words, child) } else { vec![(words, child.clone())] }
        };
        command.get_subcommands().flat_map(each).collect()
    }
    below(&[], &Rouse::command())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_examples_that_it_accepts() {
        for (words, command) in leaves() {
            let (start, help) = (format!("rouse {}", words.join(" ")), command.get_after_help());
            let help = help.map(StyledStr::to_string).unwrap_or_default();
            let lines: Vec<&str> = help.lines().map(str::trim).filter(|line| line.starts_with(&start)).collect();
            assert!(!lines.is_empty(), "`{start}` has no example; give it `after_help = examples(…)`");
            for line in lines {
                let own = line.split_whitespace().take_while(|word| !["|", "<", ">"].contains(word));
                Rouse::command().try_get_matches_from(own).unwrap_or_else(|error| panic!("{line}: {error}"));
            }
        }
    }
}
