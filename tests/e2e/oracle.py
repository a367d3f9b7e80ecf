"""Compares a server's replies with transformers in float32."""

import copy
import functools
import random
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers
from harness import serve
from miniatures import VOCABULARY, write_miniature

STEPS = 16
TOP = 5
EXACT = 1e-3  # the bound on each log-probability of `reference`
ROUNDED = 0.4  # the bound on their mean error where anything is rounded, which can change a block or an expert
# BF16 has four more bits than FP8. On the narrow miniature, dense attention at 4,096 tokens is off by 0.2.
WITHOUT_FP8 = ROUNDED / 8

torch.set_num_threads(1)
transformers.logging.disable_progress_bar()


@dataclass
class Reply:
    prompt: list[int]
    tokens: list[int]
    tops: list[dict[int, float]]  # the likeliest tokens of each step


def random_prompt(length, seed=0):
    """Token 0 is left out, for tests that need a token of their own."""
    return random.Random(f"{length} {seed}").choices(range(1, VOCABULARY), k=length)


class Oracle:
    def __init__(self, model, folder):
        self.model = model
        self.folder = folder
        self.prefill = functools.cache(self._prefill)
        self._greedy = functools.cache(self._decode)

    @torch.no_grad()
    def _feed(self, tokens, cache):
        output = self.model(input_ids=torch.tensor([tokens]), past_key_values=cache, use_cache=True)
        return output.logits[0].log_softmax(-1), output.past_key_values

    def _prefill(self, prompt):
        cache = None
        for start in range(0, len(prompt), 256):
            logprobs, cache = self._feed(prompt[start : start + 256], cache)
        return logprobs[-1:], cache

    def _decode(self, prompt, steps):
        logprobs, cache = copy.deepcopy(self.prefill(prompt))
        reply = Reply(list(prompt), [], [])
        for _ in range(steps):
            values, ids = logprobs[-1].topk(TOP)
            reply.tokens.append(ids[0].item())
            reply.tops.append(dict(zip(ids.tolist(), values.tolist(), strict=True)))
            logprobs, cache = self._feed(reply.tokens[-1:], cache)
        return reply

    def greedy(self, prompt, steps=STEPS):
        return self._greedy(tuple(prompt), steps)

    def mean_error(self, replies):
        """Of the log-probabilities in the replies, with each reply's own tokens fed in."""
        errors = []
        for reply in replies:
            first, cache = copy.deepcopy(self.prefill(tuple(reply.prompt)))
            rows = torch.cat([first, self._feed(reply.tokens[:-1], cache)[0]])
            for row, top in zip(rows, reply.tops, strict=True):
                errors += [abs(row[token].item() - logprob) for token, logprob in top.items()]
        return statistics.mean(errors)


@functools.cache
def scratch():
    return tempfile.TemporaryDirectory()


@functools.cache
def miniature(name, seed=0):
    folder = Path(tempfile.mkdtemp(prefix=name, dir=scratch().name))
    return Oracle(write_miniature(folder, name, seed), folder)


def serve_tokens(folder, *args, device="reference"):
    return serve(folder, "--skip-tokenizer-init", "--device", device, *args)


def greedy_request(prompt, steps=STEPS):
    options = {"ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
    return {"prompt": prompt, "max_tokens": steps, "temperature": 0, "logprobs": TOP} | options


def reply_of(prompt, choice):
    steps = choice["logprobs"]["top_logprobs"]
    tops = [{int(token.removeprefix("token_id:")): logprob for token, logprob in top.items()} for top in steps]
    return Reply(prompt, choice["token_ids"], tops)


def complete(server, prompt, steps=STEPS):
    return reply_of(prompt, server.post("/v1/completions", **greedy_request(prompt, steps))["choices"][0])


def complete_together(server, prompts, steps=STEPS):
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: complete(server, prompt, steps), prompts))


def complete_in_one_request(server, prompts, steps=STEPS):
    """The prompts reach the scheduler together, so that they are sure to share steps."""
    choices = server.post("/v1/completions", **greedy_request(prompts, steps))["choices"]
    return [reply_of(prompt, choice) for prompt, choice in zip(prompts, choices, strict=True)]


def assert_same(replies, expected):
    for reply, wanted in zip(replies, expected, strict=True):
        assert reply.tokens == wanted.tokens, f"after a prompt of {len(wanted.prompt)}"
        for top, wanted_top in zip(reply.tops, wanted.tops, strict=True):
            # By rank, as two tokens within the bound of each other may change places.
            assert sorted(top.values()) == pytest.approx(sorted(wanted_top.values()), abs=EXACT)
            assert all(abs(top[token] - wanted_top[token]) <= EXACT for token in top.keys() & wanted_top.keys())


def mean_error_when_fed(server, expected):
    """Of the expected log-probabilities, with the expected tokens fed in as a prompt."""

    def score(tokens, top):
        body = server.post("/v1/completions", prompt=tokens, max_tokens=1, prompt_logprobs=top)
        return body["choices"][0]["prompt_logprobs"]

    errors = []
    for wanted in expected:
        rows = score(wanted.prompt + wanted.tokens, 20)[len(wanted.prompt) :]
        for step, (row, top) in enumerate(zip(rows, wanted.tops, strict=True)):
            for token, logprob in top.items():
                found = row if str(token) in row else score(wanted.prompt + wanted.tokens[:step] + [token], 1)[-1]
                errors.append(abs(found[str(token)]["logprob"] - logprob))
    return statistics.mean(errors)
