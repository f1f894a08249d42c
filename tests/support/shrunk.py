"""ComfyUI's own encoders at the fixtures' sizes. Only configs change, never detection."""

import functools
import importlib
from dataclasses import dataclass, field

import comfy.clip_model
import comfy.sd
import comfy.text_encoders.t5
import tokenizers
import torch
import transformers

from fixtures import record
from fixtures.models import MODELS
from fixtures.records import gemma4, qwen, t5

from .files import Model
from .originals import FIXTURES, projector_of, seeded
from .places import COMFYUI
from .versions import comfyui_lacks

TOKENIZERS = COMFYUI / "comfy/text_encoders"
VOCABULARY = 128  # No fixture has fewer tokens.

# For tests that make cases of their own.
LM, T5, VL = record.COMFY_LM, t5.SIZES, qwen.COMFY_VL
GEMMA4, GEMMA4_TOWER = gemma4.COMFY_TEXT, gemma4.TOWER
wide, deeper, vl_tower = record.wide, record.deeper, qwen.vl_tower


def comfy_encoder(path):
    """`module.name` in comfy.text_encoders. Skips the test on a ComfyUI from before it."""
    module, name = path.split(".")
    if importlib.util.find_spec(f"comfy.text_encoders.{module}"):
        found = getattr(importlib.import_module(f"comfy.text_encoders.{module}"), name, None)
        if found is not None:
            return found
    comfyui_lacks(path)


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
            comfyui_lacks(self.detected)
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


CASES = {
    case_id: Case(name, **fields)
    for name, model in MODELS.items()
    for case_id, fields in model.shrunk.items()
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
