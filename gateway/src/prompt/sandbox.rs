//! Templates run in processes of their own. One line of Jinja can ask for gigabytes, and only the kernel can refuse
//! that without ending the gateway.

use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::places::{Places, Taken};
use super::renderer::Refusal;
use super::runner::{Allowance, Answer, Question, Runner, is_whole, receive, send};
use super::template::Runners;
use crate::error::ApiError;

/// With this as its only argument, the program must call [`run_templates`].
pub const TEMPLATES_COMMAND: &str = "run-templates";

const STACK_BYTES: usize = 16 << 20;
const MEMORY_BYTES: Allowance = Allowance { base: 64 << 20, per_byte: 96, most: usize::MAX };
const MICROSECONDS: Allowance = Allowance { base: 2_000_000, per_byte: 2, most: usize::MAX };
/// When every runner has been on one question for this long, another is started, so that slow templates hold up no other for long.
const PATIENCE: Duration = Duration::from_millis(20);
/// For a runner that has been frozen.
const TIMEOUT: Duration = Duration::from_secs(120);
/// A runner keeps the memory that it has once needed, so after more than this it is replaced.
const LARGE_BYTES: usize = 1 << 20;
/// Most questions and answers come in one read. An empty socket takes this much without a wait.
const BUFFER_BYTES: usize = 64 << 10;

fn limit(resource: Resource, wanted: usize) -> io::Result<()> {
    let maximum = getrlimit(resource).maximum;
    Ok(setrlimit(resource, Rlimit { current: Some(maximum.unwrap_or(u64::MAX).min(wanted as u64)), maximum })?)
}

/// Has `SIGPROF` end this process once it has used that much more of the processor, or with 0 never. `RLIMIT_CPU` counts
/// only whole seconds.
#[allow(unsafe_code)]
fn limit_time(microseconds: usize) -> io::Result<()> {
    let time = |it: usize| libc::timeval { tv_sec: (it / 1_000_000) as _, tv_usec: (it % 1_000_000) as _ };
    let timer = libc::itimerval { it_interval: time(0), it_value: time(microseconds) };
    // SAFETY: the timer outlives the call, and the old one may be null.
    let outcome = unsafe { libc::setitimer(libc::ITIMER_PROF, &timer, std::ptr::null_mut()) };
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Answers until the gateway closes standard input. That and standard output are sockets.
pub fn run_templates() -> io::Result<()> {
    let socket = |file: BorrowedFd<'_>| file.try_clone_to_owned().map(UnixStream::from);
    let mut questions = BufReader::with_capacity(BUFFER_BYTES, socket(io::stdin().as_fd())?);
    let answers = socket(io::stdout().as_fd())?;
    limit(Resource::Core, 0)?;
    let serve = move || {
        let mut runner = Runner::new();
        while let Ok(parts) = receive(&mut questions) {
            let question = Question(parts.each_ref().map(Vec::as_slice));
            limit_time(question.allowed(MICROSECONDS))?;
            limit(Resource::Data, STACK_BYTES + question.allowed(MEMORY_BYTES))?;
            let answer = runner.answer(&question);
            limit(Resource::Data, usize::MAX).and(limit_time(0))?;
            match answer {
                Ok((prompt, explanation)) => send(&answers, &[&[], prompt.as_bytes(), explanation.as_bytes()])?,
                Err(refusal) => send(&answers, &[&serde_json::to_vec(&refusal)?, &[], &[]])?,
            }
        }
        Ok(())
    };
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(serve)?;
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

struct Process {
    child: Child,
    /// Each way has its own socket. A read wakes all who wait on the writer's, also one who waits to read.
    questions: UnixStream,
    answers: BufReader<UnixStream>,
}

impl Process {
    fn start() -> io::Result<Self> {
        // This is still the running program after an upgrade has replaced its file.
        let own = PathBuf::from("/proc/self/exe");
        let mut command = Command::new(if own.exists() { own } else { std::env::current_exe()? });
        let ((questions, input), (answers, output)) = (UnixStream::pair()?, UnixStream::pair()?);
        answers.set_read_timeout(Some(TIMEOUT)).and(questions.set_write_timeout(Some(TIMEOUT)))?;
        command.arg0("rouse").arg(TEMPLATES_COMMAND).env_remove("RUST_BACKTRACE");
        // In a group of its own it misses a terminal's Ctrl-C, after which the gateway still finishes its requests.
        command.stdin(OwnedFd::from(input)).stdout(OwnedFd::from(output)).stderr(Stdio::null()).process_group(0);
        Ok(Self { child: command.spawn()?, questions, answers: BufReader::with_capacity(BUFFER_BYTES, answers) })
    }

    fn ask(&mut self, question: &Question<'_>) -> io::Result<Answer> {
        send(&self.questions, &question.0).and_then(|()| self.answer())
    }

    fn answer(&mut self) -> io::Result<Answer> {
        let [refusal, prompt, explanation] = receive(&mut self.answers)?;
        let text = |bytes| String::from_utf8(bytes).map_err(io::Error::other);
        Ok(if refusal.is_empty() {
            Ok((text(prompt)?, text(explanation)?))
        } else {
            Err(serde_json::from_slice(&refusal)?)
        })
    }

    fn end(&mut self) -> Option<std::process::ExitStatus> {
        self.child.kill().and_then(|()| self.child.wait()).ok()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end();
    }
}

pub struct Sandbox {
    /// Each is empty until a process is needed.
    places: Arc<Places<Option<Process>>>,
}

impl Sandbox {
    pub fn new() -> Arc<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from).min(8);
        let free = (1..cores).map(|_| None).chain([Process::start().ok()]).collect();
        Arc::new(Self { places: Places::new(free, PATIENCE) })
    }
}

