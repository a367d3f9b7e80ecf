"""The real Codex, set up as docs/agents.md says, against a server whose replies are scripted."""

import base64
import itertools
import json
import re
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from codex_cli_bin import bundled_codex_path
from harness import ROOT
from scripted import NS, ScriptedServer, scripted, tool_block

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
CONTEXT = 30_000
PATCH = "*** Begin Patch\n*** Update File: greet.sh\n@@\n-echo helo\n+echo hello there\n*** End Patch\n"
SUMMARISE = "CONTEXT CHECKPOINT COMPACTION"

# With these it talks to nothing but its provider.
UNWANTED_FEATURES = """plugins remote_plugin apps tool_suggest daemon_auto_start daemon_updates in_app_updates
    api_key_model_discovery api_key_cyber_access_programs system_proxy_fallback skill_mcp_dependency_install
    workspace_dependencies unbounded_connection_retries"""
QUIET = [
    "check_for_update_on_startup=false",
    "cli_auth_credentials_store=ephemeral",
    "allow_login_shell=false",
    "analytics.enabled=false",
    "feedback.enabled=false",
    *(f"otel.{name}=none" for name in ("exporter", "metrics_exporter", "trace_exporter")),
    *(f"features.{name}=false" for name in UNWANTED_FEATURES.split()),
    *(f"model_providers.dunlin.{name}_max_retries=0" for name in ("request", "stream")),
]


@dataclass
class Codex:
    server: ScriptedServer
    home: Path
    project: Path
    has_session: bool = False

    def ask(self, prompt, *flags):
        """The events of the session's next turn. It inherits nothing from this machine's environment."""
        settings = [*QUIET, f"model_providers.dunlin.base_url={self.server.url}/v1"]
        command = [bundled_codex_path(), "exec", "--json", "--strict-config", "--skip-git-repo-check"]
        command += ["--sandbox", "workspace-write", *(["resume", "--last"] if self.has_session else [])]
        command += [prompt, *(f"--config={setting}" for setting in settings), *flags]
        environment = dict(PATH="/usr/bin:/bin", HOME=self.home, CODEX_HOME=self.home, DUNLIN_API_KEY="dummy")
        done = subprocess.run(
            command, cwd=self.project, env=environment, input="", capture_output=True, text=True, timeout=120
        )
        assert done.stdout, done.stderr
        self.has_session = True
        return [json.loads(line) for line in done.stdout.splitlines()]

    def answer(self, prompt, *flags):
        *_, message, end = events = self.ask(prompt, *flags)
        assert end["type"] == "turn.completed", events
        return message["item"]["text"]

    def failure(self, prompt, *flags):
        end = self.ask(prompt, *flags)[-1]
        assert end["type"] == "turn.failed", end
        return end["error"]["message"]


@pytest.fixture(scope="module")
def server(m3_tokenizer):
    with scripted(folder=m3_tokenizer, max_model_len=CONTEXT, api_keys=["dummy"], silent_ms=50) as running:
        yield running


