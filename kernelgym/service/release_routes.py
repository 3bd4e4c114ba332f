"""The routes of the research release of KernelGYM, so that its training client works unchanged."""

from fastapi import APIRouter

from kernelgym.pool.scheduler import State
from kernelgym.service.desk import Desk
from kernelgym.service.metrics import TIERS
from kernelgym.service.refusal import Refusal
from kernelgym.service.release_jobs import Jobs
from kernelgym.service.release_records import Batch, BatchResult, Evaluation, Result, Standing


def release_routes(desk: Desk) -> APIRouter:
    router, jobs = APIRouter(tags=["The research release's protocol"]), Jobs(desk)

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
    async def status(task_id: str) -> Standing:
        """A job that got a 503 is `failed` until it is sent again."""
        return jobs.find(task_id).standing()

    @router.get("/results/{task_id:path}")
    async def results(task_id: str) -> Result:
        if (result := jobs.find(task_id).result()).status == "processing":
            raise Refusal(404, "It has no result yet.")
        return result

    @router.delete("/tasks/{task_id:path}")
    async def cancel(task_id: str) -> Standing:
        return jobs.cancel(task_id).result()

    @router.get("/queue/status")
    async def queue_status() -> dict[str, int]:
        """How many jobs are `pending` and `processing`."""
        figures = desk.metrics.read()
        kinds = {"pending": "queue", "processing": "busy"}
        return {name: int(sum(figures[f"{tier}_{kind}"] for tier in TIERS)) for name, kind in kinds.items()}

    @router.get("/workers/status")
    async def workers_status() -> dict[str, dict[str, str]]:
        """An entry for each worker. The names only number them."""
        figures = desk.metrics.read()
        states = [state for state in State for _ in range(int(figures[f"workers_{state}"]))]
        return {
            f"worker-{number}": {"status": "online" if state in (State.IDLE, State.BUSY) else "offline"}
            for number, state in enumerate(states)
        }

    return router
