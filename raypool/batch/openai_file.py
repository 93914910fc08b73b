"""A job's output as one file in OpenAI's batch format, as `vllm run-batch` writes it."""

import json
from collections.abc import Iterator
from typing import Any
from uuid import uuid4

from raypool.batch.output import Output, Record
from raypool.errors import JobError
from raypool.storage.files import Location


def check_free(file: Location, has_begun: bool) -> None:
    if not has_begun and (file.info().is_file or file.entries()):
        raise JobError(f"{file} exists, and this job did not write it; use another --output")


def write_openai_file(output: Output, file: Location) -> None:
    def pieces() -> Iterator[bytes]:
        for name in output.names():
            part = output.read(name)
            lines = map(
                _line, part.table.select(["id", "error", "response"]).to_pylist(), part.records
            )
            yield "".join(f"{json.dumps(line)}\n" for line in lines).encode()

    file.write(pieces)


def _line(row: dict[str, Any], record: Record) -> dict[str, Any]:
    whole = json.loads(row["response"])
    body, error = (None, whole) if row["error"] else (whole, None)
    status = error["error"]["code"] if error else 200
    response = {"status_code": status, "request_id": f"vllm-batch-{uuid4().hex}", "body": body}
    return {
        "id": f"vllm-{uuid4().hex}",
        "custom_id": row["id"],
        "response": response,
        "error": error,
    } | ({} if record.in_input else {"in_input": False})
