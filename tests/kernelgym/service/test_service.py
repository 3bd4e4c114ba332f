"""The service over real sockets. A stand-in takes the grader's place only for delays and faults."""

import json
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from kernelgym import UserError, Verdict
from kernelgym.config import GraderConfig, PoolConfig, ServeConfig, load_config
from kernelgym.grader.parse import read_source
from kernelgym.pool.pool import Pool
from kernelgym.service import auth, release_jobs
from kernelgym.service.server import listen, served_grader
from rewards.verdict import Status
from tests.support.helpers import DECOY, HONEST, ROOT, SWISH, WRONG, eventually, solution
from tests.support.serving import FAILURE, TOKEN, Troubled, command, serving, troubled

pytestmark = pytest.mark.xdist_group("service")  # the tests share a warm grader, and its cache of verdicts


@pytest.fixture(scope="module")
def service(pool):
    with serving(pool) as client:
        yield client


@pytest.fixture
def threads():
    with ThreadPoolExecutor(64) as threads:
        yield threads


def code(number):
    return f"import torch\nModelNew = {number}\n"


def grade(client, reply=HONEST, **fields):
    return client.post("/v1/grade", json={"task": SWISH.source, "solution": reply} | fields)


def request(name, kernel=HONEST, **fields):
    """With every field that the research release's client sends."""
    usual = {"backend": "triton", "num_correct_trials": 5, "num_perf_trials": 100, "timeout": 300, "priority": "normal"}
    usual |= {"entry_point": "Model", "is_valid": None, "verbose_errors": True, "enable_profiling": True}
    usual |= {"detect_decoy_kernel": True, "reference_backend": None, "use_reference_cache": True, "uuid": "u"}
    return usual | {"task_id": name, "reference_code": SWISH.source, "kernel_code": kernel} | fields


def evaluate(client, *arguments, **fields):
    return client.post("/evaluate", json=request(*arguments, **fields))


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    (value,) = (one.value for family in families for one in family.samples if (one.name, one.labels) == (name, labels))
    return value


def test_a_verdict_is_the_graders_own(service, pool):
    for reply in HONEST, f"Here it is.\n```python\n{WRONG}```", "No code.":
        assert Verdict.from_dict(grade(service, reply).json()) == pool.submit(SWISH, reply).result()
    renamed = grade(service, task=SWISH.source.replace("Model", "Net"), entry_point="Net", solution="Nothing.")
    assert "NetNew" in renamed.json()["feedback"]


@pytest.mark.parametrize("task", ["1/0", "raise SystemExit", "raise ValueError('\\ud800')", "\0"])
def test_a_broken_task_is_a_verdict_and_harms_nobody(service, task):
    assert grade(service, task=task).json()["status"] == "task_error"
    assert grade(service).json()["status"] == "correct"


@pytest.mark.parametrize(
    ("kernel", "status", "compiled", "decoy", "error"),
    [
        (WRONG, "completed", True, False, "CORRECTNESS_ERROR"),
        (DECOY, "completed", True, True, "CORRECTNESS_ERROR"),
        (solution(before="1 / 0"), "completed", True, False, "RUNTIME_ERROR"),
        (solution(before="os._exit(3)"), "failed", True, False, "RUNTIME_ERROR"),
        (solution(preamble="import absent"), "failed", False, False, "COMPILATION_ERROR"),
        ("class ModelNew(:", "failed", False, False, "COMPILATION_ERROR"),
    ],
    ids=["wrong", "decoy", "raises", "crashes", "import", "syntax"],
)
def test_the_releases_client_gets_no_reward_for_a_failure(service, kernel, status, compiled, decoy, error):
    result = evaluate(service, name := f"job/{hash(kernel)}", kernel).json()
    assert service.get(f"/results/{name}").json() == result
    assert service.get(f"/status/{name}").json() == {key: result[key] for key in ("task_id", "status", "error_message")}
    assert [result[key] for key in ("status", "compiled", "decoy_kernel", "error_code")] == [
        status,
        compiled,
        decoy,
        error,
    ]
    assert [result[key] for key in ("correctness", "speedup", "kernel_runtime")] == [False, 0, -1]
    assert result["error_message"] == grade(service, kernel).json()["feedback"]


