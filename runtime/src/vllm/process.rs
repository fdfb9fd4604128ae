//! A vLLM and all of its children, none of which outlives the worker.

use std::collections::VecDeque;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use futures::StreamExt;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, waitpgid};
use tokio::net::unix::pipe::Receiver;
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::codec::{AnyDelimiterCodec, FramedRead};

/// Leads the process group, and ends it once its input closes, as that does however the worker ends.
const GUARD: &str = "trap '' INT TERM; read -r _; kill -s KILL 0";
/// After this it is killed. A worker itself has twice as long to stop.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
const LAST_WORDS_TIMEOUT: Duration = Duration::from_millis(500);
const REAP_PAUSE: Duration = Duration::from_millis(10);
const MAX_LINE_BYTES: usize = 64 << 10;
/// Of the lines that name an exception, the last ones are kept, and this much of each.
const MAX_COMPLAINTS: usize = 3;
const MAX_COMPLAINT_BYTES: usize = 300;

#[derive(Default)]
struct Output {
    is_muted: bool,
    has_ended: bool,
    complaints: VecDeque<String>,
}

pub struct Process {
    child: Child,
    guard: Child,
    group: Pid,
    output: watch::Sender<Output>,
}

fn pid(child: &Child) -> Option<Pid> {
    Pid::from_raw(child.id()?.try_into().ok()?)
}

/// From the name of a Python exception on, or what argparse says.
fn complaint(line: &str) -> Option<String> {
    let end = ["Error: ", "Exception: ", "error: "].iter().find_map(|mark| line.find(mark))?;
    let said = &line[line[..end].rfind(' ').map_or(0, |space| space + 1)..];
    Some(said[..said.floor_char_boundary(MAX_COMPLAINT_BYTES)].to_owned())
}

async fn follow(pipe: Receiver, output: watch::Sender<Output>) {
    let mut lines =
        FramedRead::new(pipe, AnyDelimiterCodec::new_with_max_length(b"\r\n".into(), Vec::new(), MAX_LINE_BYTES));
    while !output.borrow().is_muted
        && let Some(Ok(line)) = lines.next().await
    {
        let line = String::from_utf8_lossy(&line);
        output.send_modify(|Output { is_muted, complaints, .. }| {
            if !*is_muted && !line.trim().is_empty() {
                tracing::info!("vLLM: {line}");
                let new = complaint(&line).filter(|it| !complaints.contains(it));
                complaints.extend(new);
                complaints.drain(..complaints.len().saturating_sub(MAX_COMPLAINTS));
            }
        });
    }
    // It would stand still on a full pipe.
    tokio::io::copy(lines.get_mut(), &mut tokio::io::sink()).await.ok();
    output.send_modify(|it| it.has_ended = true);
}

impl Process {
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        // Its orphans then come to this process, which can wait until they have given the devices back.
        #[cfg(target_os = "linux")]
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let mut guard = Command::new("/bin/sh");
        let guard = guard.args(["-c", GUARD]).stdin(Stdio::piped()).stdout(Stdio::null()).process_group(0).spawn()?;
        let group = pid(&guard).ok_or(io::ErrorKind::NotFound)?;
        let ((reader, writer), output) = (io::pipe()?, watch::Sender::default());
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        let child = command.process_group(group.as_raw_pid()).spawn()?;
        tokio::spawn(follow(Receiver::from_owned_fd(reader.into())?, output.clone()));
        Ok(Self { child, guard, group, output })
    }

    /// Once it has requests, what it writes could quote them.
    pub fn mute(&self) {
        self.output.send_modify(|it| (it.is_muted, it.complaints) = (true, VecDeque::new()));
    }

    /// Waits until it ends, and says how.
    pub async fn ended(&mut self) -> String {
        let status = self.child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string());
        timeout(LAST_WORDS_TIMEOUT, self.output.subscribe().wait_for(|it| it.has_ended)).await.ok();
        self.output.borrow().complaints.iter().fold(status, |all, complaint| format!("{all}; {complaint}"))
    }

    /// Returns when all of its processes are gone.
    pub async fn stop(mut self) {
        pid(&self.child).map(|pid| kill_process(pid, Signal::TERM));
        timeout(STOP_TIMEOUT, self.child.wait()).await.ok();
        kill_process_group(self.group, Signal::KILL).ok();
        for child in [&mut self.child, &mut self.guard] {
            child.wait().await.ok();
        }
        while let Ok(reaped) = waitpgid(self.group, WaitOptions::NOHANG) {
            if reaped.is_none() {
                sleep(REAP_PAUSE).await;
            }
        }
    }
}
