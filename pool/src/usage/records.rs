//! Usage records on disk: for each hour and each run of a pool, a file with a line of JSON for each account.
//!
//! A file is only ever replaced whole, so a crash leaves it as it was a moment before.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Account, Amounts};

const VERSION: u32 = 1;
const EXTENSION: &str = "jsonl";

#[derive(Debug, thiserror::Error)]
pub enum RecordsError {
    #[error("cannot read {}: {}; name the folder that --usage-dir names", .0.display(), .1)]
    Unreadable(PathBuf, std::io::Error),
    #[error("{}, line {}, is no usage record: {}; restore the file, or move it away", .0.display(), .1, .2)]
    Malformed(PathBuf, usize, String),
    #[error("{}, line {}, has version {}, and this Rouse reads only {VERSION}; upgrade Rouse", .0.display(), .1, .2)]
    Version(PathBuf, usize, u32),
}

#[derive(Deserialize, Serialize)]
struct Line {
    version: u32,
    hour: String,
    #[serde(flatten)]
    account: Account,
    #[serde(flatten)]
    amounts: Amounts,
}

#[derive(Debug, PartialEq)]
pub struct Record {
    /// Its start.
    pub hour: Timestamp,
    pub account: Account,
    pub amounts: Amounts,
}

/// No other run has the name `writer`. It blocks.
pub fn write(folder: &Path, writer: &str, hour: Timestamp, rows: &BTreeMap<Account, Amounts>) -> std::io::Result<()> {
    let mut text = Vec::new();
    for (account, amounts) in rows {
        let line = Line { version: VERSION, hour: hour.to_string(), account: account.clone(), amounts: *amounts };
        serde_json::to_writer(&mut text, &line)?;
        text.push(b'\n');
    }
    let name = format!("{}-{writer}", hour.strftime("%Y-%m-%dT%H"));
    let draft = folder.join(format!(".{name}.new"));
    std::fs::create_dir_all(folder)?;
    let mut file = File::create(&draft)?;
    file.write_all(&text)?;
    file.sync_all()?;
    std::fs::rename(draft, folder.join(format!("{name}.{EXTENSION}")))?;
    File::open(folder)?.sync_all()
}

fn read_line(path: &Path, number: usize, text: &str) -> Result<Record, RecordsError> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let malformed = |cause: &dyn std::fmt::Display| RecordsError::Malformed(path.into(), number, cause.to_string());
    match serde_json::from_str::<Versioned>(text).map_err(|error| malformed(&error))?.version {
        VERSION => {}
        other => return Err(RecordsError::Version(path.into(), number, other)),
    }
    let Line { hour, account, amounts, .. } = serde_json::from_str(text).map_err(|error| malformed(&error))?;
    Ok(Record { hour: hour.parse().map_err(|error| malformed(&error))?, account, amounts })
}

/// Hands each record in the folder to `take`. It blocks.
pub fn read(folder: &Path, mut take: impl FnMut(Record)) -> Result<(), RecordsError> {
    let unreadable = |path: &Path, error| RecordsError::Unreadable(path.into(), error);
    for entry in std::fs::read_dir(folder).map_err(|error| unreadable(folder, error))? {
        let path = entry.map_err(|error| unreadable(folder, error))?.path();
        if path.extension().is_some_and(|it| it == EXTENSION) {
            let text = std::fs::read_to_string(&path).map_err(|error| unreadable(&path, error))?;
            let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
            for (number, line) in lines.filter(|(_, line)| !line.trim().is_empty()) {
                take(read_line(&path, number, line)?);
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST_VERSION: &str = r#"{"version":1,"hour":"2030-01-02T03:00:00Z","model":"m","key":"k","pool":"p","requests":1,"prompt_tokens":2,"cached_tokens":3,"completion_tokens":4,"device_seconds":5.5,"cost":0.25}"#;

    fn all(content: &str) -> Result<Vec<Record>, String> {
        let (folder, mut records) = (tempfile::tempdir().unwrap(), Vec::new());
        std::fs::write(folder.path().join("a.jsonl"), content).unwrap();
        std::fs::write(folder.path().join(".a.new"), "{").unwrap();
        read(folder.path(), |record| records.push(record)).map(|()| records).map_err(|error| error.to_string())
    }

    #[test]
    fn the_first_version_is_read_however_it_was_copied_and_is_what_is_written() {
        let folder = tempfile::tempdir().unwrap();
        for content in [FIRST_VERSION.to_owned(), format!("\u{feff}{FIRST_VERSION}\r\n\r\n")] {
            let [Record { hour, account, amounts }] = &all(&content).unwrap()[..] else { panic!("not one") };
            write(folder.path(), "w", *hour, &[(account.clone(), *amounts)].into()).unwrap();
            let written = std::fs::read_to_string(folder.path().join("2030-01-02T03-w.jsonl")).unwrap();
            assert_eq!(written.trim_end(), FIRST_VERSION);
        }
    }

    #[test]
    fn a_line_that_cannot_be_summed_is_named() {
        for (line, mention) in [
            (FIRST_VERSION[..50].to_owned(), "no usage record"),
            (FIRST_VERSION.replace(r#","cost":0.25"#, ""), "`cost`"),
            (FIRST_VERSION.replace("T03", "T33"), "no usage record"),
            (r#"{"version": 2}"#.to_owned(), "upgrade Rouse"),
        ] {
            let error = all(&format!("{FIRST_VERSION}\n{line}")).unwrap_err();
            assert!(error.contains("a.jsonl, line 2") && error.contains(mention), "{error}");
        }
    }
}
