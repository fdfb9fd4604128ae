use std::io::Write;

use rouse_pool::replay::{Selection, Trace, Traffic, pod_per_model, rouse};
use rouse_pool::sim::{Outcome, Profile, Request};

use super::*;

const RATES: &str = "client_id,window_start_s,rate_rps,cv,distribution,shape,scale\n\
                     1,0,2.0,1,Gamma,0.5,9\n1,1200,1.0,1,Weibull,0.7,9\n2,600,0.5,1,Gamma,1,9\n";

fn read(content: impl AsRef<[u8]>) -> Result<Trace, String> {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut trace) = (folder.path().join("t.any"), Trace::default());
    std::fs::write(&path, content).unwrap();
    trace.read(&path).map(|()| trace).map_err(|error| error.to_string())
}

fn all(seconds: u64) -> Selection {
    let span = Duration::ZERO..Duration::from_secs(seconds);
    Selection { span, divide_rates: 1.0, models: None, input_tokens: 7, output_tokens: 3, seed: 1 }
}

fn listed(requests: &[(f64, &str)]) -> Trace {
    let line = |(second, model): &(f64, &str)| {
        format!(r#"{{"timestamp": {}, "model": "{model}", "input_length": 1000, "output_length": 101}}"#, second * 1e3)
    };
    read(requests.iter().map(line).collect::<Vec<_>>().join("\n")).unwrap()
}

/// A request alone takes 0.1 s and then 1 s.
fn profiles(traffic: &Traffic<'_>) -> Vec<Profile> {
    let profile = |index| Profile {
        spec: spec(ModelId(index)),
        allowance: allowance(1),
        prefill_tokens_per_second: 1e4,
        step_seconds: 0.01,
    };
    (0..traffic.clients().count()).map(profile).collect()
}

#[track_caller]
fn near(got: f64, want: f64) {
    assert!((got - want).abs() <= 0.003 * want, "{got} is not {want}");
}

#[test]
fn each_format_is_read_however_it_was_saved() {
    let azure =
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.5000000,10,2\n2023-11-17 00:00:01.0000000,20,4\n";
    let mooncake = "{\"timestamp\": 500, \"input_length\": 10, \"output_length\": 2, \"hash_ids\": [0]}\n\n\
                    {\"timestamp\": 2000, \"input_length\": 20, \"output_length\": 4}\n";
    for text in [azure, mooncake] {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        gzip.write_all(text.as_bytes()).unwrap();
        for content in [text.into(), format!("\u{feff}{}", text.replace('\n', "\r\n")).into(), gzip.finish().unwrap()] {
            let trace = read(content).unwrap();
            let fields = |it: Request| (it.at.as_millis(), it.input_tokens, it.output_tokens);
            assert_eq!(
                Traffic::new(&trace, all(9)).requests().map(fields).collect::<Vec<_>>(),
                [(0, 10, 2), (1500, 20, 4)]
            );
        }
    }
}

#[test]
fn a_bad_trace_is_refused_with_its_place() {
    for (content, mention) in [
        ("a,b\n1,2\n".to_owned(), "format is unknown"),
        (RATES.replace("Weibull", "Normal"), "line 3: `Normal`"),
        (RATES.replace("1200", "1201"), "multiple of 600"),
        (RATES.replace("2.0", "NaN"), "line 2"),
        (RATES.replace("2.0", "fast"), "line: 2"),
        ("{\"timestamp\": 1}".to_owned(), "input_length"),
    ] {
        let error = read(content).err().unwrap();
        assert!(error.contains("t.any") && error.contains(mention), "{error}");
    }
}

#[test]
fn rates_become_requests_in_their_windows() {
    let trace = read(RATES).unwrap();
    let counts = |selection: Selection| {
        let requests: Vec<Request> = Traffic::new(&trace, selection).requests().collect();
        assert!(requests.is_sorted_by_key(|request| request.at));
        let mut counts = BTreeMap::new();
        requests.iter().for_each(|it| *counts.entry((it.model, it.at.as_secs() / 600)).or_insert(0) += 1);
        counts.into_iter().collect::<Vec<_>>()
    };
    assert_eq!(counts(all(1800)), [((0, 0), 1200), ((0, 2), 600), ((1, 1), 300)]);
    let span = Duration::from_secs(1200)..Duration::from_secs(1800);
    assert_eq!(counts(Selection { span: span.clone(), divide_rates: 0.5, ..all(0) }), [((0, 0), 1200)]);
    assert!(matches!(counts(Selection { span, divide_rates: 4.0, ..all(0) })[..], [((0, 0), 120..=180)]));
    let copies = counts(Selection { models: Some(5), ..all(1800) });
    assert_eq!(
        (copies.last().unwrap().0.0, copies.iter().map(|(_, count)| count).sum::<u32>()),
        (4, 3 * 1800 + 2 * 300)
    );
}

#[test]
fn a_small_trace_comes_to_what_is_worked_out_by_hand() {
    // The three find the model remote, parked and cached.
    let trace = listed(&[(0.0, "m"), (100.0, "m"), (1000.0, "m")]);
    let traffic = Traffic::new(&trace, all(2000));
    let (fleet, profiles) = (fleet(1, 1, 1), profiles(&traffic));
    let check = |outcome: Outcome, seconds: f64, cold: u64, waits: [f64; 3]| {
        near(outcome.device_time.as_secs_f64(), seconds);
        assert_eq!((outcome.answered, outcome.cold), (3, cold));
        [0.0, 0.5, 1.0].into_iter().zip(waits).for_each(|(at, wait)| near(outcome.waits.seconds(at), wait));
        near(outcome.latencies.seconds(1.0), waits[2] + 1.1);
    };
    check(rouse(fleet, &profiles, &traffic).unwrap(), 702.2 + 604.1, 3, [0.1, 2.0, 5.0]);
    check(
        pod_per_model(Some(Duration::from_secs(600)), &fleet.speeds, &profiles, &traffic),
        701.1 + 606.1,
        2,
        [0.0, 5.0, 5.0],
    );
    check(pod_per_model(None, &fleet.speeds, &profiles, &traffic), 2000.0, 0, [0.0; 3]);
}

#[test]
fn requests_to_one_model_share_their_steps_and_two_models_do_not() {
    for (second, latency) in [("m", 0.2 + 1.01), ("n", 0.2 + 2.0)] {
        let trace = listed(&[(0.0, "m"), (0.0, second)]);
        let traffic = Traffic::new(&trace, all(10));
        near(rouse(fleet(1, 2, 0), &profiles(&traffic), &traffic).unwrap().latencies.seconds(1.0), 5.0 + latency);
    }
}
