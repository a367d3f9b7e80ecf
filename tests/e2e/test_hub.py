"""Downloads from a mock hub on loopback, and once from the real one."""

import fcntl
import hashlib
import json
import os
import subprocess
import sys
from itertools import starmap
from urllib.parse import unquote

import pexpect
import pytest
import safetensors.torch
import torch
from harness import DUNLIN, SMALL_MODEL, dunlin, serve

# By name, so that the package reads its variables now, and not lazily while a test has changed them.
from huggingface_hub import get_cached_repo_tree, scan_cache_dir, snapshot_download
from mock_http import MockServer, refusing_url

MODEL, COMMIT = "owner/tiny", "c0" * 20
FIRST, SECOND = (f"model-0000{i}-of-00002.safetensors" for i in (1, 2))
INDEX = "model.safetensors.index.json"
ARGS = (MODEL, "--skip-tokenizer-init", "--device", "reference", "--kv-cache-memory-bytes", "16M")

# The mock servers' threads do nothing between pexpect's fork and exec.
pytestmark = pytest.mark.filterwarnings("ignore:.*forkpty")


def tiny_llama():
    config = dict(architectures=["LlamaForCausalLM"], model_type="llama", num_hidden_layers=1, vocab_size=256)
    config |= dict(hidden_size=128, intermediate_size=128, num_attention_heads=2, num_key_value_heads=2)
    config |= dict(max_position_embeddings=256, rms_norm_eps=1e-5, rope_theta=1e4, tie_word_embeddings=True)
    parts = [f"self_attn.{p}_proj" for p in "qkvo"] + [f"mlp.{p}_proj" for p in ("gate", "up", "down")]
    norms = ["layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"]
    shapes = {
        FIRST: {"embed_tokens": (256, 128)} | dict.fromkeys(norms, 128),
        SECOND: {f"layers.0.{part}": (128, 128) for part in parts},
    }
    torch.manual_seed(0)
    files, weight_map = {"config.json": json.dumps(config).encode()}, {}
    for shard, shape_of in shapes.items():
        tensors = {f"model.{name}.weight": torch.rand(shape).bfloat16() for name, shape in shape_of.items()}
        files[shard] = safetensors.torch.save(tensors)
        weight_map |= dict.fromkeys(tensors, shard)
    return files | {INDEX: json.dumps({"weight_map": weight_map}).encode()}


NEEDED = tiny_llama()
NEEDLESS = {"README.md": b"hello", "consolidated.safetensors": b"other", "onnx/config.json": b"{}"}


def git_hash(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def etag(name, data):
    return hashlib.sha256(data).hexdigest() if name.endswith(".safetensors") else git_hash(data)


class Storage(MockServer):
    """Where the hub sends large files. It can cut each reply short, or ignore ranges."""

    def __init__(self):
        super().__init__()
        self.blobs, self.cut_after, self.ranges = {}, None, True

    def answer(self, request):
        data = self.blobs[request.path[1:]]
        start = int(request.headers.get("Range", "bytes=0-")[6:-1]) if self.ranges else 0
        request.start(206 if start else 200, {"Content-Length": len(data) - start})
        request.wfile.write(data[start:][: self.cut_after])


class Hub(MockServer):
    def __init__(self, storage):
        super().__init__()
        self.storage, self.files, self.commit = storage, NEEDED | NEEDLESS, COMMIT
        self.listed, self.sent = {}, {}  # by name: changes to its entry, and other content

    def entry(self, name, data):
        entry = dict(type="file", path=name, size=len(data), oid=git_hash(data))
        if name.endswith(".safetensors"):
            entry |= dict(oid=git_hash(b"pointer"), lfs=dict(oid=etag(name, data), size=len(data), pointerSize=7))
        return entry | self.listed.get(name, {})

    def answer(self, request):
        path = unquote(request.path)
        if "/tree/" in path:
            entries = [dict(type="directory", path="onnx", oid=COMMIT), *starmap(self.entry, self.files.items())]
            if "cursor" in path:
                return request.reply(entries[3:])
            return request.reply(entries[:3], headers={"Link": f'<{self.url}{path}&cursor=3>; rel="next"'})
        if path.startswith(f"/api/models/{MODEL}"):
            return request.reply({"id": MODEL, "sha": self.commit})
        name = path.split("/", 5)[-1]
        if name not in self.files:
            return request.reply(status=404)
        data = self.sent.get(name, self.files[name])
        if path.startswith("/moved/"):
            return request.reply(data, headers={"ETag": f'"{etag(name, data)}"', "X-Repo-Commit": self.commit})
        headers = {"X-Repo-Commit": self.commit, "X-Linked-Etag": f'"{etag(name, data)}"', "X-Linked-Size": len(data)}
        if name.endswith(".safetensors"):
            self.storage.blobs[name] = data
            location = f"http://localhost:{self.storage.server_port}/{name}"
            return request.reply(status=302, headers=headers | {"Location": location})
        return request.reply(status=307, headers=headers | {"Location": f"/moved/a/b/c/{name}"})

    def downloads(self):
        return sorted(request.path.split("/")[-1] for request in self.requests if "/resolve/" in request.path)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]:
        monkeypatch.delenv(name)
    with Storage() as storage, Hub(storage) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url + "/")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1500000000")
        hub.cache = tmp_path / "hub/models--owner--tiny"
        yield hub


