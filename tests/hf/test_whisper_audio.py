import copy
import wave
from pathlib import Path

import pytest
import torch
from toys import drawn
from transformers import WhisperForConditionalGeneration, WhisperProcessor, pipeline

import sbs_decode
from sbs_decode.errors import UnsupportedError

pytestmark = pytest.mark.download


@pytest.fixture(scope="module")
def model():
    return WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")


@pytest.fixture(scope="module")
def processor():
    return WhisperProcessor.from_pretrained("openai/whisper-tiny")


@pytest.fixture(scope="module")
def audio():
    with wave.open(str(Path(__file__).parent / "data" / "young_man.wav")) as clip:
        return torch.frombuffer(bytearray(clip.readframes(clip.getnframes())), dtype=torch.int16) / 2**15


@pytest.fixture(scope="module")
def features(processor, audio):
    return processor(audio.numpy(), sampling_rate=16_000, return_tensors="pt").input_features


@pytest.fixture(scope="module")
def encoded(model, features):
    with torch.no_grad():
        return model.model.encoder(features)


@pytest.fixture(scope="module")
def samples(model, features):
    sbs_decode.install()
    settings = {"num_beams": 4, "seed": [0], "temperature": 0.5, "language": "en", "max_new_tokens": 20}
    return model.generate(features, strategy="stochastic_beam", return_dict_in_generate=True, **settings)


@torch.no_grad()
def test_four_distinct_transcripts_rescore(model, processor, encoded, samples):
    texts = processor.batch_decode(samples.sequences, skip_special_tokens=True)
    assert len(set(texts)) == 4
    assert all("young man" in text for text in texts)

    prompt = samples.sequences[0, : -samples.tokens.shape[2]].tolist()
    for tokens, log_prob in zip(drawn(samples)[0], samples.log_probs[0].tolist(), strict=True):
        ids = torch.tensor([[*prompt, *tokens[:-1]]])
        logits = model(encoder_outputs=encoded, decoder_input_ids=ids, use_cache=False).logits[
            0, -len(tokens) :
        ]
        logits[:, model.generation_config.suppress_tokens] = -torch.inf
        logits[0, model.generation_config.begin_suppress_tokens] = -torch.inf
        expected = (logits / 0.5).log_softmax(-1)[range(len(tokens)), list(tokens)].sum()
        assert log_prob == pytest.approx(float(expected), abs=1e-3)


def test_settings_in_a_config_apply_and_the_language_is_detected(model, encoded, samples):
    config = type(model.generation_config)(do_sample=True, temperature=0.5, max_new_tokens=3)
    head = sbs_decode.sample(model, encoder_outputs=encoded, k=1, seed=[0], generation_config=config)
    assert head.settings["temperature"] == 0.5
    assert head.settings["suppress_tokens"] == model.generation_config.suppress_tokens
    assert torch.equal(head.sequences[0], samples.sequences[0, :7])
    assert torch.allclose(head.token_log_probs[0, 0], samples.token_log_probs[0, 0, :3], atol=1e-3)


def test_timestamps_of_one_pass(model, encoded):
    options = {"return_timestamps": True, "force_unique_generate_call": True, "language": "en"}
    samples = sbs_decode.sample(model, encoder_outputs=encoded, k=2, seed=0, max_new_tokens=3, **options)
    assert (samples.tokens[..., 0] > model.generation_config.no_timestamps_token_id).all()


def test_the_pipeline_takes_one_transcript_and_refuses_to_lose_others(model, processor, audio, samples):
    sbs_decode.install()
    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
    transcribe = pipeline("automatic-speech-recognition", copy.deepcopy(model), device="cpu", **parts)
    settings = {"strategy": "stochastic_beam", "seed": [0], "temperature": 0.5, "language": "en"}
    for several in ({"num_return_sequences": 3}, {"num_beams": 3}, {"k": 1, "repeats": 3}):
        with pytest.raises(UnsupportedError, match=r"one output per input.* 3 drawn"):
            transcribe(audio.numpy(), generate_kwargs=settings | several)
    one = transcribe(
        audio.numpy(), generate_kwargs=settings | {"num_return_sequences": 1, "max_new_tokens": 20}
    )
    assert one["text"] == samples.texts(processor)[0][0]


def test_long_audio_is_refused(model, features):
    with pytest.raises(ValueError, match=r"6000 frames.*30 s"):
        sbs_decode.sample(model, features.repeat(1, 1, 2), k=4, return_timestamps=True)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("return_timestamps", True),
        ("return_token_timestamps", True),
        ("return_segments", True),
        ("logprob_threshold", 0.0),
        ("no_speech_threshold", 0.6),
        ("compression_ratio_threshold", 1.35),
        ("temperature", (0.2, 0.4)),
    ],
)
def test_options_that_need_whispers_loop_are_refused(model, features, name, value):
    with pytest.raises(ValueError, match=name):
        sbs_decode.sample(model, input_features=features, k=4, **{name: value})
