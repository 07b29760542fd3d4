"""Scores from the cached, batched search equal a plain forward pass, whatever the architecture."""

import architecture_checks as checks
import pytest
import torch
import transformers
from tiny_media_models import UNUSED_TOKENS, captioner
from tiny_models import VOCAB_SIZE, observe, random_prompts, tiny_model
from toys import assert_rescores, drawn, padded_batch
from transformers import AutoModelForImageTextToText, AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq

from sbs_decode import optimize, sample
from sbs_decode.hf import compat
from sbs_decode.hf.engine import linear
from sbs_decode.hf.quirks import quirks
from sbs_decode.strategies.stochastic_beam import stochastic_beam

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
SEQ2SEQ = {"auto_class": AutoModelForSeq2SeqLM}
ARCHITECTURES = {
    "rotary, grouped queries": ("llama", {}),
    "rotary, wide": ("qwen3", WIDE),
    "eager attention": ("llama", {"attn_implementation": "eager"}),
    "eager attention on views of the keys": ("gpt_neox_japanese", {}),
    "partly rotary": ("gpt_neox", {}),
    "multi-query": ("falcon", {}),
    "latent attention": ("deepseek_v3", {}),
    "learned positions": ("gpt2", {}),
    "learned positions with an offset": ("opt", {}),
    "learned positions that count padding": ("bart", {}),
    "ALiBi": ("bloom", {}),
    "ALiBi, fused": ("mpt", {}),
    "soft-capping": ("gemma2", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
    "window of 4": ("mistral", {}),
    "window that leaves the shared prompt": ("mistral", {"sliding_window": 68}),
    "window wider than the text": ("mistral", {"sliding_window": 100}),
    "windows and full layers": ("gemma3_text", {}),
    "experts": ("mixtral", {}),
    "experts and attention sinks": ("gpt_oss", {}),
    "state space": ("mamba", {}),
    "state space 2": ("mamba2", {}),
    "convolution hybrid": ("lfm2", {}),
    "state-space hybrid": ("jamba", {}),
    "both in one layer": ("falcon_h1", {}),
    "linear attention in its own cache": ("minimax", {}),
    "state on modules": ("recurrent_gemma", {}),
    "recurrent": ("rwkv", {}),
    "no cache": ("openai-gpt", {}),
    "relative positions": ("t5", SEQ2SEQ),
    "relative positions, wide": ("t5", SEQ2SEQ | {"d_model": 256, "d_ff": 256, "d_kv": 64}),
    "Marian": ("marian", SEQ2SEQ),
    "mBART": ("mbart", SEQ2SEQ),
    "M2M100 and NLLB": ("m2m_100", SEQ2SEQ),
}
IMAGE = VOCAB_SIZE - 1
PATCHES = {"image_size": 8, "patch_size": 4}


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def assert_plain(model, inputs, samples):
    assert all(len(set(sequences)) == 3 for sequences in drawn(samples))
    expected = checks.plain_media_log_probs(model, inputs, samples)
    torch.testing.assert_close(samples.log_probs, expected, rtol=0, atol=checks.TOLERANCE)


@pytest.fixture(params=["pool", "masked", "rows, optimized"])
def prepare(request, monkeypatch):
    with checks.preferring(request.param.split(",")[0]):
        if "optimized" not in request.param:
            yield lambda model: model
        else:
            monkeypatch.setattr(linear, "_MIN_WEIGHTS", 0)  # or tiny layers would stay on the default path
            yield optimize


@pytest.mark.parametrize("feature", ARCHITECTURES)
def test_padded_batches_rescore(feature, prepare):
    model_type, options = ARCHITECTURES[feature]
    model = prepare(tiny_model(model_type, **options))
    for lengths, new_tokens in [((2, 7, 2), 12), ((66, 70), 5)]:
        prompts = random_prompts(*lengths)
        samples = sample(model, **padded_batch(model, prompts), k=3, seed=0, max_new_tokens=new_tokens)
        assert_rescores(model, prompts, samples, tolerance=1e-3)


@pytest.mark.skipif(not linear.IS_X86, reason="needs an x86 CPU")
def test_wide_layers_take_the_fast_path():
    model, classes = tiny_model("qwen3", **WIDE), set()
    layer = model.model.layers[0].mlp.up_proj
    observe(layer, lambda module, *_: classes.add(module.forward.func))
    sample(model, torch.tensor([[3, 4]]), k=2, max_new_tokens=2)
    assert classes == {linear._unpacked}


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bamba", "zamba2", "xlm", "t5", "marian", "fsmt"])
def test_rescore_its_gradient_and_extend(model_type):
    model = tiny_model(model_type, **SEQ2SEQ if model_type in ("t5", "marian", "fsmt") else {})
    prompts = random_prompts(2, 5)
    inputs = padded_batch(model, prompts)
    samples = sample(model, **inputs, k=3, seed=0, max_new_tokens=5)
    plain_total = (
        None
        if model_type in ("zamba2", "xlm", "fsmt")
        else lambda: checks.plain_text_total(model, prompts, samples)
    )
    checks.assert_rescore_and_gradient(model, inputs, samples, plain_total)
    checks.assert_extends(model, inputs, samples)


@pytest.mark.parametrize(
    ("model_type", "rope_type"), [("phi3", "longrope"), ("llama", "longrope"), ("llama", "dynamic")]
)
def test_rescore_follows_rotary_frequencies_that_change_on_the_way(model_type, rope_type):
    factors = {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "original_max_position_embeddings": 8}
    rope = {"rope_type": rope_type, "rope_theta": 1e4, "factor": 4.0} | (
        factors if rope_type == "longrope" else {}
    )
    limit = "original_max_position_embeddings" if model_type == "phi3" else "max_position_embeddings"
    model = tiny_model(model_type, rope_parameters=rope, **{limit: 8})
    inputs = padded_batch(model, random_prompts(6, 4))
    samples = sample(model, **inputs, k=3, seed=0, max_new_tokens=6, min_new_tokens=6)
    checks.assert_rescore_and_gradient(model, inputs, samples)
    checks.assert_extends(model, inputs, samples, min_new_tokens=6)


def test_flex_attention_shares_a_long_prompt():
    model, prompts = tiny_model("llama", attn_implementation="flex_attention"), random_prompts(66, 70)
    samples = sample(model, **padded_batch(model, prompts), k=3, seed=0, max_new_tokens=4)
    assert model.config._attn_implementation == "flex_attention"
    assert_rescores(tiny_model("llama"), prompts, samples)


def test_a_window_slides_past_the_whole_shared_prompt():
    model, prompts = tiny_model("mistral", sliding_window=66), random_prompts(64, 70)
    samples = sample(model, **padded_batch(model, prompts), k=3, seed=0, max_new_tokens=90, eos_token_id=None)
    for row, prompt in enumerate(prompts):
        tokens = samples.tokens[row]
        logits = model(torch.cat([torch.tensor([prompt] * 3), tokens], 1)).logits[:, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1).gather(2, tokens[..., None])[..., 0]
        assert torch.allclose(samples.token_log_probs[row].float(), expected, atol=1e-4)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "mamba", "recurrent_gemma", "bart"])
