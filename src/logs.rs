//! What is logged on standard error, and in which form.

use std::ffi::OsString;
use std::io::{IsTerminal, stderr};

use jiff::Timestamp;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::Writer;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Auto,
    Text,
    Json,
}

#[derive(clap::Args)]
pub struct Logs {
    /// What is logged, such as warn or rouse=debug [default: error,rouse=info]
    #[arg(long, env = "ROUSE_LOG", value_name = "FILTER", value_parser = filter, global = true, help_heading = "Logs")]
    log: Option<String>,

    /// With auto, a server in a pod logs JSON unless it has a terminal
    #[arg(long, env = "ROUSE_LOG_FORMAT", value_name = "FORMAT", default_value = "auto")]
    #[arg(global = true, help_heading = "Logs")]
    log_format: Format,
}

fn filter(text: &str) -> Result<String, String> {
    let remedy = "write a level or TARGET=LEVEL, or several with commas";
    EnvFilter::try_new(text).map(|_| text.to_owned()).map_err(|error| format!("{error}; {remedy}"))
}

fn time_of_day(writer: &mut Writer<'_>) -> std::fmt::Result {
    write!(writer, "{}", Timestamp::now().strftime("%H:%M:%S%.3fZ"))
}

impl Logs {
    /// Makes the choice that `auto` leaves open. People read what a tool says, in a pod too.
    pub fn settle(&mut self, is_server: bool) {
        let is_collected = is_server && is_set("KUBERNETES_SERVICE_HOST") && !stderr().is_terminal();
        if self.log_format == Format::Auto && is_collected {
            self.log_format = Format::Json;
        }
    }

    pub fn is_json(&self) -> bool {
        self.log_format == Format::Json
    }

    pub fn start(&self, usual_filter: &str) {
        let filter = EnvFilter::new(self.log.as_deref().unwrap_or(usual_filter));
        let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(stderr);
        if self.is_json() {
            logs.json().flatten_event(true).init();
        } else if stderr().is_terminal() {
            let timer: fn(&mut Writer<'_>) -> std::fmt::Result = time_of_day;
            logs.with_target(false).with_ansi(!is_set("NO_COLOR")).with_timer(timer).init();
        } else {
            logs.with_target(false).with_ansi(false).init();
        }
    }

    /// For a child that shares this log.
    pub fn arguments(&self) -> Vec<OsString> {
        let format = format!("--log-format={}", if self.is_json() { "json" } else { "text" });
        self.log.iter().map(|filter| format!("--log={filter}")).chain([format]).map(OsString::from).collect()
    }
}

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty())
}
