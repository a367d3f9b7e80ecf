"""The tokenizer gives what transformers' AutoTokenizer gives."""

import json
import random
import runpy
import unicodedata

import pytest
from harness import ROOT, SHARED
from text_driver import random_text
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN_WORDS

LLAMA_WORDS = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
CODE_POINTS = [chr(c) for c in range(0x110000) if not 0xD800 <= c < 0xE000]


def split_then_bytes(*splits):
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def train(pre_tokenizer, normalizer=None, **model_options):
    tokenizer = Tokenizer(models.BPE(**model_options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.decoder = decoders.ByteLevel()
    rng = random.Random(1)
    trainer = trainers.BpeTrainer(vocab_size=2000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator((random_text(rng) for _ in range(1500)), trainer)
    return tokenizer


def qwen_form():
    tokenizer = train(split_then_bytes(pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated")), normalizers.NFC())
    tokenizer.post_processor = processors.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken("<tool_call>", normalized=False)])
    file = json.loads(tokenizer.to_str())
    # The config repeats the added tokens, and may have more.
    added = {token["id"]: {k: v for k, v in token.items() if k != "id"} for token in file["added_tokens"]}
    added[max(added) + 1] = {"content": "<think>", "special": False, "normalized": False}
    return file, {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "added_tokens_decoder": added}


def llama_form():
    tokenizer = train(split_then_bytes(pre_tokenizers.Split(Regex(LLAMA_WORDS), "isolated")), ignore_merges=True)
    tokenizer.add_special_tokens(["<|begin_of_text|>", "<|eot_id|>"])
    bos = ("<|begin_of_text|>", tokenizer.token_to_id("<|begin_of_text|>"))
    template = processors.TemplateProcessing(single="<|begin_of_text|> $A", special_tokens=[bos])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    file = json.loads(tokenizer.to_str())
    # Merges out of order, and tokens that only ignore_merges can reach.
    merges = [" ".join(pair) for pair in file["model"]["merges"]]
    file["model"]["merges"] = random.Random(2).sample(merges, len(merges) * 3 // 4)
    return file, {"eos_token": "<|eot_id|>", "clean_up_tokenization_spaces": True, "add_bos_token": False}


def unusual_form():
    splits = [
        pre_tokenizers.Split("/", "removed"),
        pre_tokenizers.Digits(individual_digits=False),
        pre_tokenizers.ByteLevel(add_prefix_space=False),
    ]
    tokenizer = train(pre_tokenizers.Sequence(splits), normalizers.Sequence([normalizers.NFC()]))
    tokenizer.add_tokens(
        [
            AddedToken("<l>", lstrip=True, normalized=False),
            AddedToken("<r>", rstrip=True, normalized=False),
            AddedToken("<r>>", lstrip=True, rstrip=True, normalized=False),
            AddedToken("word", single_word=True, normalized=False),
            AddedToken("<e\u0301 >", normalized=True),
            AddedToken("<n>", normalized=True, lstrip=True, single_word=True),
            AddedToken("<é>", normalized=False),
            AddedToken("x", normalized=False, special=True),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="$A x", special_tokens=[("x", 87)])
    tokenizer.enable_truncation(4)
    file = json.loads(tokenizer.to_str())
    # Without ignore_merges, a word in the vocabulary may still be several tokens.
    del file["model"]["merges"][::5]
    return file, {"eos_token": {"__type": "AddedToken", "content": "<new>", "normalized": False}, "bos_token": "!"}


def digits_form():
    stages = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    return json.loads(train(pre_tokenizers.Sequence(stages)).to_str()), {}


def slice_form():
    if not SHARED.is_dir():
        pytest.skip("needs ../shared")
    return runpy.run_path(str(SHARED / "tools/make_slice.py"))["make_tokenizer"](), {"eos_token": "[e~["}


FORMS = {"slice": slice_form, "qwen": qwen_form, "llama": llama_form, "unusual": unusual_form, "digits": digits_form}


@pytest.fixture(scope="module", params=["m3_tokenizer", "small_model", *FORMS])
def model(request, tmp_path_factory):
    if request.param in FORMS:
        folder = tmp_path_factory.mktemp(request.param)
        file, config = FORMS[request.param]()
        (folder / "tokenizer.json").write_text(json.dumps(file))
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "TokenizersBackend"} | config))
    else:
        folder = request.getfixturevalue(request.param)
    return folder, AutoTokenizer.from_pretrained(folder)


def test_sizes_and_eos(text, model):
    folder, oracle = model
    eos = -1 if oracle.eos_token_id is None else oracle.eos_token_id
    assert text("describe", folder=folder) == [oracle.vocab_size, len(oracle), eos]


def test_encodes_random_text(text, model):
    folder, oracle = model
    rng = random.Random(3)
    markers = sorted(oracle.get_added_vocab())
    for _ in range(2000):
        sample, special = random_text(rng, markers), rng.random() < 0.5
        expected = oracle.encode(sample, add_special_tokens=special)
        assert text("encode", folder=folder, text=sample, special=special) == expected, ascii(sample)


def test_encodes_source_code_and_long_runs(text, model):
    folder, oracle = model
    code = "".join(path.read_text() for path in sorted((ROOT / "src/text").glob("*.cc")))
    for sample in [code, *(unit * 3001 + "!" for unit in ["a", "A", " ", "\n", "=", "1", "ab", "中", "\u0301\u0323"])]:
        assert text("encode", folder=folder, text=sample) == oracle.encode(sample, add_special_tokens=False)


def test_decodes_random_ids(text, model):
    folder, oracle = model
    rng = random.Random(4)
    pools = [range(300), range(len(oracle) + 3), [*oracle.get_added_vocab().values(), len(oracle)]]
    for _ in range(1000):
        ids, special = [rng.choice(rng.choice(pools)) for _ in range(rng.randrange(12))], rng.random() < 0.5
        expected = oracle.decode(ids, skip_special_tokens=not special)
        assert text("decode", folder=folder, ids=ids, special=special) == expected, ids


def in_batches(characters, frame, size=512):
    for start in range(0, len(characters), size):
        yield "".join(frame.format(character) for character in characters[start : start + size])


def test_normalises_every_code_point(text):
    """The frames show whether a character changes, reorders, or takes or joins a mark."""
    nfc = normalizers.NFC().normalize_str
    planes_in_use = [c for c in CODE_POINTS if c < "\U00030000" and not "\u3400" <= c < "\ua000"]
    for sample in in_batches(planes_in_use, "{0}\u0307 a\u0345{0}\u0334 {0}{0} \uac00{0}\n"):
        assert text("nfc", text=sample).split("\n") == nfc(sample).split("\n")


def test_composes_every_decomposition(text):
    # The last two are newer than Python's tables may be.
    parts = [unicodedata.normalize("NFD", c) for c in CODE_POINTS] + ["\U00011382\U000113c9", "\U00016d63\U00016d67"]
    sample = " ".join(part for part in parts if len(part) > 1)
    assert text("nfc", text=sample).split(" ") == normalizers.NFC().normalize_str(sample).split(" ")


@pytest.mark.full
@pytest.mark.parametrize("pattern", [r"\p{Lu}", r"\p{Ll}", r"\p{Lt}", r"\p{Lm}", r"\p{Lo}", r"\p{M}", r"\p{N}", r"\s"])
def test_classifies_every_code_point(text, tmp_path, pattern):
    """A tokenizer that drops all but one class shows which characters each engine puts in it."""
    vocab = {symbol: i for i, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    oracle = Tokenizer(models.BPE(vocab, []))
    oracle.pre_tokenizer = split_then_bytes(pre_tokenizers.Split(Regex(pattern + "+"), "removed", invert=True))
    oracle.decoder = decoders.ByteLevel()
    oracle.save(str(tmp_path / "tokenizer.json"))
    sample = "".join(CODE_POINTS)
    ours = oracle.decode(text("encode", folder=tmp_path, text=sample))
    assert ours and set(ours) ^ set(oracle.decode(oracle.encode(sample).ids)) == set()


@pytest.mark.full
def test_encodes_every_code_point(text, model):
    folder, oracle = model
    planes_in_use = [c for c in CODE_POINTS if c < "\U00020000" or "\U000e0000" <= c < "\U000e0200"]
    for sample in in_batches(planes_in_use, "a{0}B  {0}1'{0}\n"):
        assert text("encode", folder=folder, text=sample) == oracle.encode(sample, add_special_tokens=False)
