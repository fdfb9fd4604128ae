//! Streams that are read ahead of their readers.

use std::time::Duration;

use futures::{Stream, StreamExt};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

/// When its reader has left no room for this long, a stream is dropped, with all that it holds.
const READER_TIMEOUT: Duration = Duration::from_secs(60);

/// Reads `stream` in a task, which ends when the result is dropped.
pub fn read_ahead<T: Send + 'static>(
    stream: impl Stream<Item = T> + Send + 'static,
    room: usize,
) -> impl Stream<Item = T> + Unpin + Send {
    // A channel takes room for 32 items at once, and thousands of requests may wait with one. So the items are boxed.
    let (mut task, (sender, mut receiver)) = (JoinSet::new(), mpsc::channel(room));
    task.spawn(async move {
        let mut stream = std::pin::pin!(stream);
        while let Some(item) = stream.next().await
            && sender.send_timeout(Box::new(item), READER_TIMEOUT).await.is_ok()
        {}
    });
    futures::stream::poll_fn(move |context| {
        let _task = &task;
        receiver.poll_recv(context).map(|item| item.map(|item| *item))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slow_reader_gets_all_and_one_that_has_stopped_is_given_up() {
        for (pause, want) in [(59, 5), (61, 1)] {
            let slowly = async |item| (tokio::time::sleep(Duration::from_secs(pause)).await, item);
            let stream = read_ahead(futures::stream::iter(0..5), 1);
            slowly(0).await;
            assert_eq!(stream.then(slowly).count().await, want);
        }
    }
}