fn ask_in(place: &mut Option<Process>, question: &Question<'_>) -> Result<Answer, ApiError> {
    let is_new = place.is_none();
    let no_start = |error| ApiError::internal(format!("cannot start a process for the chat template: {error}"));
    let mut process = place.take().map_or_else(Process::start, Ok).map_err(no_start)?;
    let outcome = process.ask(question);
    settle(place, process, is_new, question, outcome)
}

/// Puts a process that has answered back in its place, or finds out why it has not.
fn settle(
    place: &mut Option<Process>,
    mut process: Process,
    is_new: bool,
    question: &Question<'_>,
    outcome: io::Result<Answer>,
) -> Result<Answer, ApiError> {
    if let Ok(answer) = outcome {
        *place = (question.bytes() <= LARGE_BYTES).then_some(process);
        return Ok(answer);
    }
    let status = process.end();
    match status.and_then(|status| Signal::from_named_raw(status.signal()?)) {
        Some(Signal::PROF) => Ok(Err(Refusal::Excess("time".into()))),
        // What it kept of earlier questions may be to blame, or it was killed while it waited.
        _ if !is_new => ask_in(place, question),
        Some(Signal::ABORT | Signal::SEGV) => Ok(Err(Refusal::Excess("memory".into()))),
        _ => {
            tracing::error!(?status, "a chat template's process ended");
            Err(ApiError::internal("the chat template's process ended"))
        }
    }
}

impl Runners for Sandbox {
    fn ask(&self, question: &Question<'_>) -> Result<Answer, ApiError> {
        ask_in(&mut self.places.take().place, question)
    }

    fn ask_ahead(&self, question: &Question<'_>) -> Option<Asked> {
        let fits = question.0.iter().map(|part| part.len()).sum::<usize>() <= BUFFER_BYTES;
        let mut taken = fits.then(|| self.places.take_free())??;
        let process = taken.place.take()?;
        send(&process.questions, &question.0).ok().map(|()| Asked { process, taken })
    }
}

/// A process that has a question. Its place is empty meanwhile, so no other question can get this one's answer.
pub struct Asked {
    process: Process,
    taken: Taken<Option<Process>>,
}

impl Asked {
    /// Waits a little, without blocking. Returns whether [`Self::answer`] will not block either.
    #[allow(unsafe_code)]
    pub async fn has_answer_soon(&mut self) -> bool {
        let answers = &mut self.process.answers;
        // SAFETY: a borrowed descriptor stays open, and the same, for as long as it is held.
        let is_readable =
            match unsafe { AsyncFd::register_with_interest(answers.get_ref().as_fd(), Interest::READABLE) } {
                Ok(socket) => matches!(tokio::time::timeout(PATIENCE, socket.readable()).await, Ok(Ok(_))),
                Err(_) => false,
            };
        is_readable && answers.fill_buf().is_ok_and(is_whole::<3>)
    }

    /// `question` is the one that it has.
    pub fn answer(mut self, question: &Question<'_>) -> Result<Answer, ApiError> {
        let outcome = self.process.answer();
        settle(&mut self.taken.place, self.process, false, question, outcome)
    }
}
