//! Where a checkpoint is, as a user writes it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::Error;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Folder(PathBuf),
    Hub {
        repo: String,
        revision: String,
    },
    /// `prefix` is empty or ends in `/`, so that `m` never matches its neighbour `m-v2`.
    S3 {
        bucket: String,
        prefix: String,
    },
}

impl Source {
    /// Checks a spec's sources, and writes each in its full form.
    pub fn normalise(spec: &mut rouse_api::ModelSpec) -> Result<(), Error> {
        for source in [&mut spec.source].into_iter().chain(&mut spec.draft_source) {
            *source = source.parse::<Self>()?.to_string();
        }
        Ok(())
    }

    /// The last part of the source, which names the model unless the user does.
    pub fn last_part(&self) -> String {
        let last = |path: &str| path.trim_end_matches('/').rsplit('/').next().unwrap_or_default().to_owned();
        match self {
            Self::Folder(path) => {
                // `.` and `..` have no name of their own.
                let named = if path.file_name().is_some() { None } else { path.canonicalize().ok() };
                last(&named.as_ref().unwrap_or(path).to_string_lossy())
            }
            Self::Hub { repo, .. } => last(repo),
            Self::S3 { bucket, prefix } => last(&format!("{bucket}/{prefix}")),
        }
    }

    fn hub(text: &str) -> Option<Self> {
        let (repo, revision) = text.trim_end_matches('/').split_once('@').unwrap_or((text, "main"));
        let repo = repo.trim_end_matches('/');
        let valid = |part: &str| {
            !part.is_empty()
                && !part.starts_with('.')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        (repo.split('/').count() == 2 && repo.split('/').chain(revision.split('/')).all(valid))
            .then(|| Self::Hub { repo: repo.to_owned(), revision: revision.to_owned() })
    }
}

impl FromStr for Source {
    type Err = Error;

    /// A bare `org/name` is a folder if there is one, and otherwise a hub repository.
    fn from_str(text: &str) -> Result<Self, Error> {
        let bad = |cause| Error::BadSource { text: text.to_owned(), cause };
        match text.split_once("://") {
            Some(("s3", rest)) => {
                let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                if bucket.is_empty() {
                    return Err(bad("it names no bucket"));
                }
                let prefix = match prefix.trim_end_matches('/') {
                    "" => String::new(),
                    prefix => format!("{prefix}/"),
                };
                Ok(Self::S3 { bucket: bucket.to_owned(), prefix })
            }
            Some(("hf", rest)) => Self::hub(rest).ok_or_else(|| bad("a hub repository is org/name")),
            Some(_) => Err(bad("its scheme is unknown")),
            None if text.is_empty() => Err(bad("it is empty")),
            None => match Self::hub(text) {
                Some(hub) if !Path::new(text).is_dir() => Ok(hub),
                _ => std::path::absolute(text).map(Self::Folder).map_err(|error| Error::io(Path::new(text), &error)),
            },
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::Hub { repo, revision } => write!(f, "hf://{repo}@{revision}"),
            Self::S3 { bucket, prefix } => write!(f, "s3://{bucket}/{prefix}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_source_parses_to_one_form() {
        for (text, form, last) in [
            ("s3://b/m", "s3://b/m/", "m"),
            ("s3://b/a/m/", "s3://b/a/m/", "m"),
            ("s3://b", "s3://b/", "b"),
            ("org/Name", "hf://org/Name@main", "Name"),
            ("hf://org/name/", "hf://org/name@main", "name"),
            ("hf://org/name@refs/pr/1", "hf://org/name@refs/pr/1", "name"),
            ("/models/m/", "/models/m/", "m"),
        ] {
            let source: Source = text.parse().unwrap();
            assert_eq!((source.to_string().as_str(), source.last_part().as_str()), (form, last));
            assert_eq!(form.parse::<Source>().unwrap(), source);
        }
        for folder in ["src/store", "./absent/model", "absent"] {
            assert!(matches!(folder.parse(), Ok(Source::Folder(_))), "{folder}");
        }
    }

    #[test]
    fn a_malformed_source_is_refused() {
        for text in ["", "s3://", "gs://b/m", "hf://name", "hf://a/b/c", "hf://a/b@../c"] {
            assert!(matches!(text.parse::<Source>(), Err(Error::BadSource { .. })), "{text}");
        }
    }
}