def test_the_releases_client_gets_an_honest_kernels_speedup_and_coverage(service):
    result, verdict = evaluate(service, "honest").json(), grade(service).json()
    assert service.get("/status/honest").json()["status"] == "completed"
    assert (result["correctness"], result["decoy_kernel"], result["speedup"]) == (True, False, verdict["speedup"])
    times = result["reference_runtime"], result["kernel_runtime"]
    assert times == pytest.approx((verdict["reference_ms"], verdict["solution_ms"]))
    profile = result["metadata"]
    assert (profile["num_custom_kernels"], profile["num_total_kernels"], profile["timing_source"]) == (
        1,
        1,
        "estimated",
    )
    assert profile["profile_source"] == "estimated"
    assert profile["custom_kernel_cuda_time_in_profiling_us"] == profile["total_kernel_run_time_in_profiling_us"] > 0


def test_every_spelling_of_the_releases_baselines_gets_its_own_speedup():
    verdict = Verdict(status=Status.CORRECT, speedup=2, compiled_speedup=1, solution_ms=1)
    speedups = {None: 2, "": 2, "PyTorch": 2, "torch_compile": 1, "torch-compile": 1, "Compile": 1}
    with troubled(fault=verdict, grader=GraderConfig(device="sim", baseline="both")) as (client, _):
        results = {name: evaluate(client, repr(name), reference_backend=name).json() for name in speedups}
    assert {name: result["speedup"] for name, result in results.items()} == speedups


@pytest.mark.parametrize("backend", ["cuda", "cpp"])
def test_a_request_names_the_services_backend_or_none(backend):
    with troubled(grader=GraderConfig(backend=backend)) as (client, _):
        codes = [evaluate(client, repr(name), backend=name).status_code for name in (backend, None, "triton")]
    assert codes == [200, 200, 400]


def test_a_kernel_that_brings_down_the_worker_is_a_crash():
    words = "Runtime error. It brought down the grader's worker each of the 3 times that it ran."
    with troubled(fault=Verdict(status=Status.RUNTIME_ERROR, feedback=words)) as (client, _):
        assert evaluate(client, "a").json()["status"] == "failed"


def test_a_repeated_id_gets_the_stored_result(service):
    first = evaluate(service, "again").json()
    assert evaluate(service, "again", WRONG).json() == first
    assert not evaluate(service, "again", WRONG, force_refresh=True).json()["correctness"]


