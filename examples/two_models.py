"""Two pools behind one address. A chat request's `model` says which of them answers.

serve run examples.two_models:build small=$PWD/small.yaml large=$PWD/large.yaml

Each config needs a `name` of its own. On GPUs, it also needs `engine.replicas`, or the first pool
to start takes every GPU.
"""

from collections.abc import AsyncIterator

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from ray import serve
from ray.serve.handle import DeploymentHandle

from raypool import RaypoolError
from raypool.serve import build_pool

api = FastAPI()


@serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=1024)
@serve.ingress(api)
class Models:
    def __init__(self, pools: dict[str, DeploymentHandle]) -> None:
        self._pools = pools

    @api.get("/v1/models")
    async def models(self) -> dict:
        return {"object": "list", "data": [{"id": name, "object": "model"} for name in self._pools]}

    @api.post("/v1/chat/completions")
    async def chat(self, http: Request) -> Response:
        body = await http.json()
        if (pool := self._pools.get(body.pop("model", None))) is None:
            raise HTTPException(404, f"model must be one of {', '.join(self._pools)}")
        messages = body.pop("messages", None)
        try:
            if not body.get("stream"):
                answer = await pool.chat.remote(messages, **body)
                return Response(answer.to_json(warnings=False), media_type="application/json")
            chunks = pool.options(stream=True).stream.remote(messages, **body)
            first = await anext(chunks)  # so that a refusal keeps its status
        except RaypoolError as error:
            cause = getattr(error, "cause", error)  # Ray wraps the error in its traceback
            raise HTTPException(cause.status, str(cause)) from None

        async def events() -> AsyncIterator[str]:
            chunk = first
            while chunk is not None:
                yield f"data: {chunk.to_json(indent=None, warnings=False)}\n\n"
                chunk = await anext(chunks, None)
            yield "data: [DONE]\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")


def build(args: dict) -> serve.Application:
    return Models.bind({model: build_pool({"config": config}) for model, config in args.items()})
