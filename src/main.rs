//! The `rouse` command line. It only wires the crates together.

/// As `println!`, except that a reader which has gone, such as `head`, is no reason to panic.
macro_rules! say {
    ($($argument:tt)*) => {
        if let Err(error) = std::io::Write::write_all(&mut std::io::stdout(), (format!($($argument)*) + "\n").as_bytes())
            && error.kind() != std::io::ErrorKind::BrokenPipe
        {
            eprintln!("error: cannot write the output: {error}");
            std::process::exit(1);
        }
    };
}

mod admin;
mod bench;
mod cache;
mod children;
mod command;
mod device;
mod doctor;
mod follow;
mod gateway;
mod gpu;
mod keys;
mod logs;
mod memory;
mod models;
mod named_source;
mod operator;
mod plan;
mod prompt;
mod ps;
mod push;
mod replay;
mod serve;
mod signals;
mod table;
mod units;
mod usage;
mod wake;
mod worker;

use std::process::ExitCode;

use rouse_gateway::{TEMPLATES_COMMAND, THREAD_STACK_BYTES, run_templates};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Builder;

use command::{Command, Rouse};

fn main() -> ExitCode {
    if std::env::args_os().skip(1).eq([TEMPLATES_COMMAND]) {
        return run_templates().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let mut rouse = Rouse::read();
    let command = &rouse.command;
    if matches!(command, Command::Worker(_) | Command::Operator(_)) {
        rouse_runtime::limit_arenas();
    } else if matches!(command, Command::Replay(_)) {
        rouse_runtime::prefer_huge_pages();
    }
    rouse
        .logs
        .settle(matches!(command, Command::Serve(_) | Command::Gateway(_) | Command::Operator(_) | Command::Worker(_)));
    // The doctor's models come and go in the middle of its report.
    rouse.logs.start(if matches!(command, Command::Doctor(_)) { "error,rouse=warn" } else { "error,rouse=info" });
    let logs_json = rouse.logs.is_json();

    // Every waiting request holds a connection, and the usual soft limit is only 1,024.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).ok();

    let runtime = Builder::new_multi_thread().enable_all().thread_stack_size(THREAD_STACK_BYTES).build();
    let outcome = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(rouse.run());
        // A grammar that is compiling cannot be cancelled, and must not delay the exit.
        runtime.shutdown_background();
        outcome
    });
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if logs_json && tracing::event_enabled!(tracing::Level::ERROR) {
        tracing::error!("{error:#}");
    } else {
        eprintln!("error: {error:#}");
    }
    ExitCode::FAILURE
}
