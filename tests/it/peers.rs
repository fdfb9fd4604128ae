//! Who may call a worker over a network.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rouse_api::WORKER_PORT;
use rouse_api::peers::{Dialer, IDENTITY_FILES, Identity, Role};
use rouse_api::rpc::worker_client::WorkerClient;
use rouse_api::rpc::{GenerateRequest, Orders, WatchRequest};
use tokio::sync::watch;
use tonic::Code;

use crate::harness::*;

type Authority = CertifiedIssuer<'static, KeyPair>;

fn authority() -> Authority {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

fn files(role: Role, signer: &Authority, trusted: &Authority) -> [String; 3] {
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new([role.host()]).unwrap().signed_by(&key, signer).unwrap();
    [certificate.pem(), key.serialize_pem(), trusted.pem()]
}

#[tokio::test]
async fn only_the_operator_commands_a_worker_and_only_a_gateway_sends_it_requests() {
    let (ours, theirs, home) = (authority(), authority(), tempfile::tempdir().unwrap());
    for (name, content) in IDENTITY_FILES.into_iter().zip(files(Role::Worker, &ours, &ours)) {
        std::fs::write(home.path().join(name), content).unwrap();
    }
    // Its port is fixed, so it gets an address of its own.
    let [.., high, low] = std::process::id().to_be_bytes();
    let (ip, pool) = (format!("127.77.{high}.{low}"), tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap());
    let flags = format!(
        "worker --usable-memory 1GiB --pod-uid a --listen {ip} --operator https://{}",
        pool.local_addr().unwrap()
    );
    let mut command = rouse(home.path(), &Vec::new());
    let _worker = command.args(flags.split(' ')).arg("--peer-certs").arg(home.path()).spawn().unwrap();
    // It listens before it announces itself.
    pool.accept().await.unwrap();

    let call = async |files: Option<[String; 3]>, expected| {
        let identity = files.map(|files| Identity::from_pem(files.each_ref().map(String::as_bytes)).unwrap());
        let dialer = Dialer(identity.map(|it| watch::channel(it).1));
        let mut worker = WorkerClient::new(dialer.channel(&format!("http://{ip}:{WORKER_PORT}"), expected).unwrap());
        let outcomes = [
            worker.place(Orders::default()).await.err(),
            worker.watch(WatchRequest::default()).await.err(),
            worker.generate(GenerateRequest::default()).await.err(),
        ];
        outcomes.map(|refusal| match refusal {
            Some(status) if std::error::Error::source(&status).is_some() => "no connection",
            Some(status) if status.code() == Code::PermissionDenied => "denied",
            _ => "heard",
        })
    };
    let of = |role| Some(files(role, &ours, &ours));
    assert_eq!(call(of(Role::Operator), Role::Worker).await, ["heard", "heard", "denied"]);
    assert_eq!(call(of(Role::Gateway), Role::Worker).await, ["denied", "denied", "heard"]);
    assert_eq!(call(of(Role::Worker), Role::Worker).await, ["denied"; 3]);
    assert_eq!(call(None, Role::Worker).await, ["no connection"; 3]);
    assert_eq!(call(Some(files(Role::Operator, &theirs, &ours)), Role::Worker).await, ["no connection"; 3]);
    // Nor can a worker pass for the operator.
    assert_eq!(call(of(Role::Gateway), Role::Operator).await, ["no connection"; 3]);
}
