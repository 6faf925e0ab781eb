//! Connections, and the limits that keep slow or many clients from costing much. Each carries one request.

use std::convert::Infallible;
use std::io::{Read, Write};
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, Semaphore};

use super::routes::Routes;

const MOST_CONNECTIONS: usize = 64;
const MOST_HEADER_BYTES: usize = 16 << 10;
/// For a client to send its request, and to read the answer.
const REQUEST_TIME: Duration = Duration::from_secs(5);
const ANSWER_TIME: Duration = Duration::from_secs(20);

pub async fn accept(listener: TcpListener, routes: Arc<Routes>) {
    let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    loop {
        match (listener.accept().await, places.clone().try_acquire_owned()) {
            (Ok((stream, _)), Ok(place)) => {
                let routes = routes.clone();
                tokio::spawn(async move {
                    converse(stream, &routes).await;
                    drop(place);
                });
            }
            (Ok((stream, _)), Err(_)) => refuse(stream),
            // Most likely there is no descriptor to spare, and trying again at once would spin.
            (Err(_), _) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

/// Answers without waiting for anything. A client that has left needs no answer.
fn refuse(stream: TcpStream) {
    let Ok(mut stream) = stream.into_std() else { return };
    let reason = format!("the limit of {MOST_CONNECTIONS} connections is reached; try again\n");
    let head = "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\ncontent-length";
    let _ = stream.write_all(format!("{head}: {}\r\n\r\n{reason}", reason.len()).as_bytes());
    // Closing with the request unread would reset the connection.
    let _ = stream.read(&mut [0; 4096]);
}

async fn converse(stream: TcpStream, routes: &Routes) {
    let answered = &Notify::new();
    let service = service_fn(|request: hyper::Request<_>| async move {
        let response = routes.answer(request.into_parts().0).await;
        answered.notify_one();
        Ok::<_, Infallible>(response)
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIME)
        .max_buf_size(MOST_HEADER_BYTES)
        .keep_alive(false)
        .serve_connection(TokioIo::new(stream), service);
    let overdue = async {
        answered.notified().await;
        tokio::time::sleep(ANSWER_TIME).await;
    };
    tokio::select! {
        _ = connection => {}
        () = overdue => {}
    }
}