def start(*args, **env):
    with serve(*ARGS, *args, env=env) as server:
        return server.log


def refusal(*args, **env):
    done = dunlin("serve", *ARGS, *args, "--port", "0", timeout=10, env=os.environ | env)
    assert done.returncode == 1, done.stderr
    return done.stderr


def assert_cached(folder):
    assert {path.name: path.read_bytes() for path in (folder / "snapshots" / COMMIT).iterdir()} == NEEDED
    assert {path.name for path in (folder / "blobs").iterdir()} == {etag(*file) for file in NEEDED.items()}


def leave_partial(hub, data):
    (hub.cache / "blobs").mkdir(parents=True)
    (hub.cache / "blobs" / f"{etag(SECOND, NEEDED[SECOND])}.incomplete").write_bytes(data)


def test_fetches_what_is_needed_once(hub):
    assert "Downloading" in start()
    assert "Downloading" not in start()
    assert hub.downloads() == sorted(NEEDED)
    assert_cached(hub.cache)


def test_huggingface_hub_reads_our_cache(hub):
    start()
    root = hub.cache.parent
    found = snapshot_download(MODEL, cache_dir=root, local_files_only=True, allow_patterns=list(NEEDED))
    assert found == str(hub.cache / "snapshots" / COMMIT)
    assert not scan_cache_dir(root).warnings
    assert {file.path for file in get_cached_repo_tree(MODEL, cache_dir=root)} == set(hub.files)


@pytest.mark.parametrize("has_listing", [True, False])
def test_we_read_its_cache(hub, has_listing):
    code = f"import huggingface_hub; huggingface_hub.snapshot_download('{MODEL}')"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
    if not has_listing:
        (hub.cache / "trees" / f"{COMMIT}.json").unlink()
    hub.requests.clear()
    assert "Offline" in start(HF_HUB_OFFLINE="TRUE")
    assert not hub.requests
    start()
    assert not hub.downloads()


def test_works_without_the_hub_once_cached(hub):
    assert "HF_HUB_OFFLINE" in refusal(HF_HUB_OFFLINE="1")
    start()
    with refusing_url() as url:
        assert "using the cached copy" in start(HF_ENDPOINT=url)
        (hub.cache / "blobs" / etag(SECOND, NEEDED[SECOND])).unlink()
        assert "no whole answer" in refusal(HF_ENDPOINT=url)
    start()
    assert_cached(hub.cache)


def test_follows_a_revision_and_reuses_blobs(hub):
    start()
    hub.commit = "d1" * 20
    start("--revision", "refs/pr/1")
    assert any(request.path.endswith("/revision/refs%2Fpr%2F1") for request in hub.requests)
    assert [(hub.cache / "refs" / name).read_text() for name in ("main", "refs/pr/1")] == [COMMIT, hub.commit]
    assert hub.downloads() == sorted(NEEDED)


def test_checks_the_config_before_the_weights(hub):
    hub.files["config.json"] = b'{"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}'
    assert "gpt2" in refusal().lower()
    assert hub.downloads() == ["config.json"]


def test_checks_the_memory_before_the_weights(hub):
    assert "--kv-cache-memory-bytes asks for" in refusal("--kv-cache-memory-bytes", "900T")
    assert not [name for name in hub.downloads() if name.endswith(".safetensors")]


@pytest.mark.parametrize(
    ("partial", "ranges", "asked"),
    [
        (NEEDED[SECOND][:1000], True, ["bytes=1000-"]),
        (NEEDED[SECOND][:1000], False, ["bytes=1000-"]),
        (NEEDED[SECOND], True, []),
        (b"damaged", True, ["bytes=7-", None]),
        (NEEDED[SECOND] + b"more", True, [None]),
    ],
    ids=["resumed", "no ranges", "whole", "damaged", "too long"],
)
def test_resumes(hub, partial, ranges, asked):
    leave_partial(hub, partial)
    hub.storage.ranges = ranges
    start()
    assert [request.headers["Range"] for request in hub.storage.requests if SECOND in request.path] == asked
    assert_cached(hub.cache)


def test_reconnects_while_it_gets_further(hub):
    hub.storage.cut_after = 50_000
    start()
    assert_cached(hub.cache)


@pytest.mark.parametrize("name", ["config.json", SECOND])
@pytest.mark.parametrize(("end", "message"), [(b"?", "hash"), (b"??", "longer"), (b"", "ends early")])
def test_refuses_other_content(hub, name, end, message):
    hub.sent[name] = NEEDED[name][:-1] + end
    log = refusal()
    assert name in log and message in log
    assert not (hub.cache / "blobs" / etag(name, NEEDED[name])).exists()


