"""Settings that describe the input files."""

import codecs
from typing import Literal

from pydantic import Field, field_validator

from localecb.scenario.section import FieldName, Section


class Files(Section):
    """How log files are parsed."""

    encoding: str = "utf-8"
    """Text encoding of CSV files."""
    header: list[str] | None = None
    """Column names, for a CSV file that has no header row."""
    date_order: Literal["day-first", "month-first"] | None = None
    """How to parse dates such as 01/02/2024. Required only if the log leaves it ambiguous."""
    max_rejected: float = Field(default=0.05, ge=0, le=1)
    """Maximum fraction of rejected rows. Above it, reading stops with an error."""

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str) -> str:
        try:
            codecs.lookup(encoding)
        except LookupError:
            raise ValueError(f"unknown encoding {encoding!r}") from None
        return encoding


class Columns(Section):
    """The names of the log's columns."""

    user_id: str | None = "user_id"
    """Column of user ids. Rows without one are anonymous; set null if all are."""
    item_id: str = "item_id"
    """Column of item ids."""
    timestamp: str = "timestamp"
    """Column of event times."""
    reward: str | None = "reward"
    """Column of rewards. If the log has none, or if null, every row is a positive."""
    position: str = "position"
    """Column of the slot in which the item was shown."""
    propensity: str = "propensity"
    """Column of the logging policy's probability of showing the item in that slot."""
    request_id: str = "request_id"
    """Column of the id that the rows of one slate share."""
    interface: str = "interface"
    """Column of the interface, such as search, on which the item was shown."""
    utc_offset: str = "utc_offset"
    """Column of the minutes by which local time is ahead of UTC."""
    amount: str = "amount"
    """Column of the money spent, which weights a positive in the user's explicit preference."""
    context: list[FieldName] | None = None
    """Context columns. Unset: all but item attributes, candidate features and row ids."""
    numeric: list[FieldName] = []
    """Context columns that are numeric, not categorical. Inferred if `context` is unset."""
    item_attributes: list[FieldName] = []
    """Columns that describe the item. Inferred if `context` is unset."""
    candidate_features: list[FieldName] | None = None
    """Columns that describe the row's item in that request, such as its price. Unset: inferred."""


class Items(Section):
    """The table of item attributes."""

    path: str | None = None
    """A table of item attributes. A relative path is also searched in the log's directory."""
    id: str = "item_id"
    """The item table's id column."""
    arm: FieldName | None = None
    """Rank this attribute's values (the first, if it lists several) instead of the items."""


class Users(Section):
    """The table of user profiles."""

    path: str | None = None
    """A table of user profiles. A relative path is also searched in the log's directory."""
    id: str = "user_id"
    """The user table's id column."""


class Embeddings(Section):
    """The sources of user and item embeddings."""

    users: str | None = None
    """Parquet file with `user_id` and `embedding`. Unset: the mean of the user's items."""
    items: str | None = None
    """Parquet file with `item_id` and `embedding`. Unset: derived from the history."""
    dimensions: int = Field(default=25, ge=2, le=256)
    """Dimension of derived embeddings. Embeddings from a file keep the file's dimension."""


class Interfaces(Section):
    """How feedback from other interfaces is converted to feedback on the service's items."""

    links: str | None = None
    """A table of `source_id`, `item_id` and `reviews` that links venues to the service's items."""
    min_reviews: int = Field(default=2, ge=1)
    """Minimum number of reviews for a link to be used."""
    service: list[str] = ["service"]
    """Values of `interface` that denote the service itself. An empty value does too."""
    service_rate: float | None = Field(default=None, gt=0, le=1)
    """Click rate to which other interfaces are downsampled. Unset: the service's, from the log."""
    slots: int | None = Field(default=None, ge=1, le=1000)
    """Slate length onto which other interfaces' ranks map. Unset: the service's, from the log."""


class Augment(Section):
    """How `localecb augment` prompts an LLM, and how training uses its simulated choices."""

    model: str = "Qwen/Qwen2.5-1.5B-Instruct"
    """A Hugging Face model or directory to run in-process, or the model's name at `endpoint`."""
    endpoint: str | None = Field(default=None, pattern=r"^https?://[^@]+$")
    """An OpenAI-compatible base URL. Its API key, if any, is read from `LOCALECB_LLM_KEY`."""
    encoder: str = "sentence-transformers/all-mpnet-base-v2"
    """The sentence encoder, which always runs in-process."""
    subject: str = "places and things to do"
    """A description of the items, which is inserted into the prompts."""
    groups: int = Field(default=64, ge=1)
    """Number of groups of similar users. The LLM is prompted per group, not per user."""
    candidates: int = Field(default=20, ge=2, le=100)
    """Number of items that BPR proposes for each choice."""
    choices: int = Field(default=3, ge=1, le=20)
    """Number of items that the LLM selects for each group and period."""
    concurrency: int = Field(default=8, ge=1, le=256)
    """Maximum number of concurrent prompts."""
    warm_start: str | None = None
    """A log of simulated choices, written by `augment`, on which the rankers are pretrained."""
    warm_rows: int | None = Field(default=None, ge=1)
    """Maximum number of rows to use from `warm_start`. Unset: all."""
