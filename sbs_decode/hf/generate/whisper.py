"""Whisper, whose `generate` loops over windows of audio and retries them. A sample covers one window."""

from typing import Any

from sbs_decode.errors import InputError, UnsupportedSettingError
from sbs_decode.hf.generate.settings import passed_or_default

_NEED_THE_LOOP = (
    "compression_ratio_threshold",
    "logprob_threshold",
    "no_speech_threshold",
    "return_segments",
    "return_token_timestamps",
)


def for_one_window(model: Any, arguments: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The further arguments of a single pass over a single window. What that would not settle is refused."""
    features = arguments.get("inputs", arguments.get("input_features"))
    window = 2 * model.config.max_source_positions
    if features is not None and features.shape[-1] > window:
        raise InputError(
            f"the audio has {features.shape[-1]} frames, and a sample covers one window of {window} "
            f"({window / 100:g} s): cut it into windows and pass them as a batch"
        )
    for name in _NEED_THE_LOOP:
        if (value := passed_or_default(name, model, arguments)) is not None and value is not False:
            raise UnsupportedSettingError(
                f"`{name}` cannot be used when sampling without replacement: it needs Whisper's own loop"
            )
    is_one_pass = passed_or_default("force_unique_generate_call", model, arguments)
    if passed_or_default("return_timestamps", model, arguments) and not is_one_pass:
        raise InputError(
            "with `return_timestamps`, Whisper decodes again from the last timestamp, which a sample cannot: "
            "pass `force_unique_generate_call=True` to sample its first pass alone"
        )
    # Whisper ignores the temperature in a config.
    return {"force_unique_generate_call": True, "temperature": settings["temperature"]}
