//! `berth-bench-server TTFT_MS GAP_MS` streams completions at exactly those times, on a loopback port that it prints.
//!
//! One thread writes all chunks, since a runtime's timers are only good to a millisecond.

use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

const HEAD: &str = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";
const TOKEN: &str = r#"{"id":"cmpl-1","object":"text_completion","created":1,"model":"m","choices":[{"index":0,"text":" the","finish_reason":null}]}"#;

struct Reply {
    socket: Arc<TcpStream>,
    arrived: Instant,
    tokens_left: u64,
    usage: Value,
}

fn event(data: &str) -> String {
    format!("{:x}\r\ndata: {data}\n\n\r\n", data.len() + 8)
}

fn pace(replies: &Receiver<Reply>, ttft: Duration, gap: Duration) {
    let token = event(TOKEN);
    let last_token = event(&TOKEN.replace("null", r#""length""#));
    // The number keeps apart two replies that are due at the same moment.
    let mut due = BTreeMap::<(Instant, u64), Reply>::new();
    for number in 0.. {
        let next = due.first_key_value().map(|((at, _), _)| at.saturating_duration_since(Instant::now()));
        if let Ok(reply) = replies.recv_timeout(next.unwrap_or(Duration::MAX)) {
            due.insert((reply.arrived + ttft, number), reply);
        } else if let Some(((at, _), mut reply)) = due.pop_first() {
            reply.tokens_left -= 1;
            if reply.tokens_left == 0 {
                let usage = json!({"object": "text_completion", "choices": [], "usage": reply.usage});
                let end = format!("{last_token}{}{}0\r\n\r\n", event(&usage.to_string()), event("[DONE]"));
                let _ = (&*reply.socket).write_all(end.as_bytes());
            } else if (&*reply.socket).write_all(token.as_bytes()).is_ok() {
                due.insert((at + gap, number), reply);
            }
        }
    }
}

fn serve(socket: TcpStream, replies: &Sender<Reply>) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let socket = Arc::new(socket);
    let mut reader = BufReader::new(&*socket);
    while !reader.fill_buf()?.is_empty() {
        let arrived = Instant::now();
        let head: Vec<String> =
            reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        reader.read_exact(&mut body)?;
        if head[0].starts_with("POST /v1/completions") {
            let request: Value = serde_json::from_slice(&body)?;
            let words = request["prompt"].as_str().map_or(0, |text| text.split_whitespace().count());
            let input = request["prompt"].as_array().map_or(words, Vec::len) as u64;
            let output = request["max_tokens"].as_u64().unwrap_or(1).max(1);
            let usage = json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output});
            (&*socket).write_all(HEAD.as_bytes())?;
            let _ = replies.send(Reply { socket: socket.clone(), arrived, tokens_left: output, usage });
        } else {
            let status = if head[0].starts_with("GET") { "200 OK" } else { "404 Not Found" };
            let models = r#"{"data":[{"id":"m"}]}"#;
            write!(&*socket, "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{models}", models.len())?;
        }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let times = Vec::from_iter(std::env::args().filter_map(|word| word.parse().ok()).map(Duration::from_millis));
    let [ttft, gap] = times[..] else { return Err(io::Error::other("usage: berth-bench-server TTFT_MS GAP_MS")) };
    let listener = TcpListener::bind("127.0.0.1:0")?;
    // The usual backlog would drop some of a thousand connections that come at once.
    rustix::net::listen(&listener, 4096)?;
    println!("{}", listener.local_addr()?);
    let (sender, replies) = channel();
    std::thread::spawn(move || pace(&replies, ttft, gap));
    for socket in listener.incoming() {
        let (socket, sender) = (socket?, sender.clone());
        std::thread::spawn(move || serve(socket, &sender));
    }
    Ok(())
}
