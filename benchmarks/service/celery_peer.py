"""The baseline for `latency`: a conventional FastAPI and Celery service that runs one precompiled OpenCL kernel."""

import os
from functools import cache
from typing import Any

import numpy as np
import pyopencl as cl
from celery import Celery
from fastapi import FastAPI
from pydantic import BaseModel

_SOURCE = """
kernel void twice(global const half *a, global half *b) {
    vstore_half_rte(2 * vload_half(get_global_id(0), a), get_global_id(0), b);
}
"""

queue = Celery(broker=os.environ["PEER_REDIS"], backend=os.environ["PEER_REDIS"])
queue.conf.task_acks_late = True  # Like Kernelpost, redeliver the job of a worker that dies.
api = FastAPI()


class Request(BaseModel):
    spec: str
    inputs: dict[str, list[float]]


class Result(BaseModel):
    outputs: dict[str, dict[str, list[float]]]


@cache
def _load_kernel() -> tuple[cl.CommandQueue, cl.Kernel]:
    context = cl.create_some_context(interactive=False)
    return cl.CommandQueue(context), cl.Program(context, _SOURCE).build().twice


@queue.task(name="twice")
def double_values(values: list[float]) -> Any:
    command_queue, kernel = _load_kernel()
    array = np.array(values, np.float16)
    source = cl.Buffer(command_queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array)
    result = cl.Buffer(command_queue.context, cl.mem_flags.WRITE_ONLY, array.nbytes)
    kernel(command_queue, array.shape, None, source, result)
    cl.enqueue_copy(command_queue, array, result)
    return array.tolist()


@api.post("/v1/jobs")
def run_job(request: Request) -> Result:
    return Result(outputs={"B": {"data": double_values.delay(request.inputs["A"]).get(timeout=60)}})
