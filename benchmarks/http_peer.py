"""One worker of a FastAPI and ONNX Runtime server for binary tensors, written for speed.

It has uvloop and httptools, and no validation, log, metrics or middleware of its own.
"""

import argparse
import os
import socket
from pathlib import Path

import msgspec
import numpy as np
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from benchmarks.samples import onnxruntime_session
from clsched.serve.process import relax_collector


def application(model: Path, threads: int, pooled: bool) -> FastAPI:
    session = onnxruntime_session(model, threads)
    names = [output.name for output in session.get_outputs()]
    app = FastAPI(openapi_url=None)

    @app.post(f"/v2/models/{model.stem}/infer")
    async def infer(request: Request) -> Response:
        body, inputs = await request.body(), {}
        offset = int(request.headers["inference-header-content-length"])
        for tensor in msgspec.json.decode(body[:offset])["inputs"]:
            dtype = triton_to_np_dtype(tensor["datatype"])
            inputs[tensor["name"]] = np.ndarray(tensor["shape"], dtype, body, offset)
            offset += tensor["parameters"]["binary_data_size"]
        if pooled:
            arrays = await run_in_threadpool(session.run, names, inputs)
        else:
            arrays = session.run(names, inputs)
        outputs = [
            {
                "name": name,
                "datatype": np_to_triton_dtype(array.dtype),
                "shape": array.shape,
                "parameters": {"binary_data_size": array.nbytes},
            }
            for name, array in zip(names, arrays, strict=True)
        ]
        text = msgspec.json.encode({"model_name": model.stem, "outputs": outputs})
        headers = {"inference-header-content-length": str(len(text))}
        return Response(b"".join([text, *(array.tobytes() for array in arrays)]), headers=headers)

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True, help="ONNX Runtime's")
    parser.add_argument("--pooled", action="store_true", help="run off the event loop")
    parser.add_argument("--core", type=int, help="to stay on")
    options = parser.parse_args()
    if options.core is not None:
        os.sched_setaffinity(0, [options.core])
    app = application(options.model, options.threads, options.pooled)
    # Linux spreads connections over such sockets. Of workers that share one, one may take all.
    listener = socket.create_server(("127.0.0.1", options.port), reuse_port=True)
    config = uvicorn.Config(
        app, log_level="warning", access_log=False, proxy_headers=False, server_header=False
    )
    relax_collector()
    print("listening", flush=True)
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main()
