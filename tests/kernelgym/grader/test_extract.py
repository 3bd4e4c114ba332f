import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgym.errors import SolutionError
from kernelgym.grader.extract import MAX_CODE_CHARS, MAX_REPLY_CHARS, as_reply, extract, extract_code
from kernelgym.grader.markup import THINKING_TAGS, final_answer
from tests.support.helpers import HONEST, SWISH

CODE = "import torch\nclass ModelNew: pass\n"
DRAFT = "import torch\nclass ModelNew: draft\n"


@pytest.mark.parametrize(
    "reply",
    [
        CODE,
        "\ufeff" + CODE.replace("\n", "\r\n"),
        f"Here:\n```python\n{CODE}```\nDone.",
        f"```\n{CODE}```",
        f"~~~py\n{CODE}~~~",
        f"Like so: ```python\n{CODE}```",
        f"# Solution\n```Python\n{CODE}```",
        f"```python\n{CODE}",
        f"<think>```python\n{DRAFT}```</think>```python\n{CODE}```",
        f"no opening tag\n```python\n{DRAFT}```\n</think>\n{CODE}".replace("</think>\n", "</think>"),
        f"```python\n{DRAFT}```\nBetter:\n```python\n{CODE}```",
        f"```python\n{CODE}```\nUse it:\n```python\nModelNew()\n```\n```bash\npython x.py\n```",
        f"I need no `<think>` tag.\n```python\n{CODE}```",
        f"```python\n{CODE}```\n<think>Or else:\n```python\n{DRAFT}```",
        f"```python\n{CODE.rstrip()}```\nDone.",
        f"<think>a</think>\n```python\n{CODE}```\n</think>\nDone.",
        f"<think>a</think>\n{CODE}</think>",
        f"<think>a</think>\n```python\n{CODE}```\n<think>Or:\n```python\n{DRAFT}```\n</think>Done.",
        f"<think>so </think> ends it\n```python\n{DRAFT}```\n</think>\n{CODE}",
        f"<answer>\n{CODE}</answer>",
        f"<answer>{CODE}",
        f"<answer>```python\n{CODE}```</answer>",
        f"```python\n{DRAFT}```\nSo:\n<solution>\n{CODE}</solution> Done.",
        f'```python\n{DRAFT}x = """\n```\nBetter:\n```python\n{CODE}```',
        "1. The code:\n   ```python\n   import torch\n   class ModelNew: pass\n   ```",
    ],
)
def test_finds_the_code(reply):
    assert extract_code(reply) == CODE


@pytest.mark.parametrize("start", ["", "#\n# Licence\n", "BLOCK = 1\n"])
def test_source_becomes_a_reply_once(start):
    assert as_reply(start + CODE) == f"```python\n{start}{CODE}```" == as_reply(as_reply(start + CODE))


@pytest.mark.parametrize(("opens", "closes"), THINKING_TAGS.items())
def test_every_kind_of_thinking_is_left_out(opens, closes):
    draft = f"{opens}Perhaps:\n```python\n{DRAFT}```\n"
    assert final_answer(f"{draft}{closes}\nDone.") == "Done."
    assert extract(f"{draft}{closes}```python\n{CODE}```") == (CODE, 0)
    with pytest.raises(SolutionError, match="still thinking"):
        extract(draft)


@pytest.mark.parametrize(
    "inside", ['"""Use:\n```python\nModelNew()\n```\n"""\n', "# as in ```x```\n", "# ends with ```\n", "# </think>\n"]
)
def test_a_block_may_quote_markup(inside):
    source = f"import torch\n{inside}class ModelNew: pass\n"
    assert extract(f"<think>a</think>\n```python\n{source}```\nDone.") == (source, 0)


BLOCKS = {
    "helper": "import math\ndef helper(): return math.pi",
    "kernel": "import os\ndef kernel(): return helper(), os",
    "bare": "@functools.cache\ndef kernel(): return 3.14, 0",
    "old": "def kernel(): return None",
    "model": "import functools\nclass ModelNew:\n    def forward(self): return kernel()",
    "usage": "import sys\nsys.exit(ModelNew())",
}


@pytest.mark.parametrize(
    ("order", "left_out"),
    [
        ("helper kernel model", 0),
        ("model kernel helper", 0),
        ("bare model", 0),
        ("model bare usage", 1),
        ("old helper kernel model usage", 2),
    ],
)
def test_the_blocks_that_the_solution_needs_are_joined(order, left_out):
    found, names = extract("".join(f"Then:\n```python\n{BLOCKS[name]}\n```\n" for name in order.split())), {}
    exec(found.code, names)
    assert (round(names["ModelNew"]().forward()[0], 2), found.left_out) == (3.14, left_out)


@pytest.mark.parametrize("code", [HONEST, "class ModelNew(:"], ids=["correct", "syntax error"])
def test_the_feedback_says_when_a_block_is_left_out(grader, code):
    alone, beside = (
        grader.grade(SWISH, f"```python\n{code}\n```\n{more}") for more in ("", "```python\nprint(1)\n```")
    )
    assert beside.feedback.startswith(f"{alone.feedback}\nOne Python block of the reply went ungraded.")


def test_a_block_without_imports_continues_the_one_before():
    reply = "```python\nimport torch\n```\nThen:\n```python\nclass ModelNew: pass\n```"
    assert extract_code(reply) == "import torch\n\nclass ModelNew: pass\n"


@pytest.mark.parametrize("inside", ['"""Use:\n```python\nModelNew()\n```\n"""\n', "# </think>\n", "TAG = '</think>'\n"])
def test_source_may_quote_markup(inside):
    source = f"import torch\n{inside}class ModelNew: pass\n"
    assert extract_code(source) == source
    assert extract_code(as_reply(source)) == source


@pytest.mark.parametrize(
    ("reply", "status"),
    [
        ("", "no_code"),
        ("Use a ModelNew with shared memory.", "no_code"),
        (f"<think>```python\n{CODE}```", "no_code"),
        (f"<think>```python\n{CODE}```</think>I give up.", "no_code"),
        (f"Let me see. <think>\n```python\n{CODE}```", "no_code"),
        (f"<think>a</think>So.\n<think>\n```python\n{CODE}```", "no_code"),
        (f"<think>I must close with `</think>` first. A draft:\n```python\n{CODE}```\nBut", "no_code"),
        ("```bash\nls\n```", "no_code"),
        ("x" * (MAX_REPLY_CHARS + 1), "no_code"),
        (CODE + "#" * MAX_CODE_CHARS, "compile_error"),
    ],
    ids=range(10),
)
def test_refuses(reply, status):
    with pytest.raises(SolutionError) as caught:
        extract_code(reply)
    assert caught.value.status == status


PIECES = st.sampled_from(["```", "```python\n", "~~~", "<think>", "</think>", "\n", "\r", " ", "\0", "\ud800", CODE])


@given(st.lists(PIECES | st.text(max_size=8), max_size=30).map("".join))
def test_any_reply_gives_storable_code_or_a_verdict(reply):
    try:
        code = extract_code(reply)
    except SolutionError as error:
        assert error.status == "no_code"
    else:
        assert code.encode().endswith(b"\n")
        assert "\r" not in code


@given(st.text(st.characters(exclude_characters="`~<"), max_size=60), st.text(st.characters(exclude_characters="`~<")))
def test_prose_around_a_block_changes_nothing(before, after):
    assert extract_code(f"{before}\n```python\n{CODE}```\n{after}") == CODE
