"""The real Claude Code, against a server whose replies are scripted."""

import base64
import contextlib
import importlib.util
import itertools
import json
import re
import subprocess
import threading
from pathlib import Path

import pytest
from harness import ROOT
from scripted import NS, scripted, tool_block

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
CONTEXT = 40_000


class ClaudeCode:
    def __init__(self, process):
        self.process = process
        self.events = []

    def ask(self, content):
        """The event that ends the turn."""
        print(json.dumps({"type": "user", "message": {"role": "user", "content": content}}), file=self.process.stdin)
        self.process.stdin.flush()
        for line in self.process.stdout:
            self.events.append(event := json.loads(line))
            if event["type"] == "result":
                return event
        raise AssertionError(f"Claude Code ended after {self.events[-3:]}")

    def answer(self, content):
        outcome = self.ask(content)
        assert not outcome["is_error"], outcome
        return outcome["result"]


@pytest.fixture(scope="module")
def server(m3_tokenizer):
    with scripted(folder=m3_tokenizer, max_model_len=CONTEXT, api_keys=["dummy"]) as running:
        yield running


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@contextlib.contextmanager
def claude_code(server, project, tools="Read,Edit,Bash", **settings):
    """It inherits nothing from this machine's environment, and talks only to `server`."""
    package = importlib.util.find_spec("claude_agent_sdk")
    assert package, "needs claude-agent-sdk, of environments/test.yml"
    home = str(project.parent)
    environment = dict(PATH="/usr/bin:/bin", HOME=home, TMPDIR=home, CLAUDE_CONFIG_DIR=f"{home}/config")
    environment |= dict(ANTHROPIC_BASE_URL=server.url, ANTHROPIC_AUTH_TOKEN="dummy", CLAUDE_CODE_MAX_RETRIES="1")
    quiet = [
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
        "DISABLE_TELEMETRY",
        "DISABLE_ERROR_REPORTING",
        "DISABLE_AUTOUPDATER",
    ]
    environment |= dict.fromkeys(quiet, "1") | settings
    command = [Path(package.origin).parent / "_bundled/claude", "--print", "--verbose"]
    command += ["--input-format", "stream-json", "--output-format", "stream-json"]
    command += ["--permission-mode", "dontAsk", "--tools", tools, "--allowedTools", tools]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen(command, cwd=project, env=environment, **pipes) as process:
        watchdog = threading.Timer(120, process.kill)
        watchdog.start()
        try:
            yield ClaudeCode(process)
        finally:
            watchdog.cancel()
            process.kill()


def calls(*made):
    return "</mm:think>" + tool_block(*made)


def assert_each_turn_extends_the_last(turns):
    for earlier, later in itertools.pairwise(turns):
        assert later.prompt.startswith(earlier.prompt + earlier.reply)
        known = earlier.prompt_ids + earlier.reply_ids
        assert later.prompt_ids[: len(known)] == known


@pytest.mark.parametrize("settings", [{}, {"ANTHROPIC_MODEL": "m3"}], ids=["its own model name", "ours"])
def test_it_reads_edits_runs_and_answers(server, project, settings):
    script = project / "answer.sh"
    script.write_text("echo $((6 * 9))\n")
    edit = {"file_path": str(script), "old_string": "9", "new_string": "7"}  # strings, as only the schema says
    server.will_say(
        "<mm:think>First look.\n</mm:think>Reading it.\n\n"
        + tool_block(("Read", {"file_path": str(script), "limit": 5})),
        calls(("Edit", edit)),
        "<mm:think>Now try it.</mm:think>" + tool_block(("Bash", {"command": "sh answer.sh", "description": "Run it"})),
        "</mm:think>It prints 42.",
        "</mm:think>You are welcome.",
    )
    with claude_code(server, project, **settings) as claude:
        assert claude.answer("Fix answer.sh.") == "It prints 42."
        assert claude.answer("Thanks.") == "You are welcome."
    assert script.read_text() == "echo $((6 * 7))\n"
    assert len(server.turns) == 5
    assert "echo $((6 * 9))" in server.turns[1].prompt and "<response>42</response>" in server.turns[3].prompt
    assert_each_turn_extends_the_last(server.turns)


def test_loading_a_deferred_tool_keeps_the_prefix(server, project):
    server.will_say(calls(("ToolSearch", {"query": "select:NotebookEdit"})), "</mm:think>Loaded.")
    with claude_code(server, project, "Read,ToolSearch,NotebookEdit", ENABLE_TOOL_SEARCH="true") as claude:
        assert claude.answer("Get ready for notebooks.") == "Loaded."
    assert ['"cell_id"' in turn.prompt for turn in server.turns] == [False, True]
    assert_each_turn_extends_the_last(server.turns)


def summarising(prompt):
    is_asked = "<summary>" in prompt.rpartition("]~b]user")[2]
    return "</mm:think>" + ("<summary>They counted.</summary>" if is_asked else "Noted.")


def windows_of(outcome):
    return {model: usage["contextWindow"] for model, usage in outcome["modelUsage"].items()}


def test_an_overflow_makes_it_compact(server, project):
    server.script = summarising
    with claude_code(server, project) as claude:
        for _ in range(8):  # a third more than the context holds
            assert claude.answer("1 " * (CONTEXT // 12)) == "Noted."
    assert min(windows_of(claude.events[-1]).values()) > 2 * CONTEXT  # so only the refusal can have told it
    assert "compact_boundary" in [event.get("subtype") for event in claude.events]
    assert "They counted." in server.turns[-1].prompt


def test_the_documented_lines_set_its_context_window_and_that_of_subagents(server, project):
    manual = (ROOT / "docs/agents.md").read_text()
    settings = dict(re.findall(r"^export (ANTHROPIC_\w*MODEL|CLAUDE_CODE_MAX_CONTEXT_TOKENS)=(\S+)", manual, re.M))
    task = {"description": "Greet", "prompt": "Say hello.", "run_in_background": False}
    delegating = calls(*[("Agent", task | {"model": tier}) for tier in ("opus", "sonnet", "haiku")])
    server.will_say(delegating, *["</mm:think>Hello."] * 4)
    with claude_code(server, project, "Agent,Read", **settings) as claude:
        assert windows_of(claude.ask("Delegate.")) == {"m3": 131072}
    assert len(server.turns) == 5


def test_a_screenshot_does_not_fail_later_turns(server, project):
    (project / "shot.png").write_bytes(base64.b64decode(PIXEL))
    pasted = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}}
    replies = ["I cannot see it.", "Nor that.", "Still here."]
    server.will_say(calls(("Read", {"file_path": str(project / "shot.png")})), *replies)
    with claude_code(server, project) as claude:
        assert claude.answer("Look at shot.png.") == replies[0]
        assert "<response>[image omitted]" in server.turns[1].prompt
        assert claude.answer([{"type": "text", "text": "And this?"}, pasted]) == replies[1]
        assert claude.answer("Never mind.") == replies[2]


@pytest.mark.parametrize("ending", ["cut", "dropped"])
def test_it_does_not_run_an_unfinished_call(server, project, ending):
    whole = calls(("Bash", {"command": "touch ran", "description": "1 " * 200}))
    server.will_say(whole if ending == "cut" else whole[: whole.index(f"{NS}</description>")], "</mm:think>Sorry.")
    with claude_code(server, project, CLAUDE_CODE_MAX_OUTPUT_TOKENS="100" if ending == "cut" else "1000") as claude:
        assert claude.answer("Touch it.") == "Sorry."
    assert not (project / "ran").exists()
