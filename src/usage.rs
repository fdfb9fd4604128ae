//! `rouse usage`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::ensure;
use clap::ValueEnum;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use rouse_pool::usage::{self, Amounts, Record};
use serde_json::{Map, json};

use crate::table::table;

#[derive(Clone, Copy, ValueEnum)]
enum Column {
    Model,
    Key,
    Pool,
    Month,
    Day,
    Hour,
}

impl Column {
    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    fn of(self, Record { hour, account, .. }: &Record) -> String {
        match self {
            Self::Model => account.model.clone(),
            Self::Key => account.key.clone(),
            Self::Pool => account.pool.clone(),
            Self::Month => hour.strftime("%Y-%m").to_string(),
            Self::Day => hour.strftime("%Y-%m-%d").to_string(),
            Self::Hour => hour.to_string(),
        }
    }
}

#[derive(clap::Args)]
pub struct Usage {
    /// The folder of the records, which `rouse serve --usage-dir` or the operator writes
    #[arg(value_name = "DIR", env = "ROUSE_USAGE_DIR")]
    folder: PathBuf,

    /// What each row stands for
    #[arg(long, value_delimiter = ',', default_value = "model,key")]
    by: Vec<Column>,

    /// From this date or hour on, such as 2030-01-01 or 2030-01-01T08:00, in UTC unless it has an offset
    #[arg(long, value_name = "DATE", value_parser = hour)]
    since: Option<Timestamp>,

    /// Up to this one, without it
    #[arg(long, value_name = "DATE", value_parser = hour)]
    until: Option<Timestamp>,

    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

fn hour(text: &str) -> Result<Timestamp, &'static str> {
    let time = text.parse().or_else(|_| TimeZone::UTC.to_timestamp(text.parse::<DateTime>()?));
    let time = time.map_err(|_| "write a date or an hour, as in 2030-01-01 or 2030-01-01T08:00")?;
    (time.as_second() % 3600 == 0).then_some(time).ok_or("records are by the hours of UTC; name the start of one")
}

impl Usage {
    pub fn run(self) -> anyhow::Result<()> {
        let period = self.since.unwrap_or(Timestamp::MIN)..self.until.unwrap_or(Timestamp::MAX);
        ensure!(!period.is_empty(), "--until is not after --since; name the start of the hour or day that follows");
        let (mut rows, mut total) = (BTreeMap::<Vec<String>, Amounts>::new(), Amounts::default());
        usage::read(&self.folder, |record| {
            if period.contains(&record.hour) {
                *rows.entry(self.by.iter().map(|column| column.of(&record)).collect()).or_default() += record.amounts;
                total += record.amounts;
            }
        })?;
        let names: Vec<String> = self.by.iter().map(|column| column.name()).collect();
        if self.json {
            let row = |(labels, amounts): (Vec<String>, Amounts)| {
                let mut row: Map<_, _> = names.iter().cloned().zip(labels.into_iter().map(Into::into)).collect();
                row.extend(json!(amounts).as_object().cloned().unwrap_or_default());
                row
            };
            say!("{:#}", json!({"rows": rows.into_iter().map(row).collect::<Vec<_>>(), "total": total}));
            return Ok(());
        }
        let last = (0..names.len()).map(|index| if index == 0 { "total".into() } else { String::new() }).collect();
        let row = |(labels, it): (Vec<String>, Amounts)| {
            let counts =
                [it.requests, it.prompt_tokens, it.cached_tokens, it.completion_tokens].map(|it| it.to_string());
            labels
                .into_iter()
                .chain(counts)
                .chain([format!("{:.1}", it.device_seconds), format!("{:.4}", it.cost)])
                .collect()
        };
        let names: Vec<String> = names.iter().map(|name| name.to_uppercase()).collect();
        let amounts = ["REQUESTS", "PROMPT", "CACHED", "COMPLETION", "DEVICE-SECONDS", "COST"];
        let header: Vec<&str> = names.iter().map(String::as_str).chain(amounts).collect();
        say!("{}", table(&header, rows.into_iter().chain([(last, total)]).map(row)));
        Ok(())
    }
}
