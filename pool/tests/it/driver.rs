//! The task that runs the machines, without workers or gateways.

use std::sync::Arc;

use rouse_api::ModelSpec;
use rouse_checkpoint::Cache;
use rouse_pool::{Definition, Devices, Pool, Processes};
use tokio::net::UnixStream;
use tokio::sync::watch;

#[tokio::test]
async fn many_models_are_read_with_few_catalogues() {
    let definition = |index| Definition {
        spec: ModelSpec { name: format!("m{index}").parse().unwrap(), ..ModelSpec::default() },
        problem: Some("it has no source".into()),
        ..Definition::default()
    };
    let (folder, (snapshots, mut published)) = (tempfile::tempdir().unwrap(), watch::channel(None));
    let clearing = watch::Sender::default();
    let (arguments, devices) =
        (Arc::new(|_: &[usize], _| Vec::new()), Devices::new(0, 1, Vec::new(), clearing.subscribe()));
    let launcher = Processes { program: "false".into(), arguments, devices, sockets: folder.path().into() };
    let pool = Pool {
        models: watch::channel((0..500).map(definition).collect()).1,
        groups: watch::channel(Vec::new()).1,
        epoch: 0,
        found: Vec::new(),
        launcher: Box::new(launcher),
        cache: Some(Cache { folder: folder.path().into(), max_bytes: 0 }),
        usage_folder: None,
        snapshots,
        clearing,
        announcements: watch::Sender::default(),
    };
    let mut catalogues = 0;
    let all_read = async {
        while published.changed().await.is_ok() {
            catalogues += 1;
            if published.borrow().as_ref().unwrap().catalogue.models.iter().all(|it| it.failure.is_some()) {
                break;
            }
        }
    };
    pool.run(futures::stream::pending::<std::io::Result<UnixStream>>(), all_read).await;
    assert!((1..25).contains(&catalogues), "{catalogues}");
}
