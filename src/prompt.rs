//! `rouse prompt`.

use std::path::PathBuf;

use anyhow::{Context, anyhow, ensure};
use rouse_api::ToolFormat;
use rouse_api::rpc::Access;
use rouse_checkpoint::{Checkpoint, Settings, Source};
use rouse_gateway::Preview;
use serde_json::{Deserializer, Value, json};

#[derive(clap::Args)]
pub struct Prompt {
    /// s3://bucket/prefix, hf://org/name[@revision] (or a bare org/name), or a folder. No weights are read
    source: Source,

    /// A Jinja template, as a Model's `chatTemplate`
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,

    /// As a Model's `toolFormat`
    #[arg(long, value_name = "NAME")]
    tool_format: Option<ToolFormat>,

    /// Print a line of JSON for each request, with all that the template was given
    #[arg(long)]
    json: bool,
}

impl Prompt {
    pub async fn run(self) -> anyhow::Result<()> {
        let read =
            |path: &PathBuf| std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()));
        let template = self.chat_template.as_ref().map(read).transpose()?;
        let template = template.map(|text| text.trim_start_matches('\u{feff}').replace("\r\n", "\n"));
        let checkpoint = Checkpoint::resolve(&self.source, &Access::default()).await?;
        let (config, tokenizer, settings) =
            tokio::try_join!(checkpoint.config(), checkpoint.tokenizer(), Settings::read(&checkpoint))?;
        ensure!(!config.is_encoder(), "an embedding model has no prompts; name one that generates");
        let settings = settings.with_template(template);
        let format = self.tool_format.unwrap_or_else(|| settings.tool_format());
        let preview = Preview::new(&tokenizer, config.vocab_size, settings, format).map_err(|cause| anyhow!(cause))?;
        // Checking a schema needs the stack of the runtime's threads.
        tokio::task::spawn_blocking(move || self.print(&preview, format)).await?
    }

    fn print(&self, preview: &Preview, format: ToolFormat) -> anyhow::Result<()> {
        let input = std::io::read_to_string(std::io::stdin())
            .context("send chat requests on standard input, as JSON in UTF-8")?;
        let input = input.trim_start_matches('\u{feff}');
        let (mut requests, mut refused) = (Deserializer::from_str(input).into_iter::<Value>(), 0);
        while let (rest, Some(request)) = (input[requests.byte_offset()..].trim_start(), requests.next()) {
            let request = request.context("standard input is not JSON; send the bodies of chat requests")?;
            let outcome = preview.prompt(request.to_string().as_bytes());
            refused += usize::from(outcome.is_err());
            match outcome {
                Ok((prompt, variables)) if self.json => {
                    say!("{}", json!({"tool_format": format, "variables": variables, "prompt": prompt}))
                }
                Ok((prompt, _)) => say!("{prompt}"),
                Err(message) if self.json => say!("{}", json!({"error": message})),
                Err(message) => {
                    let line = 1 + input[..input.len() - rest.len()].matches('\n').count();
                    eprintln!("error: the request at line {line} of standard input: {message}");
                }
            }
        }
        ensure!(refused == 0, "{refused} of the requests would be refused");
        Ok(())
    }
}