@pytest.fixture
def codex(server, tmp_path):
    home, project = tmp_path / "home", tmp_path / "project"
    home.mkdir()
    project.mkdir()
    (home / "config.toml").write_text(re.search(r"```toml\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.S)[1])
    (project / "greet.sh").write_text("echo helo\n")
    return Codex(server, home, project)


def run(command):
    return ("exec_command", {"cmd": command})


def last_results(turn):
    return turn.prompt.rsplit("]~b]tool", 1)[1]


def assert_each_extends_the_last(turns):
    for earlier, later in itertools.pairwise(turns):
        generated = earlier.prompt_ids + earlier.reply_ids
        assert later.prompt_ids[: len(generated)] == generated


# Codex offers its custom tool for patches only to models that it knows.
@pytest.mark.parametrize(
    ("flags", "edit"),
    [([], run(f"apply_patch <<'EOF'\n{PATCH}EOF")), (["--model=gpt-5.5"], ("apply_patch", {"input": PATCH}))],
    ids=["as documented", "custom tool"],
)
def test_it_reads_edits_runs_and_answers(server, codex, flags, edit):
    server.will_say(
        "<mm:think>\nFirst, look. </mm:think>Reading it.\n" + tool_block(run("cat greet.sh"), run("echo $((6 * 7))")),
        "<mm:think>A typo 🪱</mm:think>\n" + tool_block(edit),
        "</mm:think>" + tool_block(run("sh greet.sh")),
        "<mm:think>It works.</mm:think>Fixed.",
        "</mm:think>You are welcome.",
    )
    assert codex.answer("Fix greet.sh.", *flags) == "Fixed."
    assert codex.answer("Thanks.", *flags) == "You are welcome."
    assert (codex.project / "greet.sh").read_text() == "echo hello there\n"
    assert re.search(r"echo helo\n</response>.*\n42\n</response>", last_results(server.turns[1]), re.S)
    assert "\nhello there\n" in last_results(server.turns[3])
    assert_each_extends_the_last(server.turns)


def test_it_runs_a_tool_of_a_namespace(server, codex):
    server.will_say("</mm:think>" + tool_block(("multi_agent_v1__close_agent", {"target": "nobody"})), "</mm:think>No.")
    assert codex.answer("Close it.") == "No."
    assert "invalid agent id nobody" in last_results(server.turns[1])
    assert_each_extends_the_last(server.turns)


def test_it_works_under_a_name_whose_tools_come_as_items(server, codex):
    server.will_say("</mm:think>" + tool_block(("exec", {"input": "text(6 * 7 + '!')"})), "</mm:think>So.")
    assert codex.answer("Multiply.", "--model=gpt-6.2-sol") == "So."
    assert '<tool>{"name": "exec"' in server.turns[0].prompt and "42!" in last_results(server.turns[1])
    assert_each_extends_the_last(server.turns)


def test_it_does_not_run_a_call_that_never_ended(server, codex):
    block = tool_block(("apply_patch", {"input": PATCH}))
    server.will_say("</mm:think>Now." + block[: block.index(f"{NS}</invoke>")])
    assert codex.answer("Fix greet.sh.", "--model=gpt-5.5") == "Now."
    assert (codex.project / "greet.sh").read_text() == "echo helo\n"


def test_it_waits_out_a_prefill_longer_than_its_idle_limit(server, codex):
    server.script = lambda _: time.sleep(3) or "Late."
    assert codex.answer("Hello.", "--config=model_providers.dunlin.stream_idle_timeout_ms=2000") == "Late."


def test_a_screenshot_fails_only_the_turn_that_attaches_it(server, codex):
    (codex.project / "shot.png").write_bytes(base64.b64decode(PIXEL))
    assert "is an image" in codex.failure("See this.", "--image=shot.png")
    server.will_say("</mm:think>" + tool_block(("view_image", {"path": "shot.png"})), "</mm:think>No.", "Still.")
    assert codex.answer("Open it yourself.") == "No."
    assert codex.answer("And now?") == "Still."
    assert "[image omitted]" in last_results(server.turns[1]) and server.turns[2].prompt.count("[image omitted]") == 2
    assert_each_extends_the_last(server.turns)


def test_it_knows_an_overflow_and_trims_its_history_until_a_summary_fits(server, codex):
    server.will_say("</mm:think>" + " word" * 15_000, "The gist.", "Onward.")
    codex.answer("Talk.")
    assert "ran out of room" in codex.failure("More" + " more" * 12_000)
    assert codex.answer("Go on.", f"--config=model_context_window={CONTEXT}") == "Onward."
    _, summary, after = server.turns
    assert SUMMARISE in summary.prompt and "Talk." not in summary.prompt
    assert "The gist." in after.prompt and " word word" not in after.prompt


def test_it_compacts_in_time_when_it_knows_the_window(server, codex):
    server.will_say("</mm:think>" + " word" * 10_000, "The gist.", "Onward.")
    window = "--config=model_context_window=20000"
    codex.answer("Talk.", window)
    assert codex.answer("Go on.", window) == "Onward."
    assert SUMMARISE in server.turns[1].prompt
