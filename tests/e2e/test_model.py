"""The real model's tokens: right, independent of batching, and cached."""

import random
from concurrent.futures import ThreadPoolExecutor

from conftest import serve
from support import REFERENCE

BY_ID = {"return_tokens_as_token_ids": True}


def complete(server, prompt, **fields):
    """The ids and log probabilities of the tokens that follow."""
    extra = BY_ID | {"ignore_eos": True}
    reply = server.client.completions.create(model="granite", prompt=prompt, logprobs=0, extra_body=extra, **fields)
    logprobs = reply.choices[0].logprobs
    return [int(token.removeprefix("token_id:")) for token in logprobs.tokens], logprobs.token_logprobs


def test_the_next_token_agrees_with_transformers(server):
    def agrees(case, position):
        [token], _ = complete(server, case["tokens"][: position + 1], max_tokens=1, temperature=0)
        return token == case["likeliest"][position]

    outcomes = [agrees(case, position) for case in REFERENCE["cases"] for position in range(len(case["tokens"]))]
    print(f"figure: {sum(outcomes)} of {len(outcomes)} teacher-forced positions agree")
    assert len(outcomes) >= 500 and sum(outcomes) >= 0.98 * len(outcomes)


def test_a_chat_prompt_has_the_tokens_that_transformers_gives_it(server):
    for case in REFERENCE["cases"]:
        prompt = case["tokens"][: case["prompt_length"]]
        reply = server.client.chat.completions.create(
            model="granite", max_tokens=1, temperature=0, logprobs=True, **case["request"]
        )
        # Any other prompt would change the last bits.
        _, [logprob] = complete(server, prompt, max_tokens=1, temperature=0)
        assert (reply.usage.prompt_tokens, reply.choices[0].logprobs.content[0].logprob) == (len(prompt), logprob)


def test_requests_sent_together_get_the_tokens_they_get_alone(server, tmp_path):
    text = [token for case in REFERENCE["cases"] for token in case["tokens"]]

    def send(to, index):
        return complete(to, text[index * 31 :][: 10 + 3 * index], max_tokens=40, temperature=index % 2, seed=index)

    def together(to):
        with ThreadPoolExecutor(16) as threads:
            return list(threads.map(lambda index: send(to, index), range(16)))

    alone = [send(server, index) for index in range(16)]
    with serve(tmp_path) as fresh:
        assert together(fresh) == alone
    # This leaves KV for about 400 tokens, where the requests need 1,160.
    with serve(tmp_path, "--max-context", "128", "--memory", "735MiB") as cramped:
        assert together(cramped) == alone
        preemptions = cramped.metric("rouse_preemptions_total")
        print(f"figure: {preemptions:.0f} preemptions")
        assert preemptions > 0


def test_a_repeated_prompt_is_cached(server):
    prompt = random.Random(5).choices(range(1000, 50_000), k=1000)
    replies = [server.client.completions.create(model="granite", prompt=prompt, max_tokens=1) for _ in range(2)]
    first, second = (reply.usage.prompt_tokens_details.cached_tokens for reply in replies)
    print(f"figure: {second} of 1000 tokens cached")
    assert first == 0 and second >= 950
