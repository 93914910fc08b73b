"""A chat's answers in the types of OpenAI's client, for callers that do not import vLLM."""

import json
from typing import Any

from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import Field

from raypool.results import Trace

__all__ = ["Answer", "ChatCompletionChunk"]


class Answer(ChatCompletion):
    """OpenAI's `ChatCompletion`. vLLM's further fields, such as `token_ids`, are attributes too."""

    trace: Trace = Field(default_factory=Trace, exclude=True)

    @property
    def text(self) -> str:
        """The first choice's content. With tool calls, it is JSON of the content and the calls."""
        message = self.choices[0].message
        if calls := [call.to_dict() for call in message.tool_calls or ()]:
            return json.dumps({"content": message.content, "tool_calls": calls})
        return message.content or ""

    @property
    def counts(self) -> dict[str, Any]:
        """Why the first choice ended, and the tokens of the prompt and of the completion."""
        assert self.usage is not None
        return {
            "finish_reason": self.choices[0].finish_reason,
            "prompt_tokens": self.usage.prompt_tokens,
            "completion_tokens": self.usage.completion_tokens,
        }
