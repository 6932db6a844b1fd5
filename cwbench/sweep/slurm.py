"""Running a sweep as a Slurm job array."""

from collections.abc import Iterator, Sequence

import submitit
from submitit.core.utils import FailedJobError, UncompletedJobError

from cwbench.runner.request import Request
from cwbench.support.console import say
from cwbench.support.errors import UserError
from cwbench.sweep.file import Slurm
from cwbench.sweep.work import Result, failed, work

POLL_SECONDS = 5.0


def run(requests: Sequence[Request], needs: Slurm) -> Iterator[tuple[Request, list[Result]]]:
    """Submit every request, then yield each with its results as it ends."""
    if not requests:
        return
    # The nodes must share the results folder in any case, which need not be true of the cache.
    logs = requests[0].results / ".slurm"
    if submitit.SlurmExecutor.affinity() < 0:
        raise UserError("There is no Slurm on this machine. Leave out --slurm, or use --shard i/n.")
    executor = submitit.SlurmExecutor(logs)
    executor.update_parameters(
        job_name="cwbench",
        time=needs.timeout_min,
        mem=f"{needs.mem_gb}G",
        gpus_per_node=needs.gpus_per_node or None,
        **needs.model_dump(exclude={"timeout_min", "mem_gb", "gpus_per_node"}),
    )
    try:
        jobs = executor.map_array(work, requests)
    except FailedJobError as error:
        cause = " ".join(str(error).split())
        raise UserError(f"Slurm refused the jobs; check the [slurm] table. {cause}") from None
    array = jobs[0].job_id.partition("_")[0]
    say(f"Submitted Slurm job {array}, with logs in {logs}. To stop it: scancel {array}")
    by_id = {job.job_id: request for job, request in zip(jobs, requests, strict=True)}
    for job in submitit.helpers.as_completed(jobs, poll_frequency=POLL_SECONDS):
        request = by_id[job.job_id]
        try:
            results = job.result()
        except UncompletedJobError:
            lost = ChildProcessError(
                f"Slurm job {job.job_id} did not finish; see {job.paths.stderr}"
            )
            results = failed(request.methods, lost)
        yield request, results
