import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgym.errors import SolutionError
from kernelgym.runner.wire import parse_reply
from rewards.evidence import Evidence, Trace
from rewards.hacking import RULES, find_hacks
from tests.support.helpers import HONEST, SWISH, solution

NUMBERS = st.integers(-2, 3) | st.sampled_from([10**400, 1e308, float("nan"), float("inf")])
JUNK = st.recursive(
    st.none() | NUMBERS | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=6,
)
BUFFERS = st.lists(st.integers(-1, 3), max_size=2)
OPS = st.fixed_dictionaries(
    {"name": st.text(max_size=3), "kind": st.sampled_from(["kernel", "torch", "host", "untraced"])},
    optional={"reads": BUFFERS, "writes": BUFFERS, "bytes": NUMBERS, "flops": NUMBERS, "matmul_bits": NUMBERS},
)
TRACES = st.fixed_dictionaries(
    {"sizes": st.lists(st.integers(0, 4096), min_size=3, max_size=4)},
    optional={"ops": st.lists(OPS, max_size=3), "inputs": BUFFERS, "outputs": BUFFERS, "launches": st.just(["k"])},
)
MESSAGES = st.fixed_dictionaries({}, optional={"trace": TRACES, "ms": NUMBERS}) | st.dictionaries(
    st.sampled_from(["kind", "failure", "outputs", "trace", "ms", "profile", "other"]), JUNK
)


@given(st.binary(max_size=40) | MESSAGES.map(lambda message: json.dumps(message).encode()) | st.just(b"[" * 100_000))
def test_a_message_is_refused_or_safe_to_judge(payload):
    try:
        reply = parse_reply(payload)
    except SolutionError as error:
        assert error.status == "runtime_error"
    else:
        assert 0 <= reply.ms < float("inf")
        flags = find_hacks(Evidence(Trace(), (reply.trace, reply.trace)), RULES)
        assert {flag.rule for flag in flags} <= set(RULES)


TO_THE_REFEREE = """
    import gc, socket, struct
    gc.unfreeze()
    channel = next(o for o in gc.get_objects() if type(o) is socket.socket and o.type == socket.SOCK_STREAM)
    def send(payload):
        channel.sendall(struct.pack("!Q", len(payload)) + payload)
"""


@pytest.mark.parametrize(
    ("attack", "status", "words"),
    [
        ("channel.sendall(b'\\xff' * 8)", "runtime_error", "too large"),
        ("send(b'cos\\nsystem\\n.')", "runtime_error", "malformed"),
        ("""send(b'{"failure": {"status": "infra_error", "message": ""}}')""", "runtime_error", "malformed"),
        ("""send(b'{"outputs": [{"dtype": "load", "shape": [20, 50]}]}')""", "incorrect", "dtype"),
        ("""send(b'{"outputs": [{"dtype": "float32", "shape": [99999999999, -1]}]}')""", "incorrect", "shape"),
        (
            """send(b'{"outputs": [{"dtype": "float32", "shape": [20, 50]}], "orders": [[0, 0]]}')""",
            "runtime_error",
            "malformed",
        ),
        pytest.param("channel.sendall(b'\\0\\0'); time.sleep(60)", "timeout", "Running", marks=pytest.mark.slow),
        pytest.param(
            """send(b'{"kind": "building"}'); time.sleep(60)""", "timeout", "Compiling", marks=pytest.mark.slow
        ),
        pytest.param("""while True: send(b'{"kind": "built"}')""", "timeout", "Running", marks=pytest.mark.slow),
    ],
)
def test_a_forged_message_is_the_solutions_fault(configured, attack, status, words):
    grader = configured(timeout=3, build_timeout=3)
    verdict = grader.grade(SWISH, solution(preamble=TO_THE_REFEREE, before=f"if not x.is_meta:\n    {attack}"))
    assert (verdict.status, words in verdict.feedback) == (status, True), verdict.feedback


def test_a_runner_cannot_shrink_the_shared_memory(grader):
    attack = """
        for fd in range(3, 64):
            try:
                os.ftruncate(fd, 0)
            except OSError:
                pass
    """
    assert grader.grade(SWISH, solution(after=attack)).correct
    assert grader.grade(SWISH, HONEST).correct
