"""ComfyUI's own encoders at the fixtures' sizes. Only configs change, never detection."""

import functools
import importlib
import inspect
from dataclasses import dataclass, field

import comfy.clip_model
import comfy.sd
import comfy.text_encoders.t5
import pytest
import tokenizers
import torch
import transformers
from gguf import GGMLQuantizationType as Type

from fixtures.models import LM_SIZES, T5_SIZES

from .files import Model, sizes
from .originals import FIXTURES, projector_of, seeded
from .places import COMFYUI

TOKENIZERS = COMFYUI / "comfy/text_encoders"
VOCABULARY = 128  # No fixture has fewer tokens.
LM = LM_SIZES | dict(head_dim=16)
T5 = T5_SIZES


def comfy_encoder(path):
    """`module.name` in comfy.text_encoders. Skips the test on a ComfyUI from before it."""
    module, name = path.split(".")
    if importlib.util.find_spec(f"comfy.text_encoders.{module}"):
        found = getattr(importlib.import_module(f"comfy.text_encoders.{module}"), name, None)
        if found is not None:
            return found
    pytest.skip(f"this ComfyUI has no {path}")


def override(monkeypatch, target, fields):
    if isinstance(target, dict):
        for key, value in fields.items():
            monkeypatch.setitem(target, key, value)
        return
    original = target.__init__

    def with_json_config(self, config, *args, **kwargs):
        original(self, config | fields, *args, **kwargs)

    def with_fields(self, *args, **kwargs):
        original(self, *args, **kwargs)
        vars(self).update(fields)

    if target.__name__ == "Qwen2VLVisionTransformer":
        monkeypatch.setattr(
            target, "__init__", lambda self, **kwargs: original(self, **kwargs | fields)
        )
    else:
        monkeypatch.setattr(
            target,
            "__init__",
            with_json_config if issubclass(target, torch.nn.Module) else with_fields,
        )


def stand_in_for_llamas_tokenizer(monkeypatch):
    """A checkout without large files lacks it. The tests fold the ids anyway."""
    if not (TOKENIZERS / "llama_tokenizer/tokenizer.json").exists():
        other = transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(FIXTURES / "vocabularies/llama-bpe.json")
        )
        other.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<|begin_of_text|> $A", special_tokens=[("<|begin_of_text|>", 0)]
        )
        tokenizer_class = comfy_encoder("hunyuan_video.LlamaTokenizerFast")
        monkeypatch.setattr(tokenizer_class, "from_pretrained", lambda *_, **__: other)


@dataclass
class Case:
    """A fixture, grown until ComfyUI detects it as `detected`, and the configs that then fit it."""

    fixture: str
    type: str
    detected: str
    configs: dict
    grow: object = None
    grow_projector: object = None
    tokenize: dict = field(default_factory=dict)

    def shrink_comfyui(self, monkeypatch):
        if self.detected not in comfy.sd.TEModel.__members__:
            pytest.skip(f"this ComfyUI has no {self.detected}")
        for path, fields in self.configs.items():
            override(monkeypatch, comfy_encoder(path), fields)
        # A checkout without large files lacks Qwen3.5's vocabulary. The ids are folded anyway.
        if self.fixture == "qwen3.5" and not (TOKENIZERS / "qwen35_tokenizer/vocab.json").exists():
            other = transformers.Qwen2Tokenizer.from_pretrained(TOKENIZERS / "qwen25_tokenizer")
            monkeypatch.setattr(
                transformers.Qwen2Tokenizer, "from_pretrained", lambda *_, **__: other
            )
        if self.fixture == "llama":
            stand_in_for_llamas_tokenizer(monkeypatch)

    def model(self):
        model = Model.fixture(self.fixture)
        return self.grow(model) if self.grow else model

    def install(self, folder, monkeypatch, projector=True):
        """Writes model.gguf in Q8_0, and its projector."""
        self.shrink_comfyui(monkeypatch)
        if projector and projector_of(self.fixture):
            tower = Model.fixture(f"mmproj/{self.fixture}")
            (self.grow_projector or (lambda m: m))(tower).quantized(only="blk|mm\\.[02]").write(
                folder / "mmproj.gguf"
            )
        return self.model().quantized().write(folder / "model.gguf")


def deeper(model):
    """A wrapper that reads the last layer but one wants three."""
    return model.with_blocks(3)