def test_checks_free_space_first(hub):
    hub.listed[SECOND] = {"size": 1 << 55}
    assert "HF_HOME" in refusal()
    assert not hub.storage.requests


@pytest.mark.parametrize("source", ["HF_TOKEN", "HF_TOKEN_PATH", "HF_HOME"])
def test_token_goes_to_the_hub_alone(hub, tmp_path, source):
    file = tmp_path / ("token" if source == "HF_HOME" else "elsewhere")
    file.write_bytes(b"\xef\xbb\xbfsecret\r\n\r\n")
    log = start(**{source: {"HF_TOKEN": "secret", "HF_TOKEN_PATH": str(file), "HF_HOME": str(tmp_path)}[source]})
    assert {request.headers["Authorization"] for request in hub.requests} == {"Bearer secret"}
    assert {request.headers["Authorization"] for request in hub.storage.requests} == {None}
    assert "secret" not in log


@pytest.mark.parametrize(
    ("name", "below"), [("HF_HUB_CACHE", "x"), ("XDG_CACHE_HOME", "x/huggingface/hub"), ("HF_HOME", "x/hub")]
)
def test_finds_the_cache(hub, monkeypatch, tmp_path, name, below):
    monkeypatch.delenv("HF_HOME")
    start(HOME=str(tmp_path), **{name: "~/x"})
    assert_cached(tmp_path / below / hub.cache.name)


@pytest.mark.parametrize("field", ["shard", "hash", "commit", "revision"])
def test_no_name_leads_out_of_its_folder(hub, tmp_path, field):
    outside = "../../../outside.safetensors"
    if field == "shard":
        hub.files |= {INDEX: json.dumps({"weight_map": {"a": outside}}).encode(), outside: b"x"}
    hub.listed["config.json"] = {"oid": outside} if field == "hash" else {}
    hub.commit = outside if field == "commit" else COMMIT
    log = refusal("--revision", outside if field == "revision" else "main")
    assert ("no hash" if field == "hash" else outside) in log
    assert not list(tmp_path.rglob("outside*"))


@pytest.mark.parametrize("stage", ["/revision/", "/resolve/"])
@pytest.mark.parametrize(("status", "remedy"), [(401, "HF_TOKEN"), (403, "HF_TOKEN"), (404, "name"), (503, "later")])
def test_explains_a_refusal(hub, stage, status, remedy):
    answer = hub.answer
    hub.answer = lambda request: request.reply(b"no\x1b[2J", status) if stage in request.path else answer(request)
    log = refusal()
    assert all(part in log for part in (MODEL, f"HTTP {status}", remedy, "builtin:m3-mini")) and "\x1b" not in log


def test_gives_up_on_a_silent_hub(hub):
    hub.answer = lambda _: hub.closing.wait()
    assert "timed out" in refusal()


def test_gives_up_on_a_silent_file(hub):
    hub.storage.answer = lambda _: hub.closing.wait()
    assert "HF_HUB_DOWNLOAD_TIMEOUT" in refusal(HF_HUB_DOWNLOAD_TIMEOUT="1")


def test_refuses_bad_settings(hub):
    assert "HF_HUB_ETAG_TIMEOUT" in refusal(HF_HUB_ETAG_TIMEOUT="soon")
    assert "HF_HOME" in refusal(HF_HOME="/dev/null/x")


def test_waits_for_another_download(hub):
    path = hub.cache.parent / ".locks" / hub.cache.name / f"{etag(SECOND, NEEDED[SECOND])}.lock"
    path.parent.mkdir(parents=True)
    lock = path.open("w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    with pexpect.spawn(str(DUNLIN), ["serve", *ARGS, "--port", "0"]) as child:
        child.expect("Waiting for another download")
        assert SECOND not in hub.downloads()
        lock.close()
        child.expect("Ready at")


@pytest.mark.parametrize("disabled", ["0", "1"])
def test_shows_progress_on_a_terminal(hub, disabled):
    answer = hub.storage.answer
    hub.storage.answer = lambda request: hub.closing.wait(0.3) or answer(request)
    env = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": disabled}
    with pexpect.spawn(str(DUNLIN), ["serve", *ARGS, "--port", "0"], env=env) as child:
        child.expect("Ready at")
        assert (b"\x1b[KDownloading: " in child.before) == (disabled == "0")


def test_downloads_the_small_model(small_model, tmp_path):
    with serve(SMALL_MODEL, env={"HF_HUB_CACHE": str(tmp_path)}):
        pass
    [snapshot] = tmp_path.glob("models--*/snapshots/*")
    assert {"config.json", "tokenizer.json", "model.safetensors"} <= {path.name for path in snapshot.iterdir()}
    for path in snapshot.iterdir():
        assert path.read_bytes() == (small_model / path.name).read_bytes()
