"""The routes of the research release of KernelGYM, so that its training client works unchanged."""

from fastapi import APIRouter

from kernelgym.pool.handles import State
from kernelgym.service.admission import AdmissionQueue
from kernelgym.service.errors import HttpError
from kernelgym.service.metrics import TIERS
from kernelgym.service.release_jobs import Jobs
from kernelgym.service.release_records import Batch, BatchResult, Evaluation, JobStatus, Result


def release_routes(queue: AdmissionQueue) -> APIRouter:
    router, jobs = APIRouter(tags=["The research release's protocol"]), Jobs(queue)

    @router.post("/evaluate")
    async def evaluate(request: Evaluation) -> Result:
        """Grade one kernel, and answer when that is done. A repeated `task_id` gets the stored result."""
        return await jobs.start(request).finished()

    @router.post("/evaluate/batch")
    async def evaluate_batch(batch: Batch) -> BatchResult:
        """After a 429 or a 503, send the same batch again. What was begun is kept."""
        results = [await job.finished() for job in list(map(jobs.start, batch.tasks))]
        completed = sum(result.status == "completed" for result in results)
        return BatchResult(
            batch_id=batch.batch_id,
            total_tasks=len(results),
            completed_tasks=completed,
            failed_tasks=len(results) - completed,
            results=results,
        )

    @router.get("/status/{task_id:path}")
    async def status(task_id: str) -> JobStatus:
        """A job that got a 503 is `failed` until it is sent again."""
        job = jobs.find(task_id)
        try:
            return job.result()
        except HttpError as error:  # the release's client would poll through more 503s until its deadline
            return JobStatus(task_id=task_id, status="failed", error_message=str(error))

    @router.get("/results/{task_id:path}")
    async def results(task_id: str) -> Result:
        if (result := jobs.find(task_id).result()).status == "processing":
            raise HttpError(404, "It has no result yet.")
        return result

    @router.delete("/tasks/{task_id:path}")
    async def cancel(task_id: str) -> JobStatus:
        if not (job := jobs.find(task_id)).future.cancel():
            raise HttpError(404, "It has finished, so it cannot be cancelled.")
        job.withdrawn = True
        return job.result()

    @router.get("/queue/status")
    async def queue_status() -> dict[str, int]:
        """How many jobs are `pending` and `processing`."""
        figures = queue.metrics.read()
        kinds = {"pending": "queue", "processing": "busy"}
        return {name: int(sum(figures[f"{tier}_{kind}"] for tier in TIERS)) for name, kind in kinds.items()}

    @router.get("/workers/status")
    async def workers_status() -> dict[str, dict[str, str]]:
        """An entry for each worker. The names only number them."""
        figures = queue.metrics.read()
        states = [state for state in State for _ in range(int(figures[f"workers_{state}"]))]
        return {
            f"worker-{number}": {"status": "online" if state in (State.IDLE, State.BUSY) else "offline"}
            for number, state in enumerate(states)
        }

    return router
