"""Reads a JSON body. A field that we lack is refused by name, unless it asks for nothing."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from specserve.errors import InvalidRequest
from specserve.protocol import limits
from specserve.protocol.decoding import check_count

_CANNOT_CHANGE_OUTPUT = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "request_id"}
    | {f"prompt_cache_{name}" for name in ("key", "retention", "options", "breakpoint")}
    | {"id_slot", "timings_per_token"}
    | {"continuous_usage_stats", "include_obfuscation", "cache_control"}
    # What clients add to a reply, and then send back as history.
    | {"annotations", "parsed", "parsed_arguments", "parsed_output", "provider_specific_fields"}
    # These only tune samplers of llama.cpp that must be off.
    | {"mirostat_tau", "mirostat_eta", "xtc_threshold", "dynatemp_exponent"}
    | {f"dry_{name}" for name in ("base", "allowed_length", "penalty_last_n", "sequence_breakers")}
)
# What the clients of OpenAI, vLLM and llama.cpp send to mean "unset", besides null.
_UNSET: Mapping[str, tuple[Any, ...]] = MappingProxyType(
    {
        **dict.fromkeys(("tools", "tool_calls", "functions", "documents", "bad_words"), ([],)),
        **dict.fromkeys(("lora", "logit_bias", "response_format"), ([], {})),
        "function_call": ("none", "auto"),
        **dict.fromkeys(("suffix", "grammar"), ("",)),
        **dict.fromkeys(("best_of", "length_penalty", "typical_p", "tfs_z"), (1,)),
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
        **dict.fromkeys(("n_probs", "n_keep", "min_keep"), (0,)),
        **dict.fromkeys(("echo", "use_beam_search", "early_stopping"), (False,)),
        **dict.fromkeys(("return_tokens_as_token_ids", "post_sampling_probs"), (False,)),
        **dict.fromkeys(("spaces_between_special_tokens", "include_reasoning"), (True,)),
        "top_n_sigma": (-1, 0),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }
)
_KINDS = frozenset({"str", "int", "bool", "float"})


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, value in (("the body", data), *data.items()):  # each bad entry would be an error
            if isinstance(value, list | dict) and name not in ("prompt", "tokens"):
                check_count(name[:200], value, limits.MAX_JSON_ENTRIES)
        return {
            name: value
            for name, value in data.items()
            if name not in _CANNOT_CHANGE_OUTPUT and value not in (None, *_UNSET.get(name, ()))
        }

    @classmethod
    def read(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data)
        except ValidationError as failure:
            errors = failure.errors(include_input=False, include_url=False)
        error = max(errors, key=lambda e: (e["type"] == "extra_forbidden", len(e["loc"])))
        # A union adds the name of the type that it tried.
        path = [str(part) for part in error["loc"] if "[" not in str(part) and part not in _KINDS]
        field = ".".join(path)[:200] or "the body"
        if error["type"] == "extra_forbidden":
            raise InvalidRequest(f"{field} is not supported")
        raise InvalidRequest(f"{field} is not valid: {error['msg']}")
