//! Traffic traces: reading them.
//!
//! A trace has clients, each of which calls one model. It lists either their requests or, as ServeGen
//! does, their rates in windows of ten minutes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::time::Duration;

use flate2::bufread::MultiGzDecoder;
use rand_distr::{Gamma, Weibull};
use serde::Deserialize;

pub(super) const WINDOW_SECONDS: f64 = 600.0;
/// Beyond any real trace, and low enough for memory and clocks.
const MAX_SECONDS: f64 = 1e8;
const MAX_RATE: f64 = 1e5;

#[derive(Debug, thiserror::Error)]
#[error("cannot read the trace {}: {cause}", path.display())]
pub struct TraceError {
    path: PathBuf,
    cause: String,
}

#[derive(Clone, Copy)]
pub(super) enum Gaps {
    Gamma(Gamma<f64>),
    Weibull(Weibull<f64>),
}

pub(super) enum Window {
    Rate(f64, Gaps),
    /// The second within the window, and the tokens in and out.
    Listed(Vec<(f64, u32, u32)>),
}

#[derive(Default)]
pub struct Trace {
    /// Each client's windows, by number.
    pub(super) clients: BTreeMap<String, BTreeMap<u64, Window>>,
}

#[derive(Deserialize)]
struct RateRow {
    client_id: String,
    window_start_s: f64,
    rate_rps: f64,
    distribution: String,
    shape: f64,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AzureRow {
    #[serde(rename = "TIMESTAMP")]
    timestamp: String,
    context_tokens: u32,
    generated_tokens: u32,
}

#[derive(Deserialize)]
struct JsonRow {
    timestamp: f64,
    input_length: u32,
    output_length: u32,
    model: Option<String>,
}

type Fallible<T> = Result<T, Box<dyn std::error::Error>>;

impl Trace {
    /// Adds a file's clients, which are named after it unless it names their models.
    pub fn read(&mut self, path: &Path) -> Result<(), TraceError> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let outcome = open(path).and_then(|reader| self.parse(reader, name.split('.').next().unwrap_or_default()));
        outcome.map_err(|cause| TraceError { path: path.to_owned(), cause: cause.to_string() })
    }

    fn parse(&mut self, mut reader: Box<dyn BufRead>, file: &str) -> Fallible<()> {
        if reader.fill_buf()?.trim_ascii_start().starts_with(b"{") {
            let mut requests = Vec::new();
            for row in serde_json::Deserializer::from_reader(reader).into_iter() {
                let JsonRow { timestamp, input_length, output_length, model } = row?;
                requests.push((model, timestamp / 1000.0, input_length, output_length));
            }
            return self.add_listed(file, requests);
        }
        let mut rows = csv::ReaderBuilder::new().trim(csv::Trim::All).from_reader(reader);
        let has =
            |rows: &mut csv::Reader<_>, column: &str| rows.headers().is_ok_and(|all| all.iter().any(|it| it == column));
        if has(&mut rows, "rate_rps") {
            for (line, row) in (2..).zip(rows.deserialize()) {
                self.add_rate(file, row?).map_err(|cause| format!("line {line}: {cause}"))?;
            }
            Ok(())
        } else if has(&mut rows, "TIMESTAMP") {
            let mut requests = Vec::new();
            for row in rows.deserialize() {
                let AzureRow { timestamp, context_tokens, generated_tokens } = row?;
                let since =
                    timestamp.parse::<jiff::civil::DateTime>()?.duration_since(jiff::civil::date(2000, 1, 1).into());
                requests.push((None, since.as_secs_f64(), context_tokens, generated_tokens));
            }
            self.add_listed(file, requests)
        } else {
            Err("its format is unknown; use ServeGen's or Azure's CSV, or JSON Lines with `timestamp`, `input_length` and `output_length`".into())
        }
    }

    /// Times count from the first request.
    fn add_listed(&mut self, file: &str, requests: Vec<(Option<String>, f64, u32, u32)>) -> Fallible<()> {
        let first = requests.iter().map(|request| request.1).fold(f64::INFINITY, f64::min);
        for (model, second, input, output) in requests {
            let second = second - first;
            if second > MAX_SECONDS {
                return Err("it spans more than three years; give `timestamp` in milliseconds".into());
            }
            let windows = self.clients.entry(model.unwrap_or_else(|| file.to_owned())).or_default();
            match windows.entry((second / WINDOW_SECONDS) as u64).or_insert(Window::Listed(Vec::new())) {
                Window::Listed(listed) => listed.push((second % WINDOW_SECONDS, input, output)),
                Window::Rate(..) => {
                    return Err("one of its models has the name of another trace's client; rename it".into());
                }
            }
        }
        Ok(())
    }

    fn add_rate(&mut self, file: &str, row: RateRow) -> Fallible<()> {
        let RateRow { client_id, window_start_s: start, rate_rps: rate, distribution, shape } = row;
        if !(0.0..MAX_SECONDS).contains(&start) || start % WINDOW_SECONDS != 0.0 || !(0.0..=MAX_RATE).contains(&rate) {
            return Err(
                format!("`window_start_s` must be a multiple of 600, and `rate_rps` from 0 to {MAX_RATE}").into()
            );
        }
        // The scale does not matter, since the gaps are stretched to fill the window.
        let gaps = match distribution.as_str() {
            "Gamma" => Gaps::Gamma(Gamma::new(shape, 1.0)?),
            "Weibull" => Gaps::Weibull(Weibull::new(1.0, shape)?),
            other => return Err(format!("`{other}` is no known distribution; use Gamma or Weibull").into()),
        };
        let windows = self.clients.entry(format!("{file}-{client_id}")).or_default();
        match windows.insert((start / WINDOW_SECONDS) as u64, Window::Rate(rate, gaps)) {
            Some(_) => Err("its client has that window already; give each file a name of its own".into()),
            None => Ok(()),
        }
    }

    /// Up to the last request, or the end of the last window.
    pub fn length(&self) -> Duration {
        let end = |(number, window): (&u64, &Window)| {
            *number as f64 * WINDOW_SECONDS
                + match window {
                    Window::Rate(..) => WINDOW_SECONDS,
                    Window::Listed(requests) => requests.iter().map(|request| request.0).fold(0.0, f64::max) + 0.001,
                }
        };
        Duration::from_secs_f64(self.clients.values().filter_map(|it| it.last_key_value()).map(end).fold(0.0, f64::max))
    }
}

fn open(path: &Path) -> Fallible<Box<dyn BufRead>> {
    let mut file = BufReader::new(File::open(path)?);
    let is_gzip = file.fill_buf()?.starts_with(&[0x1f, 0x8b]);
    let mut reader: Box<dyn BufRead> =
        if is_gzip { Box::new(BufReader::new(MultiGzDecoder::new(file))) } else { Box::new(file) };
    if reader.fill_buf()?.starts_with(b"\xef\xbb\xbf") {
        reader.consume(3);
    }
    Ok(reader)
}
