"""HyperBandit+'s prompts (section 4.2), and the JSON schema of each response.

Users' text enters a prompt only as JSON strings, and no user id ever does. Responses are cached
by a hash of the `Prompt` tuple, so a change to a prompt's text or field order invalidates them.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import jsonschema

Response = dict[str, Any]
"""An LLM's output, validated against its prompt's schema."""
_LEVELS = ("low", "medium", "high")


class ResponseField(NamedTuple):
    """One field of a response: free text, one of `options`, or a list of `choice_count` of them."""

    name: str
    options: tuple[str, ...] = ()
    choice_count: int | None = None

    def to_json_schema(self) -> dict[str, Any]:
        """Return the schema of this field's value."""
        if not self.options:
            return {"type": "string", "maxLength": 300}
        option = {"type": "string", "enum": list(self.options)}
        if self.choice_count is None:
            return option
        count = self.choice_count
        return {"type": "array", "items": option, "minItems": count, "maxItems": count}


class Prompt(NamedTuple):
    """The text of a request to an LLM, and the fields that its response must have."""

    text: str
    fields: tuple[ResponseField, ...]

    def to_json_schema(self) -> dict[str, Any]:
        """Return the schema of the response."""
        return {
            "type": "object",
            "properties": {field.name: field.to_json_schema() for field in self.fields},
            "required": [field.name for field in self.fields],
            "additionalProperties": False,
        }

    def format_with_schema(self) -> str:
        """Return `text`, followed by an instruction to respond in the schema."""
        schema = to_json(self.to_json_schema())
        return f"{self.text}\nReply with JSON alone, matching this schema: {schema}"

    def parse_response(self, completion: str) -> Response | None:
        """Return the JSON object in `completion`, or None unless it matches the schema.

        Text around the object is ignored, because models often wrap their JSON in prose.
        """
        try:
            response = json.loads(completion[completion.index("{") : completion.rindex("}") + 1])
            jsonschema.validate(response, self.to_json_schema())
        except ValueError, RecursionError, jsonschema.ValidationError:
            return None
        return response


def to_json(value: Any) -> str:
    """Return `value` as JSON, with non-ASCII characters unescaped."""
    return json.dumps(value, ensure_ascii=False)


def build_item_prompt(subject: str, item_name: str) -> Prompt:
    """Return the prompt for an item's attributes. `subject` describes what is recommended."""
    text = f"We recommend {subject}. Say what and whom {to_json(item_name)} is for, and its cost."
    fields = (
        ResponseField("function"),
        ResponseField("audience"),
        ResponseField("spending", _LEVELS),
    )
    return Prompt(text, fields)


def build_profile_prompt(subject: str, frequent_items: Sequence[str]) -> Prompt:
    """Return the prompt for a user group's profile, from the names of its `frequent_items`."""
    text = (
        f"We recommend {subject}. A person most often chose {to_json(frequent_items)}. "
        "Guess their profile."
    )
    fields = (
        ResponseField("age", ("teens", "twenties", "thirties", "forties", "fifty or over")),
        ResponseField("gender", ("female", "male", "unknown")),
        ResponseField("career"),
        ResponseField("budget", _LEVELS),
        ResponseField("daily routine"),
    )
    return Prompt(text, fields)


def build_choice_prompt(
    subject: str,
    frequent_items: Sequence[str],
    profile: Response,
    time_slot: str,
    candidates: Sequence[str],
    choice_count: int,
) -> Prompt:
    """Return the prompt that has a user group choose `choice_count` `candidates` in `time_slot`."""
    text = (
        f"We recommend {subject}. A person with the profile {to_json(profile)} most often chose "
        f"{to_json(frequent_items)}. It is {time_slot}. What do they choose now?"
    )
    field = ResponseField("choices", tuple(candidates), min(choice_count, len(candidates)))
    return Prompt(text, (field,))
