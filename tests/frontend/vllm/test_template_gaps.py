"""What becomes of a message that a chat template leaves out."""

import jinja2
import pytest

from raypool import BadRequestError
from raypool.frontend.vllm.template_gaps import TemplateGaps

TEXT = "{{ m.content if m.content is string else m.content | map(attribute='text') | join }}"
# In the manner of Qwen3-VL's.
PICKY = "m.role in ('user', 'assistant', 'tool') or (loop.first and m.role == 'system')"
IMAGE = {"type": "image_url", "image_url": {"url": "raypool:0"}}


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


class Template:
    def __init__(self, condition):
        loop = f"{{% for m in messages %}}{{% if {condition} %}}[{{{{ m.role }}}}:{TEXT}]"
        self._template = jinja2.Template(loop + "{% endif %}{% endfor %}")
        self._gaps, self.renders = TemplateGaps(), 0

    async def render(self, messages):
        self.renders += 1
        return self._template.render(messages=messages)

    async def closed(self, messages):
        return await self._gaps.closed(messages, "its name", self.render)

    async def prompt(self, *pairs):
        return await self.render(await self.closed(turns(*pairs)))


async def test_messages_that_are_shown_stay_as_they_are_and_each_place_is_tried_once():
    template = Template("true")
    messages = turns(("system", "a"), ("user", "b"), ("tool", "c"), ("tool", "d"), ("system", "e"))
    for _ in range(2):
        assert await template.closed(messages) is messages and template.renders == 2 * 3


async def test_a_system_message_that_is_left_out_joins_the_first():
    template = Template(PICKY)
    later = ("user", "b"), ("system", "c"), ("developer", [{"type": "text", "text": "d"}])
    assert await template.prompt(("system", "a"), *later) == "[system:a\n\nc\n\nd][user:b]"
    assert await template.prompt(*later) == "[system:c\n\nd][user:b]"


async def test_a_reference_that_is_left_out_becomes_its_tools_name():
    reference = {"type": "tool_reference", "name": "zoom"}
    assert await Template(PICKY).prompt(("tool", [reference])) == "[tool:zoom]"


@pytest.mark.parametrize(
    ("condition", "role", "content"),
    [
        (PICKY, "function", "b"),
        (PICKY, "system", [IMAGE, "b"]),
        ("m.role == 'user'", "system", "b"),
        ("m.role == 'user'", "tool", "b"),
    ],
)
async def test_any_other_message_that_is_left_out_is_refused(condition, role, content):
    with pytest.raises(BadRequestError, match=f"leaves out a message with the role '{role}'"):
        await Template(condition).prompt(("user", "a"), (role, content), ("system", "c"))


@pytest.mark.parametrize("role", ["system", "assistant"])
async def test_texts_are_joined_where_a_template_reads_only_the_first(role):
    first = (
        "{{ m.content[0].text if m.role != 'user' else m.content | map(attribute='text') | join }}"
    )
    template = jinja2.Template(f"{{% for m in messages %}}[{first}]{{% endfor %}}")

    async def render(messages):
        return template.render(messages=messages)

    a, b = ({"type": "text", "text": text} for text in "ab")
    messages = await TemplateGaps().closed(turns((role, [a, b]), ("user", [b, a])), "", render)
    assert await render(messages) == "[a\nb][ba]"
