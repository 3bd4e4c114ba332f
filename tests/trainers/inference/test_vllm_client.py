"""Retries, against a stand-in for a vLLM server's faults."""

import asyncio
import json

import pytest

from kernelgym.errors import InfraError
from trainers.config import PolicyConfig, VllmConfig
from trainers.inference.base import Request
from trainers.inference.vllm_client import VllmClient


def complete(faults, seen, retries):
    async def serve(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        seen.append(await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0])))
        fault = faults[len(seen) - 1] if len(seen) <= len(faults) else "stop"
        if fault != "hang up":
            choice = {"finish_reason": fault, "token_ids": [7], "logprobs": {"token_logprobs": [-1.0]}}
            status = fault if isinstance(fault, int) else 200
            writer.write(f"HTTP/1.0 {status} X\r\ncontent-type: application/json\r\n\r\n".encode())
            writer.write(json.dumps({"choices": [choice]}).encode())
        writer.close()

    async def run():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            client = VllmClient(url, PolicyConfig(model="m", vllm=VllmConfig(retries=retries)))
            return await client.complete(Request([1], 4, seed=3), 1.0, [7], None)

    return asyncio.run(run())


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr("trainers.inference.vllm_client.MAX_WAIT_SECONDS", 0)


def test_the_same_request_is_sent_again_after_a_passing_fault():
    assert complete(["hang up", 500, "abort"], seen := [], retries=3).ids == [7]
    assert (len(seen), len(set(seen))) == (4, 1)


@pytest.mark.parametrize(("faults", "tries"), [([503] * 9, 3), ([400], 1)])
def test_a_lasting_fault_ends_with_the_servers_words(faults, tries):
    with pytest.raises(InfraError, match=f"with {faults[0]}"):
        complete(faults, seen := [], retries=2)
    assert len(seen) == tries
