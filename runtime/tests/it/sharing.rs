//! Two models on one device, whose memory holds their two plans and no more.

use futures::future::try_join_all;

use super::*;

on_every_back_end!(
    slabs_go_back_when_a_neighbour_wakes_and_no_token_changes,
    a_third_model_waits_until_the_memory_is_free,
    a_request_past_the_floor_asks_for_room_and_holds_up_nobody_while_it_waits,
);

const NEIGHBOUR: u64 = PLACEMENT + 1;
const ALONE: &[(u64, Tier)] = &[(PLACEMENT, Tier::Serving)];
const BOTH: &[(u64, Tier)] = &[(PLACEMENT, Tier::Serving), (NEIGHBOUR, Tier::Serving)];
/// Just past the KV floor.
const LONG: usize = 8200;

async fn alone<B: Tested>(max_context: u32) -> Hosted<B> {
    let hosted = Hosted::<B>::empty("granite", B::usual(), max_context, |plan| 2 * plan.total_bytes()).await;
    hosted.bring(ALONE).await;
    hosted
}

async fn slabs_go_back_when_a_neighbour_wakes_and_no_token_changes<B: Tested>() {
    // The requests must outlast the neighbour's wake, which takes fewer of an emulated GPU's steps.
    let (context, prompt, reply) = if B::IS_EXACT { (1024, 300, 600) } else { (256, 90, 100) };
    let hosted = alone::<B>(context).await;
    let requests =
        || (0..8).map(|index| GenerateRequest { tenant: index.to_string(), ..request(&vec![index; prompt], reply) });
    let undisturbed = try_join_all(requests().map(|request| hosted.generate(request))).await.unwrap();
    hosted.until_usage(|usage| usage.rates.is_some() && usage.requests == 0 && usage.preemptions == 0).await;

    let mut streams = Vec::new();
    for request in requests() {
        let mut stream = Box::pin(hosted.start(request).await.peekable());
        stream.as_mut().peek().await;
        streams.push(stream.try_collect::<Vec<_>>());
    }
    hosted.bring(BOTH).await;
    for ((request, got), want) in requests().zip(try_join_all(streams).await.unwrap()).zip(&undisturbed) {
        hosted.assert_same(&request, &got, want).await;
    }
    let planned = hosted.order.allowance.unwrap().device_bytes;
    hosted.until_usage(|usage| usage.requests == 0 && usage.preemptions > 0 && usage.measured_bytes <= planned).await;
}

async fn a_third_model_waits_until_the_memory_is_free<B: Tested>() {
    let hosted = alone::<B>(64).await;
    hosted.bring(BOTH).await;
    hosted.place(&[BOTH, &[(99, Tier::Serving)]].concat()).await;
    hosted.generate(request(&[1], 60)).await.unwrap();
    let phases: Vec<Phase> = hosted.until_all(|all| all.len() == 3).await.iter().map(Resident::phase).collect();
    assert_eq!(phases, [Phase::Serving, Phase::Serving, Phase::Loading]);
    hosted.bring(&[(PLACEMENT, Tier::Parked), (NEIGHBOUR, Tier::Serving), (99, Tier::Serving)]).await;
}

async fn a_request_past_the_floor_asks_for_room_and_holds_up_nobody_while_it_waits<B: Tested>() {
    let hosted = alone::<B>(9000).await;
    hosted.bring(BOTH).await;
    let impatient = GenerateRequest { max_wait_ms: 3_600_000, waited_ms: 3_599_999, ..request(&[1; LONG], 1) };
    assert_eq!(hosted.generate(impatient).await.unwrap_err().code(), Code::DeadlineExceeded);

    let planned = hosted.order.allowance.unwrap().device_bytes;
    let handed_back = hosted.start(GenerateRequest { placement: NEIGHBOUR, ..request(&[1; LONG], 1) }).await;
    let long = hosted.start(request(&[1; LONG], 2)).await;
    hosted.until_usage(|usage| usage.needed_bytes > planned).await;
    assert_eq!(hosted.generate(request(&[2], 5)).await.unwrap().len(), 5);

    hosted.place(ALONE).await;
    assert_eq!(handed_back.try_collect::<Vec<_>>().await.unwrap_err().code(), Code::Unavailable);
    assert_eq!(long.try_collect::<Vec<_>>().await.unwrap().len(), 2);
}
