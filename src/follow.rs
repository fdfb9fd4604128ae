//! Files that are read again when they change.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use rouse_api::peers::{IDENTITY_FILES, Identity};
use tokio::sync::watch;

/// Files are read this often, which works on every file system and through swapped links. A change
/// counts once it has been read twice, so that a file is not taken while it is being written.
const POLL_PERIOD: Duration = Duration::from_millis(500);

pub struct Files {
    /// What they hold, for the log.
    pub what: &'static str,
    pub paths: Vec<PathBuf>,
}

type Contents = Result<Vec<Vec<u8>>, String>;

impl Files {
    pub async fn read(&self) -> Contents {
        let mut contents = Vec::new();
        for path in &self.paths {
            let explain = |error| format!("cannot use {}: {error}; check the path of {}", path.display(), self.what);
            contents.push(tokio::fs::read(path).await.map_err(explain)?);
        }
        Ok(contents)
    }

    /// What `parse` makes of them, now and after each change. It is also given the contents and the value
    /// that were last taken. A bad edit is logged, and changes nothing.
    pub async fn follow<T: Send + Sync + 'static>(
        self,
        parse: impl Fn(&[Vec<u8>], Option<(&[Vec<u8>], &T)>) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<watch::Receiver<T>> {
        let mut taken = self.read().await.map_err(anyhow::Error::msg)?;
        let (sender, receiver) = watch::channel(parse(&taken, None)?);
        tokio::spawn(async move {
            let (mut seen, mut tried) = (Ok(taken.clone()), Ok(taken.clone()));
            while !self.paths.is_empty() && !sender.is_closed() {
                tokio::time::sleep(POLL_PERIOD).await;
                let before = std::mem::replace(&mut seen, self.read().await);
                if seen != before || seen == tried {
                    continue;
                }
                tried.clone_from(&seen);
                let parsed = |contents: Vec<_>| Ok((parse(&contents, Some((&taken, &sender.borrow())))?, contents));
                match before.map_err(anyhow::Error::msg).and_then(parsed).context(self.what) {
                    Ok((value, contents)) => {
                        sender.send_replace(value);
                        taken = contents;
                        tracing::info!("took a change of {}", self.what);
                    }
                    Err(error) => tracing::error!("ignored a change of {error:#}"),
                }
            }
        });
        Ok(receiver)
    }
}

/// The one in a folder of `--peer-certs`.
pub async fn identity(folder: &Path) -> anyhow::Result<watch::Receiver<Identity>> {
    let files = Files { what: "--peer-certs", paths: IDENTITY_FILES.map(|file| folder.join(file)).into() };
    files.follow(|pem, _| Ok(Identity::from_pem([&pem[0], &pem[1], &pem[2]])?)).await
}
