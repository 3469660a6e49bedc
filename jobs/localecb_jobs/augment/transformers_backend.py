"""A backend that runs a transformers model in this process, on a GPU if there is one.

It decodes the response's JSON one field at a time, so even a small model matches the schema.
Options are scored by likelihood after one shared prefix, and need not be listed in the prompt.
"""

from collections.abc import Sequence
from typing import Any

import torch

from localecb.scenario.data import Augment
from localecb_jobs.augment.prompts import Prompt, Response, ResponseField, to_json

_MAX_FREE_TEXT_TOKENS = 12


class TransformersBackend:
    """Loads `augment.model`, and generates responses by constrained decoding."""

    def __init__(self, settings: Augment) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        dtype = torch.bfloat16 if self._device == "cuda" else torch.float32
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            settings.model, padding_side="left"
        )
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            settings.model, dtype=dtype
        )
        self._model.to(self._device).eval()

    @torch.inference_mode()
    def generate_responses(self, prompts: Sequence[Prompt]) -> list[Response | OSError | None]:
        """Return one response per prompt. All `prompts` must have the same kinds of fields."""
        responses: list[Response] = [{} for _ in prompts]
        for fields in zip(*(prompt.fields for prompt in prompts), strict=True):
            prefixes = list(map(self._build_prefix, prompts, responses, fields, strict=True))
            values = (
                map(self._choose_options, prefixes, fields, strict=True)
                if fields[0].options
                else self._generate_free_text(prefixes)
            )
            for response, field, value in zip(responses, fields, values, strict=True):
                response[field.name] = value
        return [
            prompt.parse_response(to_json(response))
            for prompt, response in zip(prompts, responses, strict=True)
        ]

    def _build_prefix(
        self, prompt: Prompt, partial_response: Response, field: ResponseField
    ) -> str:
        """Return the chat text, followed by the response's JSON up to the value of `field`."""
        text = prompt.text
        for special_token in self._tokenizer.all_special_tokens:
            text = text.replace(special_token, " ")
        messages = [
            {"role": "system", "content": "Reply in JSON."},
            {"role": "user", "content": text},
        ]
        chat = self._tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        template = to_json(partial_response | {field.name: [""] if field.choice_count else ""})
        return chat + template[: template.rindex('"')]

    def _tokenize_texts(self, texts: list[str], **options: Any) -> Any:
        encoded = self._tokenizer(
            texts, return_tensors="pt", padding=True, add_special_tokens=False, **options
        )
        return encoded.to(self._device)

    def _generate_free_text(self, prefixes: list[str]) -> list[str]:
        """Continue each of `prefixes` greedily, up to the closing quote."""
        inputs = self._tokenize_texts(prefixes)
        tokens = self._model.generate(
            **inputs, max_new_tokens=_MAX_FREE_TEXT_TOKENS, do_sample=False
        )
        texts = self._tokenizer.batch_decode(
            tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True
        )
        return [text.partition('"')[0].strip() for text in texts]

    def _choose_options(self, prefix: str, field: ResponseField) -> str | list[str]:
        """Return the options with the highest log-likelihood per token after `prefix`."""
        prefix_output = self._model(**self._tokenize_texts([prefix]), logits_to_keep=1)
        options = self._tokenize_texts(
            [to_json(option)[1:-1] for option in field.options], padding_side="right"
        )
        cache = prefix_output.past_key_values
        cache.batch_repeat_interleave(len(field.options))
        later_logits = self._model(options.input_ids, past_key_values=cache).logits[:, :-1]
        first_logits = prefix_output.logits.expand(len(later_logits), -1, -1)
        logits = torch.cat([first_logits, later_logits], 1).float()
        log_likelihoods = logits.log_softmax(-1).gather(-1, options.input_ids[..., None])[..., 0]
        scores = (log_likelihoods * options.attention_mask).sum(1) / options.attention_mask.sum(1)
        ranked = [field.options[index] for index in scores.argsort(descending=True).tolist()]
        return ranked[: field.choice_count] if field.choice_count else ranked[0]