def test_a_batch_keeps_its_order(service):
    tasks = [request(f"batch-{at}", kernel) for at, kernel in enumerate([WRONG, HONEST, "class ModelNew(:"])]
    batch = service.post("/evaluate/batch", json={"batch_id": "b", "tasks": tasks}).json()
    assert [result["correctness"] for result in batch["results"]] == [False, True, False]
    assert (batch["total_tasks"], batch["completed_tasks"], batch["failed_tasks"]) == (3, 2, 1)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"task_id": ""}, "task_id"),
        ({"task_id": "x" * 101}, "task_id"),
        ({"kernel_code": "short"}, "kernel_code"),
        ({"reference_code": "x" * 100_001}, "reference_code"),
        ({"reference_code": "half a character: \ud800"}, "reference_code"),
        ({"num_correct_trials": 21}, "num_correct_trials"),
        ({"num_perf_trials": 0}, "num_perf_trials"),
        ({"timeout": float("nan")}, "timeout"),
        ({"backend": "cuda"}, "grader.backend"),
        ({"reference_backend": "torch_compile"}, "grader.baseline=both"),
        ({"reference_backend": "tensorrt"}, "reference_backend"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_field(service, fields, words):
    body = json.dumps(request("bad") | fields)
    response = service.post("/evaluate", content=body, headers={"Content-Type": "application/json"})
    assert (response.status_code, words in response.json()["detail"], len(response.text) < 300) == (400, True, True)


@pytest.mark.parametrize(
    ("expect", "status", "words"),
    [
        ({"skip_checks": ["all", "all"], "tf32": False}, 200, "incorrect"),
        ({"skip_checks": []}, 409, "grader.skip_checks=[all], but grader.skip_checks=[] was"),
        ({"gpu": "H100", "tf32": True}, 409, "but grader.gpu=H100 grader.tf32=true was"),
        ({"grader.baseline": "eager"}, 409, "Did you mean 'baseline'?"),
    ],
)
def test_settings_that_do_not_hold_are_named(expect, status, words):
    with troubled(grader=GraderConfig(device="sim", skip_checks=("all",))) as (client, _):
        response = grade(client, expect=expect)
    assert (response.status_code, words in response.text) == (status, True)


def test_64_clients_each_get_their_own_result(service, threads):
    """Each error quotes its author's own line, though most of them share one verdict in the pool."""

    def client(number):
        kernel = HONEST if number % 4 == 0 else "\n" * number + solution(before=f"1 / 0  # client {number}.")
        if number % 2:
            return grade(service, kernel).json()["feedback"]
        result = evaluate(service, f"client-{number}", kernel).json()
        assert result["task_id"] == f"client-{number}"
        return result["error_message"] or ""

    found = [re.findall(r"client (\d+)\.", text) for text in threads.map(client, range(64))]
    assert found == [[str(number)] if number % 4 else [] for number in range(64)]


def test_schemathesis_finds_no_500(service):
    schema = schemathesis.openapi.from_url(f"{service.url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    checks = schemathesis.checks.not_a_server_error, schemathesis.checks.response_schema_conformance
    modes = schemathesis.GenerationMode.POSITIVE, schemathesis.GenerationMode.NEGATIVE
    codes = set()

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(
        st.one_of([one.as_strategy(mode) for one in operations for mode in modes if one.body or one.path_parameters])
    )
    def fuzz(case):
        codes.add(case.call_and_validate(checks=checks).status_code)

    fuzz()
    assert {200, 400, 404} <= codes


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://example.com"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "example.com"}, 403),
        ({"Host": "example.com", "Origin": "http://example.com"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": ""}, 415),
        ({"Host": "localhost:9", "Origin": "http://localhost:9", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "[::1]:9", "Content-Type": "application/json; charset=utf-8"}, 200),
    ],
)
def test_what_a_web_page_could_send_is_refused(service, headers, status):
    response = service.post("/v1/grade", json={"task": SWISH.source, "solution": ""}, headers=headers)
    assert response.status_code == status


def test_an_open_service_takes_any_name_but_not_from_a_browser():
    with troubled(loopback=False) as (client, _):
        assert client.get("/v1/grader", headers={"Host": "node7"}).status_code == 200
        assert client.get("/v1/grader", headers={"Host": "node7", "Origin": "http://node7"}).status_code == 403


def test_a_token_guards_all_but_health():
    with troubled(token=TOKEN) as (client, worker):
        assert client.get("/metrics", headers={"Host": "node7"}).status_code == 200
        del client.headers["Authorization"]
        assert client.get(client.url.replace("//", f"//any:{TOKEN}@") + "/metrics").status_code == 200
        assert client.get("/health").json() == {"status": "healthy"}
        for wrong in b"", b"Bearer", b"Bearer wrong", b"Bearer \xe9", b"Basic \xe9", b"Basic a", TOKEN.encode():
            assert client.get("/metrics", headers={b"Authorization": wrong}).status_code == 401
        assert (grade(client).status_code, evaluate(client, "a").status_code, worker.seen) == (401, 401, [])


def test_bad_settings_are_refused_before_it_listens(monkeypatch):
    monkeypatch.delenv("KERNELGYM_TOKEN", raising=False)
    with pytest.raises(UserError, match=r"KERNELGYM_TOKEN.*--no-token"):
        listen("0.0.0.0", 0, no_token=False)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="already in use"):
        listen("127.0.0.1", taken.getsockname()[1], no_token=False)
    for token, words in ("short", "at least 8"), (TOKEN, "Choose one"):
        monkeypatch.setenv("KERNELGYM_TOKEN", token)
        with pytest.raises(UserError, match=words):
            listen("127.0.0.1", 0, no_token=True)
    with pytest.raises(UserError, match="--host"):
        load_config(ServeConfig, overrides=["pool.url=http://127.0.0.1:1"])


def test_bodies_are_bounded(service, monkeypatch):
    monkeypatch.setattr(auth, "MAX_BODY_BYTES", 2000)
    assert grade(service, "x" * 2000).status_code == 413
    unannounced = iter([b" " * 900] * 3)
    assert (
        service.post("/evaluate", content=unannounced, headers={"Content-Type": "application/json"}).status_code == 413
    )
    monkeypatch.setattr(auth, "MAX_HELD_BYTES", 1000)
    assert [grade(service, "x" * size).status_code for size in (1000, 500, 500)] == [429, 200, 200]


def test_stored_results_are_bounded(monkeypatch):
    monkeypatch.setattr(release_jobs, "MAX_RESULTS", 2)
    with troubled() as (client, _):
        for name in "abc":
            evaluate(client, name)
        assert [client.get(f"/results/{name}").status_code for name in "abc"] == [404, 200, 200]


def test_a_full_queue_is_a_429_and_leaves_evaluation_its_turn(threads):
    with troubled(held=True, max_queue=2) as (client, worker):
        waiting = [threads.submit(evaluate, client, str(number), code(number)) for number in (1, 2)]
        assert eventually(lambda: client.get("/queue/status").json() == {"pending": 1, "processing": 1})
        for full in grade(client), evaluate(client, "3"):
            assert (full.status_code, full.headers["Retry-After"]) == (429, "1")
        waiting += [threads.submit(evaluate, client, "1", code(1)), threads.submit(grade, client, evaluation=True)]
        assert eventually(lambda: metric(client, "kernelgym_queue", tier="workers") == 2)
        assert client.get("/workers/status").json() == {"worker-0": {"status": "online"}}
        worker.go.set()
        assert [future.result().status_code for future in waiting] == [200] * 4
        assert metric(client, "kernelgym_overflows_total") == 2
        assert metric(client, "kernelgym_verdicts_total", status="incorrect") == 3
        assert metric(client, "kernelgym_pool_submitted_total") == 3


@pytest.mark.parametrize("fault", [FAILURE, KeyError("a bug")])
def test_our_failure_is_a_503_and_is_not_stored(fault):
    with troubled(fault=fault) as (client, worker):
        batch = client.post("/evaluate/batch", json={"batch_id": "b", "tasks": [request("a")]})
        for response in grade(client), batch, evaluate(client, "a"), client.get("/results/a"):
            assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        standing = client.get("/status/a").json()  # a client that is out of retries polls until this says it is over
        assert (standing["status"], standing["error_message"].startswith("The grader failed")) == ("failed", True)
        worker.fault = None
        assert evaluate(client, "a").json()["status"] == "completed"


def test_a_service_with_no_worker_is_unhealthy():
    with Pool([], config=PoolConfig(gpu_model="another")) as pool, serving(pool) as client:
        worker = Troubled()
        worker.ping = lambda: "H100"
        pool.add(worker)
        assert eventually(lambda: client.get("/health").status_code == 503)
        assert "no worker is left" in grade(client).json()["detail"]


def test_cancelling_and_hanging_up_free_the_queue(threads):
    with troubled(held=True) as (client, worker):
        first = threads.submit(evaluate, client, "first", code(1))
        assert eventually(lambda: worker.seen)
        second = threads.submit(evaluate, client, "second", code(2))
        assert eventually(lambda: client.get("/status/second").json().get("status") == "processing")
        assert client.get("/results/second").status_code == 404
        assert client.delete("/tasks/second").json()["status"] == second.result().json()["status"] == "cancelled"
        for path, body in ("/v1/grade", {"task": "task", "solution": code(3)}), ("/evaluate", request("kept", code(4))):
            with pytest.raises(httpx.ReadTimeout):
                client.post(path, json=body, timeout=0.3)
        assert eventually(lambda: metric(client, "kernelgym_pool_cancelled_total") == 2)
        worker.go.set()
        assert eventually(lambda: client.get("/status/kept").json()["status"] == "completed")
        assert (first.result().status_code, worker.seen) == (200, [code(1), code(4)])
        assert [client.delete(f"/tasks/{name}").status_code for name in ("first", "unknown")] == [404, 404]


def test_a_second_signal_gives_up_with_a_503(threads):
    with troubled(held=True) as (client, _):
        waiting = threads.submit(evaluate, client, "a"), threads.submit(grade, client, code(1))
        assert eventually(lambda: metric(client, "kernelgym_pool_submitted_total") == 2)
        client.signal()
        client.signal()
        assert [future.result().status_code for future in waiting] == [503, 503]


def test_the_command_serves_both_baselines_and_drains_on_sigterm(threads):
    with command("grader.device=sim") as (client, process):
        slow = solution(preamble="time.sleep(0.5)")
        waiting = threads.submit(evaluate, client, "slow", slow, reference_backend="torch_compile")
        assert eventually(lambda: client.get("/status/slow").status_code == 200)
        process.send_signal(signal.SIGTERM)
        assert eventually(lambda: client.get("/health").status_code == 503)
        assert grade(client).status_code == 503
        result = waiting.result().json()
        assert client.get("/results/slow").json() == result
        assert result["speedup"] == pytest.approx(1, abs=0.2)  # it is 2 over eager, which launches two kernels
        assert process.wait(30) == 0


@pytest.mark.parametrize(("backend", "baseline"), [("triton", "both"), ("cuda", "both"), ("cpp", "eager")])
def test_the_second_baseline_is_added_only_where_it_is_an_estimate(monkeypatch, backend, baseline):
    monkeypatch.setattr("kernelgym.devices.select.local_gpus", lambda: 0)
    assert served_grader(ServeConfig(grader={"backend": backend})).baseline == baseline


def test_the_manual_lists_every_route_and_its_snippet_runs(service, capsys):
    page = (ROOT / "docs" / "service.md").read_text()
    paths = service.get("/openapi.json").json()["paths"]
    assert [(verb, path) for path in paths for verb in paths[path] if f"`{verb.upper()} {path}`" not in page] == []
    (snippet,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(snippet.replace("http://127.0.0.1:10907", service.url), {})
    assert "no_code" in capsys.readouterr().out


HALF_SENT = [
    b"",
    b"POST /v1/grade HTTP/1.1\r\nHost: localhost\r\n",
    b"POST /v1/grade HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 99\r\n\r\n{",
]


def half_send(client):
    connections = [socket.create_connection((client.base_url.host, client.base_url.port), 30) for _ in HALF_SENT]
    for each, sent in zip(connections, HALF_SENT, strict=True):
        each.sendall(sent)
    return connections


def all_closed(connections):
    with ExitStack() as stack:
        return all(stack.enter_context(each).recv(1) == b"" for each in connections)


def test_a_request_must_arrive_in_time_but_its_answer_may_take_longer(monkeypatch, threads):
    monkeypatch.setattr("kernelgym.service.connection.READ_SECONDS", 0.5)
    with troubled(held=True) as (client, worker):
        client.headers.update({"Connection": "Upgrade", "Upgrade": "h2c"})  # as Java's client sends
        waiting = threads.submit(grade, client, code(1))
        assert eventually(lambda: worker.seen)
        assert all_closed(half_send(client))
        worker.go.set()
        assert waiting.result().status_code == 200


def test_hanging_up_logs_nothing(caplog):
    with troubled(held=True) as (client, _):
        with pytest.raises(httpx.ReadTimeout):
            client.post("/v1/grade", json={"task": SWISH.source, "solution": code(1)}, timeout=0.5)
        assert eventually(lambda: metric(client, "kernelgym_pool_cancelled_total") == 1)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_half_sent_requests_do_not_make_stopping_noisy(caplog):
    with troubled() as (client, _):
        connections = half_send(client)
        assert client.get("/health").status_code == 200
        client.signal()
        assert all_closed(connections)
    assert not [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")]


def test_a_service_whose_workers_are_all_stuck_is_not_healthy(threads):
    hasty = GraderConfig(device="sim", timeout=0.1, build_timeout=0.1, task_timeout=0.1)
    with troubled(held=True, grader=hasty) as (client, worker):
        assert client.get("/health").status_code == 200
        waiting = threads.submit(grade, client, code(1))
        assert eventually(lambda: "stuck" in client.get("/health").text)
        worker.go.set()
        assert (waiting.result().status_code, client.get("/health").status_code) == (200, 200)


def test_a_reply_that_is_slow_to_parse_blocks_no_other_request(monkeypatch, threads):
    parsing, go = threading.Event(), threading.Event()

    def slowly(task, reply, backend):
        if reply == code(1):
            parsing.set()
            go.wait(60)
        return read_source(task, reply, backend)

    monkeypatch.setattr("kernelgym.pool.pool.read_source", slowly)
    with troubled() as (client, _):
        slow = threads.submit(grade, client, code(1))
        assert parsing.wait(30)
        assert (grade(client, code(2)).status_code, slow.done()) == (200, False)
        go.set()
        assert slow.result().status_code == 200
