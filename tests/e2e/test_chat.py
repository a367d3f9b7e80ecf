"""`dunlin chat`, on a terminal and in a pipe."""

import os
import re
import subprocess
import unicodedata

import pexpect
import pytest
from harness import DUNLIN, dunlin

MINI = ["builtin:m3-mini", "--threads", "1"]
SUMMARY = r"\[\d+ tokens?[^\n]*first after [^\n]*\]"
UP, LEFT = "\x1b[A", "\x1b[D"


def piped(text, *flags):
    return subprocess.run([DUNLIN, "chat", *MINI, *map(str, flags)], input=text, capture_output=True, timeout=120)


def on_terminal(*args):
    env = os.environ | {"TERM": "xterm", "LC_ALL": "C"}
    terminal = pexpect.spawn(str(DUNLIN), ["chat", *args], env=env, encoding="utf-8", timeout=120)
    terminal.expect_exact("/exit leaves]")
    return terminal


def type_keys(terminal, keys):
    terminal.expect_exact("> ")
    terminal.waitnoecho()
    terminal.send(keys)


def leave(terminal):
    type_keys(terminal, "\x04")
    terminal.expect(pexpect.EOF)
    terminal.close()
    assert terminal.exitstatus == 0


def test_each_piped_line_is_a_turn_however_the_file_was_saved():
    clean = piped(b"one\ntwo\n", "--max-tokens", 8)
    assert clean.returncode == 0 and len(re.findall(SUMMARY, clean.stderr.decode())) == 2
    assert b"tokens/s" in clean.stderr and b"tokens/s" not in clean.stdout
    assert piped(b"\xef\xbb\xbfone\r\n\r\ntwo", "--max-tokens", 8).stdout == clean.stdout


def test_earlier_turns_and_the_system_prompt_count_until_new():
    greedy = ["--temperature", 0, "--max-tokens", 30]
    alone = piped(b"two\n", *greedy).stdout
    assert not piped(b"one\ntwo\n", *greedy).stdout.endswith(alone)
    assert piped(b"one\n/new\ntwo\n/exit\nthree\n", *greedy).stdout.endswith(alone)
    assert piped(b"two\n", *greedy, "--system-prompt", "Be brief").stdout != alone


def test_control_characters_do_not_reach_the_terminal():
    noise = piped(b"a\n/new\n" * 6, "--temperature", 1000, "--max-tokens", 150).stdout.decode()
    assert len(noise) > 200
    assert {character for character in noise if unicodedata.category(character) == "Cc"} <= {"\n", "\t"}


def test_a_full_context_forgets_the_oldest_turns():
    result = piped(b"hello there\n" * 6, "--max-model-len", 160, "--max-tokens", 10)
    assert result.returncode == 0 and len(re.findall(SUMMARY, result.stderr.decode())) == 6
    assert b"forgot the oldest 2 messages" in result.stderr


@pytest.mark.parametrize(("line", "said"), [(b"a" * 200, b"maximum context length"), (b"\xff", b"UTF-8")])
def test_a_line_that_cannot_be_answered_does_not_end_the_chat(line, said):
    result = piped(line + b"\nhello\n", "--max-model-len", 160, "--max-tokens", 4)
    assert result.returncode == 1 and said in result.stderr and len(re.findall(SUMMARY, result.stderr.decode())) == 1


def test_editing_and_history_on_a_terminal():
    greedy = ["--temperature", "0", "--max-tokens", "12"]
    expected = dunlin("chat", *MINI, *greedy, input="héllo\n").stdout.replace("\n", "\r\n")
    terminal = on_terminal(*MINI, *greedy)
    for keys in ("junk\x03", f"hllo{LEFT * 3}é\r", "/new\r", f"{UP * 2}\r"):
        type_keys(terminal, keys)
        if keys.endswith("\r") and keys != "/new\r":
            terminal.expect(SUMMARY)
            assert terminal.before.endswith(expected)
    leave(terminal)


@pytest.mark.usefixtures("small_model")
def test_ctrl_c_stops_a_reply_and_the_chat_goes_on():
    terminal = on_terminal("--temperature", "0")
    type_keys(terminal, "Write a very long story about a bird, in twenty chapters.\r")
    terminal.expect(r"chapters\.\s+(\w+\W+){3}")
    terminal.sendintr()
    terminal.expect_exact("; stopped]")
    type_keys(terminal, "/new\r")
    type_keys(terminal, "What is the capital of France?\r")
    terminal.expect(SUMMARY)
    assert "Paris" in terminal.before
    leave(terminal)
