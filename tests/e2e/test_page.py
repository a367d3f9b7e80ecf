"""The chat page, in a real browser."""

import json
import random
import re
import threading
import time

import httpx
import pytest
from browser import firefox
from harness import serve
from mock_http import MockServer
from scripted import scripted, tool_block
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

SLOW = 0.01  # seconds a token, with which ENDLESS outlasts any wait
ENDLESS = "and on " * 3000


def until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


class Page:
    def __init__(self, driver, url):
        self.driver = driver
        self.run = driver.execute_script
        driver.get(url)

    def __getitem__(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        """Whether they are shown or not."""
        return self.run("return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector)

    def text(self, selector):
        return "".join(self.texts(selector))

    def resize(self, width):
        viewport = {"width": width, "height": 700}
        self.driver.browsing_context.set_viewport(context=self.driver.current_window_handle, viewport=viewport)

    def press(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()

    def set(self, **settings):
        if not self["#settings"].is_displayed():
            self["#show-settings"].click()
        for name, value in settings.items():
            field = self["#" + name.replace("_", "-")]
            if field.tag_name == "select":
                Select(field).select_by_visible_text(value)
            else:
                field.clear()
                field.send_keys(value)

    def send(self, text):
        self["#message"].send_keys(text, Keys.ENTER)

    def wait(self):
        until(self["#send"].is_displayed)

    def say(self, text):
        self.send(text)
        self.wait()

    @property
    def draft(self):
        return self["#message"].get_property("value")


@pytest.fixture(scope="module")
def driver():
    with firefox() as driver:
        yield driver


@pytest.fixture
def page(driver, server):
    server.pause = 0
    page = Page(driver, server.url)
    page.resize(1100)
    yield page
    driver.get("about:blank")


def metric(server, name, label=""):
    return float(re.search(rf"^vllm:{name}{{.*{label}.*}} (\S+)$", server.http.get("/metrics").text, re.M)[1])


def test_is_served_without_a_key_or_a_model():
    with scripted(api_keys=["secret"], loading=True) as server:
        response = server.http.get("/")
        assert response.headers["content-type"] == "text/html; charset=utf-8"
        policy = response.headers["content-security-policy"]
        assert policy.startswith("default-src 'none';")
        assert {word for rule in policy.split(";") for word in rule.split()[1:]} == {"'none'", "'self'", "'script'"}
        assert server.http.get("/page/main.js").status_code == 200
        assert server.http.head("/").status_code == 200
        assert server.http.post("/").status_code == 405
        assert server.http.get("/page/other.js").status_code == 401


def test_streams_and_folds_reasoning(page, server):
    server.will_say("<mm:think> Let me\n\nthink. </mm:think>\n Grüße, 世界 🐦 ", "Again")
    page.say("Hello")
    assert page.texts(".user") == ["Hello"] and page.draft == ""
    assert page.text(".content") == "\n Grüße, 世界 🐦 "
    assert not page[".reasoning"].is_displayed()
    page["summary"].send_keys(Keys.ENTER)
    assert page[".reasoning"].is_displayed() and page.text(".reasoning") == " Let me\n\nthink. "

    page.say("More")
    first, second = server.turns
    assert second.prompt.startswith(first.prompt + first.reply + "<|end|><|start|>user More")


def test_shows_live_figures_and_stop_frees_the_request(page, server):
    server.will_say(ENDLESS, "Fine")
    server.pause = SLOW
    aborted = metric(server, "request_success_total", "abort")
    page.send("Go")
    rate = until(lambda: re.search(r"([\d.]+)\stokens/s", page.text(".figures")))
    assert float(rate[1]) > 0
    assert re.match(r"first\stoken\s\d+\.\d\d\ss", page.text(".figures"))
    until(lambda: re.fullmatch(r"KV cache \d+\.\d% used · 1 running · 0 waiting", page["#load"].text))
    assert page["#model"].text == "scripted · context 1,048,576"

    page["#stop"].click()
    page.wait()
    until(lambda: metric(server, "request_success_total", "abort") == aborted + 1)
    until(lambda: metric(server, "num_requests_running") == metric(server, "kv_cache_usage_perc") == 0)
    kept = page.text(".content")
    assert kept and ENDLESS.startswith(kept) and page.text(".note") == "Stopped." and page.text("#error") == ""
    counts = f"{len(kept):,} tokens · {len(server.turns[0].prompt_ids)} prompt tokens, 0 cached"
    assert page.text(".figures").replace("\xa0", " ").endswith(counts)

    page.press("Next", Keys.ENTER)
    page.wait()
    assert f"assistant {kept}<|end|>" in server.turns[1].prompt


def test_stop_before_the_first_token_gives_the_message_back(page, server):
    asked, release = threading.Event(), threading.Event()
    server.script = lambda _: (asked.set(), release.wait(60), "Late")[-1]
    page.send("First")
    assert asked.wait(60)
    page.press("Second", Keys.ENTER, Keys.ESCAPE)
    page.wait()
    release.set()
    assert page.draft == "First\nSecond" and page.texts("article") == []
    until(lambda: server.turns and server.turns[-1].reply == "Late")


def test_new_chat_ends_the_reply_and_forgets(page, server):
    server.will_say(ENDLESS, "Hi")
    server.pause = SLOW
    page.send("Old")
    until(lambda: page.text(".content"))
    page["#new-chat"].click()
    until(lambda: metric(server, "num_requests_running") == 0)
    page.say("New")
    assert page.texts(".user, .content") == ["New", "Hi"]
    assert server.turns[1].prompt == "<|start|>user New<|end|><|start|>assistant "


def test_calls_go_back_with_their_results(page, server):
    calls = [("f", {"b": "x\ny", "1": 2**53 + 1}), ("g", {})]
    tool = '{"name": "f", "parameters": {"properties": {"b": {"type": "string"}, "1": {"type": "integer"}}}}'
    server.will_say("<mm:think>Ask</mm:think>Asking" + tool_block(*calls), "Done")
    page.set(tools=f'[{{"type": "function", "function": {tool}}}]')
    page.say("Call")
    assert json.dumps(json.loads(tool)["parameters"]) in server.turns[0].prompt
    assert list(zip(page.texts(".name"), map(json.loads, page.texts(".arguments")), strict=True)) == calls
    assert page["#send"].text == "Send results"

    page.press("one", Keys.ENTER, "two", Keys.ENTER)
    page.wait()
    rendered = "".join(json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
    results = "<|start|>tool one<|end|><|start|>tool two<|end|><|start|>assistant "
    assert server.turns[1].prompt.endswith(f"<mm:think>Ask</mm:think>Asking{rendered}<|end|>{results}")
    assert page.texts(".user") == ["Call"] and page.texts(".content")[1] == "Done"
    assert page[".result"].get_property("readOnly") and page["#send"].text == "Send"


def test_arguments_stream_and_a_cut_call_is_not_sent_back(page, server):
    server.will_say(tool_block(("whole", {}), ("partial", {"text": ENDLESS})), "Done")
    server.pause = SLOW / 2
    page.set()
    page["#example-tool"].click()
    page.send("Call")
    until(lambda: "and on and on" in page.text(".arguments"))
    page.press(Keys.ESCAPE)
    page.wait()
    assert page.texts(".cut .name") == ["partial"] and "cut short" in page[".cut .note"].text
    assert not page[".cut .result"].is_displayed()

    page[".result"].send_keys("result")
    page.say("Go on")
    prompt = server.turns[1].prompt
    assert "get_weather" in prompt and "whole" in prompt and "partial" not in prompt
    assert prompt.endswith("<|start|>tool result<|end|><|start|>user Go on<|end|><|start|>assistant ")


def test_markup_stays_text(page, server):
    markup = '<script>window.ran=1</script><img src=x onerror="window.ran=1"><a href="javascript:ran=1">&amp;</a>'
    name = "<svg onload=window.ran=1"
    server.will_say(f"<mm:think>{markup}</mm:think>{markup}" + tool_block((name, {"text": markup})))
    page.say(markup)
    assert page.texts(".user, .reasoning, .content") == [markup] * 3
    assert page.text(".name") == name and json.loads(page.text(".arguments")) == {"text": markup}
    assert page.texts("body :is(script, img, a, svg)") == [] and page.run("return window.ran") is None


def test_the_policy_blocks_markup_and_other_servers(page):
    with MockServer() as other:
        other.answer = lambda request: request.reply(headers={"Access-Control-Allow-Origin": "*"})
        assert page.run("return fetch(arguments[0]).then(() => 'sent', () => 'blocked')", other.url) == "blocked"
        assert other.requests == []
    assert page.run("try { document.body.innerHTML = '<b>' } catch (error) { return error.name }") == "TypeError"


def test_settings_reach_the_prompt(page, server):
    server.will_say("Thought</mm:think>Answer", "Too long")
    page.set(system="Be brief", thinking="On")
    page.say("Hi")
    assert (
        server.turns[0].prompt == "<|start|>system Be brief<|end|><|start|>user Hi<|end|><|start|>assistant <mm:think>"
    )
    assert page.texts(".reasoning, .content") == ["Thought", "Answer"]

    page.set(thinking="Off", max_tokens="3")
    page.say("Hi")
    assert server.turns[1].prompt.endswith("assistant </mm:think>")
    assert page.texts(".content")[1] == "Too" and "limit" in page.texts(".note")[1]


@pytest.mark.parametrize(
    ("setting", "value", "words"),
    [
        ("tools", "[{", "Tools: JSON"),
        ("max_tokens", "1.5", "Maximum tokens: "),
        ("temperature", "1e", "Temperature: "),
        ("temperature", "5000", "`temperature`"),
        ("tools", '[{"type": "<b>x</b>"}]', "`tools[0].type`"),
    ],
)
def test_an_error_is_shown_and_loses_no_text(page, server, setting, value, words):
    server.will_say("Fine")
    page.set(**{setting: value})
    page.say("Keep me")
    assert words in page["#error"].text
    assert page.draft == "Keep me" and page.texts("article") == []

    page.set(**{setting: ""})
    page.say("")
    assert page.texts(".user, .content") == ["Keep me", "Fine"] and page.text("#error") == ""
    assert server.turns[0].prompt.count("Keep me") == 1


def test_results_outlast_an_error(page, server):
    server.will_say(tool_block(("f", {})), "Done")
    page.say("Call")
    page.set(temperature="5000")
    page[".result"].send_keys("kept", Keys.ENTER)
    until(lambda: page["#error"].text)
    page.set(temperature="")
    page[".result"].send_keys(" too", Keys.ENTER)
    page.wait()
    assert server.turns[1].prompt.count("<|start|>tool kept too<|end|>") == 1


def test_a_lost_server_is_reported(driver):
    with scripted(lambda _: ENDLESS) as server:
        server.pause = SLOW
        page = Page(driver, server.url)
        page.send("Go")
        until(lambda: page.text(".content"))
    page.wait()
    assert "connection was lost" in page["#error"].text and page.text(".content")
    page.say("Anyone?")
    assert page["#error"].text == "Cannot reach the server." and page.draft == "Anyone?"


def test_asks_for_the_key_and_waits_for_the_model(driver):
    with scripted(lambda _: "Ready", api_keys=["sécret"], loading=True) as server:
        page = Page(driver, server.url)
        until(lambda: "needs an API key" in page["#key-form"].text)
        page.send("Early")
        page["#key"].send_keys("wrong", Keys.ENTER)
        until(lambda: "refused" in page["#key-form"].text)
        page.press("sécret", Keys.ENTER)
        until(lambda: "still loading" in page["#status"].text)
        server.finish_loading()
        page.wait()
        assert page.texts(".user, .content") == ["Early", "Ready"]
        assert page.text("#status, #error") == "" and not page["#key-form"].is_displayed()


def test_works_under_a_prefix(driver, server):
    def forward(request):
        answer = httpx.request(request.command, server.url + request.path.removeprefix("/llm"), json=request.body)
        request.reply(answer.content, answer.status_code, {"Content-Type": answer.headers["content-type"]})

    server.will_say("Through")
    with MockServer() as proxy:
        proxy.answer = forward
        page = Page(driver, proxy.url + "/llm/")
        page.say("Hi")
        until(lambda: "KV cache" in page["#load"].text)
        assert page.text(".content") == "Through"
        assert all(request.path.startswith("/llm/") for request in proxy.requests)


def test_enter_sends_only_outside_a_composition(page, server):
    server.will_say("Fine")
    page.press(Keys.ENTER, "a")
    ActionChains(page.driver).key_down(Keys.SHIFT).send_keys(Keys.ENTER).key_up(Keys.SHIFT).send_keys("b").perform()
    # WebDriver cannot drive an input method, so these are the events that one sends.
    for marks in ({"isComposing": True}, {"keyCode": 229}):
        event = {"key": "Enter", "bubbles": True} | marks
        page.run("document.activeElement.dispatchEvent(new KeyboardEvent('keydown', arguments[0]))", event)
    assert page.draft == "a\nb" and page.texts("article") == []
    page.say("")
    assert page.texts(".user") == ["a\nb"]


def test_a_long_reply_is_laid_out_in_bounded_pieces(page, server):
    rng = random.Random(1)
    alphabets = ["ab🐦", "abc🐦 ", "abcdef \n"]
    reply = "".join("".join(rng.choices(alphabet, k=10_000)) for alphabet in alphabets)
    server.will_say(reply)
    page.say("Go")
    pieces = page.texts(".content > span")
    assert "".join(pieces) == reply and max(map(len, pieces)) <= 9000 and len(pieces) < 20
    select = "getSelection().selectAllChildren(arguments[0]); return getSelection().toString()"
    assert page.run(select, page[".content"]) == reply


def test_follows_a_reply_until_the_reader_scrolls_up(page, server):
    def scroller(name):
        return page["main"].get_property(name)

    server.will_say("x\n" * 10_000)
    server.pause = SLOW / 2
    page.send("Go")
    until(lambda: scroller("scrollTop") > 300)
    page.run("document.querySelector('main').scrollTop = 10")
    height = scroller("scrollHeight")
    until(lambda: scroller("scrollHeight") > height + 300)
    assert scroller("scrollTop") == 10


def test_fits_a_phone_and_names_its_controls(page, server):
    server.will_say("w" * 300 + tool_block(("n" * 100, {"text": "w" * 300})))
    page.resize(360)
    page.set(system="Hi")
    controls = page.driver.find_elements(By.CSS_SELECTOR, "button, input, select, textarea")
    assert all(control.accessible_name for control in controls if control.is_displayed())
    page.say("w" * 100)
    assert page["main"].is_displayed() and page[".result"].accessible_name == "Result of " + "n" * 100
    for selector in ("html", "main"):
        assert page[selector].get_property("scrollWidth") == page[selector].get_property("clientWidth") <= 360


def test_a_real_model_answers_as_it_does_through_the_api(driver):
    with serve("builtin:m3-mini") as server:
        messages = [{"role": "user", "content": "Hello"}]
        answer = server.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=40)
        page = Page(driver, server.url)
        page.set(temperature="0", max_tokens="40")
        page.say("Hello")
        assert page.text(".content") == answer["choices"][0]["message"]["content"] != ""
