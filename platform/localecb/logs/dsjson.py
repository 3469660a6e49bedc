"""Conversion between Vowpal Wabbit's decision-service JSON (dsjson) and the rows of a log."""

from collections.abc import Mapping
from typing import Any

from localecb.core.values import Attributes, to_text
from localecb.logs.values import CANDIDATE_FEATURE_PREFIX, format_json

_ITEM_ID_FIELDS = ("id", "_tag", "_id", "item_id", "Id")
_USER_ID_FIELDS = ("user_id", "userid", "uid")
_CONTEXT_NAMESPACE, _FEATURE_NAMESPACE = "Context", "Features"
"""The namespaces that exports write. Their names are not part of their features' names."""


def is_decision(record: dict[str, Any]) -> bool:
    """Return whether the JSON object `record` is a dsjson decision with a list of actions."""
    return isinstance(record.get("c"), dict) and "_multi" in record["c"]


def parse_decision(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a log row for each slot of `record`. Raises `ValueError` if it is malformed."""
    try:
        actions, features = (
            record["c"]["_multi"],
            _flatten_features(record["c"], _CONTEXT_NAMESPACE),
        )
        user_id = next(
            (features.pop(path) for path in list(features) if _is_user_id_path(path)), None
        )
        shared_fields = features | {
            "user_id": user_id or "",
            # Decisions without a timestamp all get the same one, so they keep the file's order.
            "timestamp": record.get("Timestamp", "1970-01-01"),
            "request_id": record.get("EventId"),
        }
        return [
            shared_fields
            | _parse_action(actions, action_index)
            | {
                "position": record.get("position", position),
                "reward": 0.0 - cost,
                "propensity": propensity,
            }
            for position, (action_index, cost, propensity) in enumerate(_parse_slots(record))
        ]
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise ValueError(f"not a complete dsjson decision: {error!r}") from None


def build_decision(
    row: dict[str, Any],
    context: Attributes,
    other_item_ids: list[str],
    features_by_id: Mapping[str, Attributes],
) -> dict[str, Any]:
    """Return the log `row` as a single-slot decision whose first action is the chosen one.

    `other_item_ids` are the remaining actions, which share the remaining probability equally.
    `features_by_id` has the candidate features of any of the actions.
    """
    probability, item_ids = row["propensity"], [row["item_id"], *other_item_ids]
    return {
        "_label_cost": 0.0 - row["reward"],
        "_label_probability": probability,
        "_label_Action": 1,
        "_labelIndex": 0,
        "Timestamp": f"{row['timestamp']:%Y-%m-%dT%H:%M:%S.%fZ}",
        "Version": "1",
        "EventId": row["request_id"],
        "position": row["position"],
        "a": list(range(1, len(item_ids) + 1)),
        "c": {
            "User": {"user_id": row["user_id"]} if row["user_id"] else {},
            _CONTEXT_NAMESPACE: _build_namespace(context),
            "_multi": [_build_action(item_id, features_by_id.get(item_id)) for item_id in item_ids],
        },
        "p": [probability] + [(1 - probability) / len(other_item_ids) for _ in other_item_ids],
    }


def _build_action(item_id: str, features: Attributes | None) -> dict[str, Any]:
    action: dict[str, Any] = {"Action": {"id": item_id}}
    if features:
        action[_FEATURE_NAMESPACE] = _build_namespace(features)
    return action


def _build_namespace(fields: Attributes) -> Attributes:
    """Omit nulls. Vowpal Wabbit's arrays hold only numbers, so another list becomes JSON text."""
    return {
        name: format_json(value)
        if isinstance(value, list) and not set(map(type, value)) <= {int, float}
        else value
        for name, value in fields.items()
        if value is not None
    }


def _parse_slots(record: dict[str, Any]) -> list[tuple[int, float, float]]:
    """Return each slot's zero-based action index, cost and probability."""
    if "_outcomes" in record:
        return [
            (_get_first_value(slot["_a"]), slot["_label_cost"], _get_first_value(slot["_p"]))
            for slot in record["_outcomes"]
        ]
    return [(record["_label_Action"] - 1, record["_label_cost"], record["_label_probability"])]


def _get_first_value(value: Any) -> Any:
    return value[0] if isinstance(value, list) else value


def _flatten_features(
    namespaces: dict[str, Any], unprefixed_namespace: str, prefix: str = ""
) -> dict[str, Any]:
    """Return the scalars and lists by dotted path. Names that start with `_` are not features."""
    features: dict[str, Any] = {}
    for name, value in namespaces.items():
        if name.startswith("_"):
            continue
        entries = value if isinstance(value, list) else [value]
        if {dict, list}.isdisjoint(map(type, entries)):
            features[f"{prefix}{name}"] = value
            continue
        entry_prefix = "" if name == unprefixed_namespace else f"{prefix}{name}."
        for entry in entries:
            if isinstance(entry, dict):
                features |= _flatten_features(entry, unprefixed_namespace, entry_prefix)
    return features


def _is_user_id_path(path: str) -> bool:
    return path.lower().rpartition(".")[2] in _USER_ID_FIELDS or path.lower().endswith("user.id")


def _parse_action(actions: list[dict[str, Any]], action_index: int) -> dict[str, Any]:
    """Return the action's `item_id`, and a column with the reserved prefix for each feature.

    The id is its id field if it has one, or else its one-based number.
    """
    if action_index < 0:
        raise IndexError(f"no action was chosen (action index {action_index})")
    action = {
        name: dict(value) if isinstance(value, dict) else value
        for name, value in actions[action_index].items()
    }
    namespaces = [action, *(value for value in action.values() if isinstance(value, dict))]
    id_values = (
        namespace.pop(name)
        for namespace in namespaces
        for name in _ITEM_ID_FIELDS
        if isinstance(namespace.get(name), str | int)
    )
    columns = {"item_id": to_text(next(id_values, action_index + 1))}
    for path, value in _flatten_features(action, _FEATURE_NAMESPACE).items():
        columns[CANDIDATE_FEATURE_PREFIX + path] = value
    return columns
