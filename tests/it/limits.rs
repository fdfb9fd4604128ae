//! Both sides of each limit on a request.

use futures::future::join_all;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::*;

fn tool(name: String, parameters: Value) -> Value {
    json!({"function": {"name": name, "parameters": parameters}})
}

#[tokio::test]
async fn a_request_at_a_limit_is_taken_and_one_past_it_is_refused() {
    type Make = fn(usize) -> String;
    fn with_field(name: &str, value: Value) -> String {
        chat(json!({name: value, "max_tokens": 1})).to_string()
    }
    fn with_text(text: String) -> String {
        format!(r#"{{"model":"m","messages":[{{"role":"user"}}],"max_tokens":1,"z":{text}}}"#)
    }
    let cases: [(usize, Make, u16, &str); 9] = [
        (8 << 20, |bytes| with_text(format!("0{}", " ".repeat(bytes - with_text("0".into()).len()))), 413, "bytes"),
        (1_100_000, |values| with_text(format!("[{}0]", "0,".repeat(values - 8))), 413, "JSON values"),
        (127, |depth| with_text("[".repeat(depth - 1) + &"]".repeat(depth - 1)), 400, "recursion limit"),
        (16, |count| with_field("n", count.into()), 400, "from 1 to 16"),
        (16, |count| with_field("stop", json!(vec!["x"; count])), 400, "at most 16"),
        (256, |bytes| with_field("stop", "x".repeat(bytes).into()), 400, "256 bytes"),
        (256, |bytes| with_field("tools", json!([tool("x".repeat(bytes), Value::Null)])), 400, "256 bytes"),
        (20, |count| chat(json!({"logprobs": true, "top_logprobs": count})).to_string(), 400, "0 to 20"),
        (256 << 10, |bytes| with_field("guided_json", json!({"title": "x".repeat(bytes - 12)})), 400, "past the limit"),
    ];
    let server = Server::tiny(&[]).await;
    for (limit, make, status, mention) in cases {
        let response = server.post(CHAT, make(limit)).await;
        assert_eq!(response.status(), 200, "{mention}: {}", response.text().await.unwrap());
        server.refuses(CHAT, make(limit + 1), status, mention).await;
    }

    // These make prompts that would take long to compute.
    let cases: [(usize, Make, &str); 2] = [
        (16_384, |count| with_field("messages", json!(vec![json!({"role": "user", "content": "a"}); count])), "16384"),
        (512, |count| with_field("tools", (0..count).map(|it| tool(format!("t{it}"), Value::Null)).collect()), "512"),
    ];
    for (limit, make, mention) in cases {
        assert_eq!(server.post("/tokenize", make(limit)).await.status(), 200, "{mention}");
        server.refuses("/tokenize", make(limit + 1), 400, mention).await;
    }

    for (bytes, status) in [(60 << 10, "200"), (200 << 10, "431")] {
        let (mut stream, mut reply) = (connect(&server).await, [0; 12]);
        stream.write_all(format!("GET /health HTTP/1.1\r\nx: {}\r\n\r\n", "x".repeat(bytes)).as_bytes()).await.ok();
        stream.read_exact(&mut reply).await.unwrap();
        assert!(reply.ends_with(status.as_bytes()));
    }
    assert!(server.peak_mebibytes() < 500, "{} MiB", server.peak_mebibytes());
}

#[tokio::test]
async fn words_that_never_come_again_leave_little_behind() {
    let (server, mut peaks) = (Server::tiny(&[]).await, Vec::new());
    for round in 0..300 {
        let prompt: String = (0..10).map(|word| format!(" {:0250}", 10 * round + word)).collect();
        server.answer("/tokenize", &json!({"model": "m", "prompt": prompt})).await;
        peaks.push(server.peak_mebibytes());
    }
    // The tokenizer's own cache would keep 8 KiB for each word.
    assert!(peaks[299] - peaks[9] < 12, "{peaks:?}");
}

async fn connect(server: &Server) -> TcpStream {
    TcpStream::connect(&server.url["http://".len()..]).await.unwrap()
}

#[tokio::test]
async fn bodies_that_are_still_arriving_count_against_the_memory_until_their_clients_leave() {
    let server = Server::tiny(&["--queue-memory", "32MiB"]).await;
    let slow = join_all((0..2).map(async |_| {
        let mut stream = connect(&server).await;
        let head = format!("POST {CHAT} HTTP/1.1\r\ncontent-length: {}\r\n\r\n", 8 << 20);
        stream.write_all((head + &" ".repeat(4 << 20)).as_bytes()).await.unwrap();
        stream
    }))
    .await;
    server.until_metric(&format!("rouse_queue_memory_used_bytes {}", 2 * ((12 << 20) + (24 << 10)))).await;
    let large = chat(json!({"z": " ".repeat(2 << 20)}));
    server.refuses(CHAT, &large, 429, "--queue-memory").await;
    server.answer(CHAT, &chat(json!({}))).await;
    drop(slow);
    server.until_metric("rouse_queue_memory_used_bytes 0").await;
    server.answer(CHAT, &large).await;
}