def wide(width, **more):
    return lambda model: model.resized(sizes(width, **more)).set(embedding_length=width)


def large_t5(fixture, type_name, detected, width, mlp, **fields):
    """ComfyUI 0.8.0 tells these by their width, and later ones by their feed-forward size."""
    by_mlp = "10240" in inspect.getsource(comfy.sd.detect_te_model)
    width, mlp = (32, mlp) if by_mlp else (width, 32)
    config = T5 | dict(num_layers=24, d_model=width, d_ff=mlp, **fields)
    return Case(
        fixture,
        type_name,
        detected,
        {"t5.T5": config},
        lambda m: wide(width, mlp=mlp)(m).with_blocks(24),
    )


def qwen25(keys):
    return lambda m: m.resized(sizes(queries=2 * keys, keys=keys))


def repeated_t5(model):
    return model.with_blocks(24)


def repeated(count, period):
    return lambda model: model.with_blocks(count, lambda block: block % period)


def gemma4_e2b(model):
    model.with_blocks(35, lambda block: block % 2 + 2 * (block >= 15)).set(
        attention__shared_kv_layers=20
    )
    per_layer = {
        "per_layer_token_embd": lambda s: (416, 35 * 8),
        "per_layer_model_proj": lambda s: (35 * 8, 32),
    }
    for name in [name for name in model.tensors if "attn_q_norm" in name]:
        model.tensors[name] /= 4  # Gemma 4 leaves scaling its queries to this norm.
    # Its rows are not whole blocks here. A float32 table would widen a bfloat16 generation.
    return model.resized(per_layer).quantized(Type.BF16, only="per_layer_token_embd")