@pytest.mark.parametrize("lengths", [(3, 5), (66, 70)])
def test_a_search_can_start_again_on_one_prefill(model_type, lengths):
    def second_search(engine, keys, k):
        stochastic_beam(engine, keys + 1, k + 2)
        return stochastic_beam(engine, keys, k)

    model = tiny_model(model_type)
    arguments = padded_batch(model, random_prompts(*lengths)) | {"k": 3, "seed": 0, "max_new_tokens": 5}
    again, fresh = sample(model, strategy=second_search, **arguments), sample(model, **arguments)
    assert torch.equal(again.tokens, fresh.tokens)
    assert torch.allclose(again.log_probs, fresh.log_probs)


def test_an_input_is_unaffected_by_a_neighbour_that_switches_long_rope():
    factors = {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    model = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=12)
    prompts = random_prompts(3, 14)
    assert_rescores(
        model, prompts, sample(model, **padded_batch(model, prompts), k=3, seed=0, max_new_tokens=5)
    )


def speech_to_text():
    model = tiny_model("speech_to_text", AutoModelForSpeechSeq2Seq, conv_channels=16)
    mask = (torch.arange(20) < torch.tensor([[20], [12]])).long()
    return model, {"input_features": randn(2, 20, 80), "attention_mask": mask}


def vision_encoder_decoder():
    encoder = tiny_model("vit", transformers.AutoModel, **PATCHES)
    decoder = tiny_model("gpt2", add_cross_attention=True)
    model = transformers.VisionEncoderDecoderModel(encoder=encoder, decoder=decoder).eval()
    model.generation_config = decoder.generation_config
    return model, {"pixel_values": randn(2, 3, 8, 8)}


def llava():
    model = tiny_model("llava", AutoModelForImageTextToText, vision_config=PATCHES, image_token_index=IMAGE)
    prompts = [[3, *[IMAGE] * 4, 5], [6, 7, 8, *[IMAGE] * 4, 9]]
    return model, padded_batch(model, prompts) | {"pixel_values": randn(2, 3, 8, 8)}


