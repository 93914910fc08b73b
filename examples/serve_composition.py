"""A Serve application of your own, which calls a pool through its handle.

serve run examples.serve_composition:build config=$PWD/configs/cpu-demo.yaml
curl --data-binary @photo.jpg http://127.0.0.1:8000/caption
"""

from fastapi import FastAPI, HTTPException, Request
from ray import serve
from ray.serve.handle import DeploymentHandle

from raypool import RaypoolError
from raypool.serve import build_pool

api = FastAPI()


@serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=256)
@serve.ingress(api)
class Captions:
    def __init__(self, pool: DeploymentHandle) -> None:
        self._pool = pool

    @api.post("/caption")
    async def caption(self, http: Request) -> dict:
        content = [
            {"type": "image_url", "image_url": {"url": await http.body()}},
            {"type": "text", "text": "What is this?"},
        ]
        messages = [{"role": "user", "content": content}]
        try:
            answer = await self._pool.chat.remote(messages, max_tokens=16, temperature=0)
        except RaypoolError as error:
            cause = getattr(error, "cause", error)  # Ray wraps the error in its traceback
            raise HTTPException(cause.status, str(cause)) from None
        return {"caption": answer.text}


def build(args: dict) -> serve.Application:
    return Captions.bind(build_pool(args))