def gemma4_large(count):
    def grow(model):
        repeated(count, 2)(model).set(
            attention__sliding_window_pattern=[True, False] * (count // 2)
        )
        # At full strength, so many random layers magnify float32's rounding thousands of times.
        for name, tensor in model.tensors.items():
            if "attn_q_norm" in name or ".post_" in name:
                model.tensors[name] = tensor / 4
            elif "layer_output_scale" in name:
                model.tensors[name] = 1 + tensor / 64
        return model

    return grow


def with_slow_decay(model):
    """Qwen3.5's random gates forget the state at each token. The norm after it then magnifies
    float32's rounding a hundred times, wherever a query is at right angles to its own key.
    """
    for name in [name for name in model.tensors if name.endswith("ssm_dt.bias")]:
        model.tensors[name] -= 6
    return model


def tower_output(width):
    return lambda model: model.resized({r"mm\.2|deepstack.*fc2": lambda s: (width, *s[1:])})


THREE = LM | dict(num_hidden_layers=3)
TOWER = dict(hidden_size=16, num_heads=2, intermediate_size=64, depth=3, num_position_embeddings=36)
SIGLIP = dict(
    hidden_size=16,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    image_size=64,
    patch_size=4,
)
VL = LM | dict(rope_dims=[4, 2, 2])
VL_TOWER = TOWER | dict(depth=12, intermediate_size=32, deepstack_visual_indexes=[2, 11])
GEMMA4 = LM | dict(global_head_dim=32, sliding_attention=[512, False], suppress_tokens=[])
GEMMA4_TOWER = dict(
    hidden_size=16,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    head_dim=8,
    position_embedding_size=128,
)


def vl_tower(size):
    return {"qwen3vl.QWEN3VL_VISION": {size: VL_TOWER}}


CASES = {
    "t5-base": Case("t5-v1.0", "stable_audio", "T5_BASE", {"t5.T5": T5}),
    "t5-xxl": large_t5("t5", "chroma", "T5_XXL", 4096, 10240),
    "t5-xxl-old": Case(
        "t5-v1.0", "cosmos", "T5_XXL_OLD", {"t5.T5": T5 | dict(num_layers=24)}, repeated_t5
    ),
    "umt5-xxl": large_t5("umt5", "wan", "T5_XXL", 4096, 10240),
    "umt5-base": Case("umt5", "ace", "T5_BASE", {"t5.T5": T5}, tokenize=dict(lyrics="")),
    "pile-t5": large_t5("pile-t5", "sd3", "T5_XL", 2048, 5120, vocab_size=416),
    "llama": Case("llama", "hidream", "LLAMA3_8", {"llama.Llama2Config": LM}),
    "mistral": Case(
        "mistral",
        "flux2",
        "MISTRAL3_24B_PRUNED_FLUX2",
        {
            "llama.Mistral3Small24BConfig": LM
            | dict(hidden_size=5120, num_hidden_layers=30, intermediate_size=32)
        },
        lambda model: wide(5120, mlp=32)(model).with_blocks(30),
    ),
    "ministral": Case(
        "ministral",
        "flux2",
        "MINISTRAL_3_3B",
        {"llama.Ministral3_3BConfig": THREE | dict(hidden_size=3072)},
        lambda model: wide(3072)(deeper(model)),
    ),
    "qwen2.5": Case(
        "qwen2",
        "omnigen2",
        "QWEN25_3B",
        {"llama.Qwen25_3BConfig": LM | dict(head_dim=128)},
        qwen25(256),
    ),
    "qwen2.5-vl": Case(
        "qwen2.5-vl",
        "qwen_image",
        "QWEN25_7B",
        {
            "llama.Qwen25_7BVLI_Config": LM | dict(head_dim=256, rope_dims=[32, 48, 48]),
            "qwen_vl.Qwen2VLVisionTransformer": dict(
                hidden_size=16, intermediate_size=64, num_heads=2, num_layers=3
            ),
        },
        qwen25(512),
    ),
    "qwen3-0.6b": Case(
        "qwen3",
        "stable_diffusion",
        "QWEN3_06B",
        {"llama.Qwen3_06BConfig": LM | dict(hidden_size=1024)},
        wide(1024),
    ),
    "qwen3-4b": Case(
        "qwen3",
        "lumina2",
        "QWEN3_4B",
        {"llama.Qwen3_4BConfig": THREE | dict(hidden_size=2560)},
        lambda model: wide(2560)(deeper(model)),
    ),
    "qwen3-vl-4b": Case(
        "qwen3-vl",
        "stable_diffusion",
        "QWEN3VL_4B",
        {"llama.Qwen3VL_4BConfig": VL | dict(hidden_size=2560), **vl_tower("qwen3vl_4b")},
        lambda model: wide(2560)(model).without(r"^output\."),
        tower_output(2560),
    ),
    "qwen3-vl-8b": Case(
        "qwen3-vl", "boogu", "QWEN3VL_8B", {"llama.Qwen3VL_8BConfig": VL, **vl_tower("qwen3vl_8b")}
    ),
    "qwen3-vl-32b": Case(
        "qwen3-vl",
        "minimax",
        "QWEN3VL_32B",
        {
            "llama.Qwen3VL_32BConfig": VL
            | dict(hidden_size=5120, num_hidden_layers=50, intermediate_size=32),
            **vl_tower("qwen3vl_32b"),
        },
        lambda model: wide(5120, mlp=32)(model).with_blocks(52),
        tower_output(5120),
    ),
    "qwen3.5": Case(
        "qwen3.5",
        "stable_diffusion",
        "QWEN35_2B",
        {
            "qwen35.Qwen35Config": LM
            | dict(
                num_hidden_layers=4,
                partial_rotary_factor=0.5,
                mrope_section=[2, 1, 1],
                lm_head=True,
                linear_num_key_heads=2,
                linear_num_value_heads=6,
                linear_key_head_dim=8,
                linear_value_head_dim=16,
            ),
            "qwen35.QWEN35_VISION_DEFAULTS": TOWER,
        },
        with_slow_decay,
    ),
    "gemma2": Case("gemma2", "lumina2", "GEMMA_2_2B", {"llama.Gemma2_2B_Config": THREE}),
    "gemma3-4b": Case(
        "gemma3",
        "lumina2",
        "GEMMA_3_4B_VISION",
        {
            "llama.Gemma3_4B_Config": THREE,
            "llama.Gemma3_4B_Vision_Config": THREE,
            "llama.GEMMA3_VISION_CONFIG": SIGLIP,
        },
        deeper,
    ),
    "gemma3-12b": Case(
        "gemma3",
        "ltxv",
        "GEMMA_3_12B",
        {
            "llama.Gemma3_12B_Config": LM | dict(num_hidden_layers=48),
            "llama.GEMMA3_VISION_CONFIG": SIGLIP,
        },
        repeated(48, 2),
    ),
    "gemma4-e2b": Case(
        "gemma4",
        "stable_diffusion",
        "GEMMA_4_E2B",
        {
            "gemma4.Gemma4_E2B_Config": GEMMA4
            | dict(num_hidden_layers=35, hidden_size_per_layer_input=8),
            "gemma4.GEMMA4_VISION_CONFIG": GEMMA4_TOWER,
            "gemma4.GEMMA4_AUDIO_CONFIG": dict(
                hidden_size=16,
                num_hidden_layers=2,
                num_attention_heads=2,
                intermediate_size=64,
                output_proj_dims=24,
            ),
        },
        gemma4_e2b,
    ),
    "gemma4-12b": Case(
        "gemma4-12b",
        "stable_diffusion",
        "GEMMA_4_12B",
        {
            "gemma4.Gemma4_12B_Config": GEMMA4 | dict(num_hidden_layers=48),
            "gemma4.GEMMA4_UNIFIED_VISION_CONFIG": dict(
                mm_embed_dim=24, output_proj_dims=24, mm_posemb_size=96
            ),
        },
        gemma4_large(48),
        lambda model: model.resized(
            {r"patch_embd\.weight": lambda s: (24, 6912), r"patch_norm\.1": lambda s: (6912,)}
        ),
    ),
    "gpt-oss": Case(
        "gpt-oss",
        "lens",
        "GPT_OSS_20B",
        {
            "gpt_oss.GptOss20BConfig": LM
            | dict(
                num_hidden_layers=24,
                intermediate_size=64,
                num_local_experts=3,
                num_experts_per_tok=2,
            )
        },
        repeated(24, 2),
    ),
}


def small_clip(monkeypatch, layers):
    """CLIP-L (3 layers) or CLIP-G (31) under its original names, with configs to match."""
    original = comfy.clip_model.CLIPTextModel.__init__

    def shrunken(self, config, *args):
        is_l = config["num_hidden_layers"] == 12
        small = dict(
            num_hidden_layers=3 if is_l else 31,
            intermediate_size=32,
            hidden_size=768 if is_l else 32,
            num_attention_heads=2,
        )
        original(self, config | small, *args)

    if comfy.clip_model.CLIPTextModel.__init__.__name__ != "shrunken":
        monkeypatch.setattr(comfy.clip_model.CLIPTextModel, "__init__", shrunken)
        embeddings = comfy.clip_model.CLIPEmbeddings
        monkeypatch.setattr(
            embeddings,
            "__init__",
            functools.partialmethod(embeddings.__init__, vocab_size=VOCABULARY),
        )
    config = dict(
        num_hidden_layers=12 if layers == 3 else 32,
        hidden_act="gelu",
        eos_token_id=2,
        max_position_embeddings=77,
    )
    model = comfy.clip_model.CLIPTextModel(config, torch.float32, "cpu", comfy.ops.manual_cast)
    return {key: seeded(key, value.shape) for key, value in model.state_dict().items()}


def stock_clip(state_dicts, type_name):
    """As ComfyUI's CLIPLoader, whose list has types that are not members of `CLIPType`."""
    return comfy.sd.load_text_encoder_state_dicts(
        [dict(weights) for weights in state_dicts],
        clip_type=getattr(comfy.sd.CLIPType, type_name.upper(), comfy.sd.CLIPType.STABLE_DIFFUSION),
        model_options={"dtype": torch.float32},
    )


def fitted(tokens):
    """ComfyUI's tokens, with its real vocabulary folded into a fixture's."""
    if isinstance(tokens, dict) and "type" not in tokens:
        return {key: fitted(value) if key != "lyrics" else value for key, value in tokens.items()}
    if isinstance(tokens, list):
        return [fitted(item) for item in tokens]
    if isinstance(tokens, tuple) and isinstance(tokens[0], int):
        return (tokens[0] % VOCABULARY, *tokens[1:])
    return tokens


PROMPT = "a photo of a red fox on a blue stone"


def conditioning(clip, tokens=None):
    encoded = clip.encode_from_tokens(tokens or fitted(clip.tokenize(PROMPT)), return_dict=True)
    # HiDream passes Llama's part separately, and zeros for an encoder that it was not given.
    llama = encoded.get("conditioning_llama3", torch.zeros(1))
    return llama if llama.any() else encoded["cond"]


def generated(clip):
    ids = [[(n, 1.0) for n in (2, 9, 20, 30)]]
    name = getattr(clip.cond_stage_model, "clip_name", None)
    return clip.generate({name: ids} if name else ids, do_sample=False, max_length=6)