def qwen2_vl():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
    parts = {"text_config": {"rope_parameters": rope}, "vision_config": {"depth": 1, "patch_size": 2}}
    model = tiny_model("qwen2_vl", AutoModelForImageTextToText, image_token_id=IMAGE, **parts)
    inputs = padded_batch(model, [[3, *[IMAGE] * 4, 5], [6, 7, 8, *[IMAGE] * 4, 9]])
    return model, inputs | {
        "mm_token_type_ids": (inputs["input_ids"] == IMAGE).int(),
        "pixel_values": randn(32, 24),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * 2),
    }


@pytest.mark.parametrize("build", [speech_to_text, vision_encoder_decoder, llava, qwen2_vl])
def test_speech_and_images_rescore(build, prepare):
    model, inputs = build()
    for _ in range(2):  # the first call must leave nothing behind
        samples = sample(prepare(model), **inputs, k=3, seed=0, max_new_tokens=6, suppress_tokens=[0, IMAGE])
    assert_plain(model, inputs, samples)


@pytest.mark.parametrize("model_type", ["blip", "blip-2", "instructblip", "git", "llava", "pix2struct"])
def test_captioners_rescore_with_the_whole_gradient_and_extend(model_type):
    model, inputs = captioner(model_type)
    if compat.transformers_version() < quirks(model).min_transformers:
        pytest.skip("this version of transformers is refused")
    samples = sample(model, **inputs, k=3, seed=0, max_new_tokens=5, suppress_tokens=UNUSED_TOKENS)
    assert_plain(model, inputs, samples)
    checks.assert_extends(model, inputs, samples, suppress_tokens=UNUSED_TOKENS)
    checks.assert_rescore_and_gradient(
        model, inputs, samples, lambda: checks.plain_media_log_probs(model, inputs, samples).sum()
    )


def test_images_without_a_cache_are_refused():
    model, inputs = llava()
    with pytest.raises(ValueError, match="use_cache=True"):
        sample(model, **inputs, k=2, max_new_tokens=3, use_cache=False)


def test_a_model_that_goes_on_to_speak_is_refused_but_gives_text():
    small = dict.fromkeys(("upsample_initial_channel", "unit_embed_dim", "lang_embed_dim"), 32)
    small |= {f"{part}_layers": 1 for part in ("speech_encoder", "t2u_encoder", "t2u_decoder")}
    small |= {f"t2u_{part}_ffn_dim": 32 for part in ("encoder", "decoder")}
    model = tiny_model("seamless_m4t_v2", transformers.AutoModel, **small)
    for table in ("text_decoder_lang_to_code_id", "t2u_lang_code_to_id", "vocoder_lang_code_to_id"):
        setattr(model.generation_config, table, {"fra": 4})
    arguments = {"input_ids": torch.tensor([[3, 4, 5]]), "tgt_lang": "fra", "k": 3, "max_new_tokens": 3}

    with pytest.raises(NotImplementedError, match="goes on after decoding"):
        sample(model, **arguments)
    assert len(set(drawn(sample(model, **arguments, generate_speech=False))[0])) == 3


def test_a_model_with_its_own_loop_is_refused():
    class OwnLoop(transformers.LlamaForCausalLM):
        def generate(self, input_ids, **kwargs):
            return self(input_ids).logits.argmax(-1)

    with pytest.raises(NotImplementedError, match="OwnLoop has its own decoding loop"):
        sample(OwnLoop(tiny_model("llama").config), torch.tensor([[3]]), k=2)


def test_an_override_that_replaces_a_setting_is_refused():
    class TopFive(transformers.LlamaForCausalLM):
        def generate(self, *args, **kwargs):
            return super().generate(*args, **kwargs | {"top_k": 5})

    with pytest.raises(NotImplementedError, match="replaces `top_k`"):
        sample(TopFive(tiny_model("llama").config), torch.tensor([[3]]), k=2, max_new_tokens=2)


def test_a_model_with_a_known_fault_in_old_transformers_is_refused(monkeypatch):
    model = tiny_model("doge")
    # Importing its processors makes transformers replace its own module, so there can be two.
    monkeypatch.setattr("sbs_decode.hf.compat.transformers.__version__", "5.17.0")
    with pytest.raises(NotImplementedError, match=r"needs transformers 5\.27"):
        sample(model, torch.tensor([[3]]), k=2, max_new_tokens=2)
