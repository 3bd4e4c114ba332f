"""Services for the tests, on loopback."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx

from benchmarks.stand_in import StandInWorker
from kernelgym import Verdict
from kernelgym.config import GraderConfig
from kernelgym.pool.pool import Pool
from kernelgym.service.admission import AdmissionQueue
from kernelgym.service.auth import Access
from kernelgym.service.server import Server, url_of
from rewards.verdict import Status
from tests.support.helpers import ROOT

TOKEN = "very-secret-0123456789"
SIM = GraderConfig(device="sim")
FAILURE = Verdict(status=Status.INFRA_ERROR, feedback="The grader failed: its disk is full")


class Troubled(StandInWorker):
    """A worker that waits for `go`, and gives or raises `fault` while that is set. Otherwise it echoes the code."""

    def __init__(self, held=False, fault=None):
        self.go, self.fault, self.seen = threading.Event(), fault, []
        if not held:
            self.go.set()

    def grade(self, task, solution):
        self.seen.append(solution)
        self.go.wait()
        if isinstance(self.fault, Exception):
            raise self.fault
        return self.fault or Verdict(status=Status.INCORRECT, feedback=solution)

    def close(self):
        self.go.set()


def connect(url, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    client = httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)
    client.url = url
    return client


@contextmanager
def serving(pool, grader=SIM, max_queue=1000, port=0, **access):
    """A client of a service that runs on a thread."""
    server = Server(AdmissionQueue(pool, grader, max_queue), Access(**access))
    listener = socket.create_server(("127.0.0.1", port))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_until_complete, args=(server.serve([listener]),), daemon=True)
    with connect(url_of(listener), access.get("token")) as client:
        client.signal = lambda: loop.call_soon_threadsafe(server.stop)
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()
            loop.close()


@contextmanager
def troubled(held=False, fault=None, **settings):
    with Pool([worker := Troubled(held, fault)]) as pool, serving(pool, **settings) as client:
        try:
            yield client, worker
        finally:
            worker.go.set()


@contextmanager
def command(*arguments):
    """A client of a real `kernelgym serve`, and its process."""
    line = [sys.executable, "-m", "kernelgym", "serve", "--port", "0", "pool.kind=local", "pool.workers=1", *arguments]
    environment = os.environ | {"KERNELGYM_TOKEN": TOKEN}
    with subprocess.Popen(line, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            with connect(process.stdout.readline().split()[2].rstrip(","), TOKEN) as client:
                yield client, process
        finally:
            process.kill()
