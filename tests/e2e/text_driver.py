"""Calls the text library through tests/text/driver.cc, and makes inputs for comparing it with transformers."""

import contextlib
import json
import random
import subprocess

from harness import DUNLIN


class RefusedError(Exception):
    pass


@contextlib.contextmanager
def text_driver():
    program = DUNLIN.parent / "text_driver"
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def call(name, **arguments):
            process.stdin.write(json.dumps({"call": name, **arguments}, default=str).encode() + b"\n")
            process.stdin.flush()
            reply = json.loads(process.stdout.readline())
            if "error" in reply:
                raise RefusedError(reply["error"])
            return reply["result"]

        yield call


WORDS = "the The THE quick iPhone HTTPServer don't DON'T we'Re I'\u017f x 7 42 12345 3.14 // -> !!! ... {} \" \\ _ é ß"
FRAGMENTS = [
    *WORDS.split(),
    *[" ", " ", " ", "  ", "\t", "\n", "\n\n", "\r\n", " \n ", "/\n"],
    *"\x00\x04\x1c\x7f\x85\xa0\xad\u180e\u2003\u200b\u200d\u2028\u3000\ufeff\ufffd\U0010ffff",
    # Marks that compose or reorder, some of them newer than the tables of `tokenizers`, and Hangul letters.
    *"e\u0301\u0323\u0307\u0334\u0344\u0345\u0f73\u1dfa\u212b\u0958\u1100\u1161\u11a7\u11a8\uac00\U000105d2",
    *["中文", "カタカナー", "Привет", "مرحبا", "हिन्दी", "ǅ", "ʰ", "²", "٣", "Ⅷ", "👩‍👩‍👧", "🇳🇴"],
]


def random_text(rng: random.Random, extra=(), length=30):
    def fragment():
        draw = rng.random()
        if draw < 0.1 and extra:
            marker = rng.choice(extra)
            return marker if rng.random() < 0.8 else marker[:-1]
        if draw < 0.2:
            return chr(rng.choice([rng.randrange(0x3000), rng.randrange(0xD800), rng.randrange(0xE000, 0x20000)]))
        return rng.choice(FRAGMENTS)

    return "".join(fragment() for _ in range(rng.randrange(length)))
