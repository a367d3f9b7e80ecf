"""The real server and engine, with a test's function in place of the model."""

import contextlib
import json
import subprocess
import tempfile
import threading
from dataclasses import dataclass, field
from pathlib import Path

import httpx
from harness import DUNLIN, Server

NS = "]<]minimax[>["

# For the byte tokenizer: it shows all that M3's does.
TEMPLATE = """
{%- if tools %}<|start|>tools {{ tools | tojson }}<|end|>{% endif -%}
{%- for message in messages %}<|start|>{{ message.role + ' ' }}
  {%- if message.reasoning_content %}<mm:think>{{ message.reasoning_content }}</mm:think>{% endif -%}
  {{ message.content }}
  {%- for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|end|>
{%- endfor -%}
{%- if add_generation_prompt %}<|start|>assistant {{ {'enabled': '<mm:think>', 'disabled': '</mm:think>'}.get(
  thinking_mode or '', '') }}{% endif -%}
"""


def elements(value):
    if isinstance(value, dict | list):
        members = value.items() if isinstance(value, dict) else [("item", item) for item in value]
        return "".join(f"{NS}<{key}>{elements(member)}{NS}</{key}>" for key, member in members)
    return value if isinstance(value, str) else json.dumps(value)


def tool_block(*calls):
    """M3's markup for calls, each a name and its arguments."""
    invokes = "".join(f'{NS}<invoke name="{name}">{elements(arguments)}{NS}</invoke>\n' for name, arguments in calls)
    return f"{NS}<tool_call>\n{invokes}{NS}</tool_call>"


@dataclass
class Turn:
    prompt: str
    prompt_ids: list[int]
    reply: str
    reply_ids: list[int]  # all that was scripted, and the stop token


@dataclass
class ScriptedServer(Server):
    script: object = None  # from a prompt's text to its reply's. It may sleep, as a long prefill would
    pause: float = 0  # seconds before each token of the replies that start from now on
    turns: list[Turn] = field(default_factory=list)
    failure: BaseException | None = None

    def will_say(self, *replies):
        """Forgets the turns so far. The next requests get these replies, in order."""
        self.turns.clear()
        remaining = iter(replies)
        self.script = lambda _: next(remaining)

    def finish_loading(self):
        """Ends the 503s of a server that was started with `loading`."""
        self.process.stdin.write(b"\n")

    def answer_prompts(self):
        while line := self.process.stdout.readline():
            asked = json.loads(line)
            try:
                reply = self.script(asked["prompt"])
            except BaseException as error:
                self.failure, reply = error, ""
            turn = Turn(asked["prompt"], asked["prompt_ids"], reply, [])
            self.turns.append(turn)
            with contextlib.suppress(BrokenPipeError, ValueError):
                self.process.stdin.write(json.dumps(dict(reply=reply, pause=self.pause)).encode() + b"\n")
                turn.reply_ids = json.loads(self.process.stdout.readline())["reply_ids"]


@contextlib.contextmanager
def scripted(script=None, folder="", max_model_len=1 << 20, api_keys=(), silent_ms=5000, loading=False):
    """`folder` has a tokenizer and a template. Without one, tokens are bytes, and replies are parsed as M3's."""
    settings = dict(
        folder=str(folder), template=TEMPLATE, max_model_len=max_model_len, api_keys=api_keys, silent_ms=silent_ms
    ) | dict(loading=loading)
    with tempfile.NamedTemporaryFile() as log:
        command = [DUNLIN.with_name("scripted_server"), json.dumps(settings)]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
        process.stdin = process.stdin.detach()
        try:
            ready = process.stdout.readline()
            assert ready, Path(log.name).read_text()
            url = f"http://127.0.0.1:{json.loads(ready)['port']}"
            with httpx.Client(base_url=url, timeout=120) as http:
                server = ScriptedServer(url, http, process, Path(log.name), script)
                threading.Thread(target=server.answer_prompts, daemon=True).start()
                yield server
            if server.failure:
                raise AssertionError("the script failed") from server.failure
            assert process.poll() is None, server.log
        finally:
            process.kill()
            process.wait()
