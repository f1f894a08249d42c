"""The nodes. The Unet and CLIP loaders keep ComfyUI-GGUF's ids, inputs and methods."""

from __future__ import annotations

import functools
import os
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.sd import CLIP, VAE

from .comfyui import caching, calibration
from .comfyui.compat.as_comfyui_gguf import GGUFModelPatcher, gguf_clip_loader, gguf_sd_loader
from .comfyui.compat.other_packs import TwoStepLoading
from .comfyui.diffusion import controlnet_loader, unet_loader, vae_loader
from .comfyui.layers import GGMLOps
from .comfyui.patching import lora_loader
from .comfyui.saving import output_paths, save_files
from .comfyui.text_encoders import clip_loader, type_advice
from .comfyui.ui import editor, folders, inspection, is_changed, token_counts
from .families.mmproj import AUTO, NONE
from .families.node_names import TITLES
from .quant.matmuls import EXACT, MATMULS
from .quantize.types.mixes import MIXES
from .storage.cache import DEFAULT_LIMIT

# Other packs take all but the first two from ComfyUI-GGUF's `nodes`.
__all__ = [
    "NODE_CLASS_MAPPINGS",
    "NODE_DISPLAY_NAME_MAPPINGS",
    "GGMLOps",
    "GGUFModelPatcher",
    "gguf_clip_loader",
    "gguf_sd_loader",
]

Inputs = dict[str, dict[str, Any]]

_DTYPES = ["default", "target", "float32", "float16", "bfloat16"]


def _input(kind: Any, tooltip: str, **options: Any) -> tuple[Any, dict[str, Any]]:
    return kind, {"tooltip": tooltip, **options}


_MATMUL = _input(
    list(MATMULS),
    "int8 multiplies in 8 bits: about twice as fast on a CPU, and meant to be faster on a recent "
    "GPU. It changes the result a little. At 4 bits that adds a few percent to the file's "
    "own error, and at Q8_0 it can double it.",
    default=EXACT,
)


class UnetLoaderGGUF:
    TITLE = TITLES["UnetLoaderGGUF"]
    DESCRIPTION = "Loads a diffusion model from a GGUF file and keeps its weights packed."
    SEARCH_ALIASES = ("gguf", "load diffusion model", "quantized unet")
    CATEGORY = "model/loaders"
    FUNCTION = "load_unet"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The diffusion model, for samplers and LoRA loaders.",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {
                "unet_name": _input(
                    folders.gguf_names(folders.UNET), "A GGUF file in models/diffusion_models."
                )
            },
            "optional": {"matmul": _MATMUL},
        }

    @classmethod
    def IS_CHANGED(cls, unet_name: str | None = None, **options: Any) -> str:
        return is_changed.DIFFUSION_MODELS.fingerprint(folders.UNET, unet_name)

    def load_unet(
        self,
        unet_name: str,
        dequant_dtype: str | None = None,
        patch_dtype: str | None = None,
        patch_on_device: bool | None = None,
        matmul: str = EXACT,
    ) -> tuple[ModelPatcher]:
        path = is_changed.DIFFUSION_MODELS.resolve(folders.UNET, unet_name)
        return (unet_loader.load_unet(path, dequant_dtype, patch_dtype, matmul),)


class UnetLoaderGGUFAdvanced(UnetLoaderGGUF):
    TITLE = "Unet Loader (GGUF/Advanced)"
    DESCRIPTION = "Loads a diffusion model from a GGUF file, with options for precision and LoRAs."

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        inputs = super().INPUT_TYPES()
        inputs["required"] |= {
            "dequant_dtype": _input(
                _DTYPES,
                "default, target and float32 dequantize exactly. The other two round weights.",
                default="default",
            ),
            "patch_dtype": _input(
                _DTYPES,
                "What LoRAs are computed in. default and target follow the model.",
                default="default",
            ),
            "patch_on_device": _input(
                "BOOLEAN",
                "Has no effect: LoRAs are in GPU memory whenever their layer is.",
                default=False,
            ),
        }
        return inputs


class _CLIPLoader(TwoStepLoading):
    """What the loaders of one to four text encoder files share."""

    SEARCH_ALIASES = ("gguf", "load text encoder", "quantized clip", "t5", "llm")
    CATEGORY = "model/loaders"
    FUNCTION = "load_clip"
    RETURN_TYPES = ("CLIP",)
    OUTPUT_TOOLTIPS = ("The text encoder, for prompts, LoRA loaders and text generation.",)

    TITLE: str
    FILE_INPUTS: tuple[str, ...]
    # The node id by which `type_advice.offered_types` knows its list of types, if it has one.
    TYPES_FROM: str | None = None

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        file_input = _input(
            folders.encoder_file_names(), "A GGUF or safetensors file in models/text_encoders."
        )
        required = dict.fromkeys(cls.FILE_INPUTS, file_input)
        if cls.TYPES_FROM:
            types = type_advice.offered_types(cls.TYPES_FROM)
            required["type"] = _input(
                types, "The model that the prompt is for. Inspect GGUF says which fit a file."
            )
        optional = {
            "device": _input(
                ["default", "cpu"], "cpu keeps the encoder out of GPU memory.", advanced=True
            ),
            "mmproj": _input(
                [AUTO, NONE, *folders.projector_names()],
                "The vision projector, needed only for images. auto looks beside the encoder.",
                advanced=True,
            ),
            "matmul": _MATMUL,
        }
        return {"required": required, "optional": optional}

    @classmethod
    def IS_CHANGED(cls, mmproj: str | None = AUTO, **inputs: Any) -> str:
        stamp = functools.partial(is_changed.ENCODERS.fingerprint, folders.CLIP)
        encoders = [stamp(inputs.get(name), mmproj == AUTO) for name in cls.FILE_INPUTS]
        projector = "" if mmproj in (AUTO, NONE) else stamp(mmproj)
        return "".join(encoders) + projector

    @classmethod
    def VALIDATE_INPUTS(cls, mmproj: str | None = AUTO) -> bool | str:
        """Accept any file of the folder as `mmproj`, in place of ComfyUI's check against the menu.

        The menu lists only projectors, but a saved workflow may name any file.
        """
        if mmproj is None or mmproj in (AUTO, NONE) or folders.find(folders.CLIP, str(mmproj)):
            return True
        return (
            f"{mmproj} is not in {folders.folder_of(folders.CLIP)}. Put it there, or choose auto."
        )

    def _load(
        self, names: tuple[str, ...], type: str, device: str, mmproj: str, matmul: str
    ) -> tuple[CLIP]:
        paths = [is_changed.ENCODERS.resolve(folders.CLIP, name, mmproj == AUTO) for name in names]
        if mmproj not in (AUTO, NONE):
            mmproj = is_changed.ENCODERS.resolve(folders.CLIP, mmproj)
        return (clip_loader.load_clip(paths, type, device, mmproj, matmul),)


class CLIPLoaderGGUF(_CLIPLoader):
    TITLE = TITLES["CLIPLoaderGGUF"]
    DESCRIPTION = "Loads a text encoder from a llama.cpp GGUF file and keeps its weights packed."
    FILE_INPUTS = ("clip_name",)
    TYPES_FROM = "CLIPLoaderGGUF"

    def load_clip(
        self,
        clip_name: str,
        type: str = "stable_diffusion",
        device: str = "default",
        mmproj: str = AUTO,
        matmul: str = EXACT,
    ) -> tuple[CLIP]:
        return self._load((clip_name,), type, device, mmproj, matmul)


class DualCLIPLoaderGGUF(_CLIPLoader):
    TITLE = TITLES["DualCLIPLoaderGGUF"]
    DESCRIPTION = "Loads two text encoders, each from GGUF or safetensors, as for Flux."
    FILE_INPUTS = ("clip_name1", "clip_name2")
    TYPES_FROM = "DualCLIPLoaderGGUF"

    def load_clip(
        self,
        clip_name1: str,
        clip_name2: str,
        type: str,
        device: str = "default",
        mmproj: str = AUTO,
        matmul: str = EXACT,
    ) -> tuple[CLIP]:
        return self._load((clip_name1, clip_name2), type, device, mmproj, matmul)


class TripleCLIPLoaderGGUF(_CLIPLoader):
    TITLE = TITLES["TripleCLIPLoaderGGUF"]
    DESCRIPTION = "Loads CLIP-L, CLIP-G and T5-XXL for SD3, each from GGUF or safetensors."
    FILE_INPUTS = ("clip_name1", "clip_name2", "clip_name3")

    def load_clip(
        self,
        clip_name1: str,
        clip_name2: str,
        clip_name3: str,
        type: str = "sd3",
        device: str = "default",
        mmproj: str = AUTO,
        matmul: str = EXACT,
    ) -> tuple[CLIP]:
        return self._load((clip_name1, clip_name2, clip_name3), type, device, mmproj, matmul)


class QuadrupleCLIPLoaderGGUF(_CLIPLoader):
    TITLE = TITLES["QuadrupleCLIPLoaderGGUF"]
    DESCRIPTION = (
        "Loads CLIP-L, CLIP-G, T5-XXL and Llama for HiDream, each from GGUF or safetensors."
    )
    FILE_INPUTS = ("clip_name1", "clip_name2", "clip_name3", "clip_name4")

    def load_clip(
        self,
        clip_name1: str,
        clip_name2: str,
        clip_name3: str,
        clip_name4: str,
        type: str = "stable_diffusion",
        device: str = "default",
        mmproj: str = AUTO,
        matmul: str = EXACT,
    ) -> tuple[CLIP]:
        return self._load(
            (clip_name1, clip_name2, clip_name3, clip_name4), type, device, mmproj, matmul
        )


class _FileLoader:
    """What the loaders of a VAE, a ControlNet and a LoRA share: one GGUF file from one folder."""

    TITLE: str
    CATEGORY = "model/loaders"
    FUNCTION = "load"

    FILE_INPUT: str
    FOLDER_KEY: str
    WATCH: is_changed.FileWatch

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        tooltip = f"A GGUF file in {folders.folder_of(cls.FOLDER_KEY)}."
        return {"required": {cls.FILE_INPUT: _input(folders.gguf_names(cls.FOLDER_KEY), tooltip)}}

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> str:
        return cls.WATCH.fingerprint(cls.FOLDER_KEY, inputs.get(cls.FILE_INPUT))

    def _path(self, name: str) -> str:
        return self.WATCH.resolve(self.FOLDER_KEY, name)


class LoadVAEGGUF(_FileLoader):
    TITLE = TITLES["LoadVAEGGUF"]
    DESCRIPTION = "Loads a VAE from a GGUF file, and dequantizes it."
    SEARCH_ALIASES = ("gguf", "vae loader", "quantized vae")
    RETURN_TYPES = ("VAE",)
    OUTPUT_TOOLTIPS = ("The VAE, to encode and decode with.",)
    FILE_INPUT, FOLDER_KEY, WATCH = "vae_name", folders.VAE, is_changed.VAES

    def load(self, vae_name: str) -> tuple[VAE]:
        return (vae_loader.load_vae(self._path(vae_name)),)


class LoadControlNetGGUF(_FileLoader):
    TITLE = TITLES["LoadControlNetGGUF"]
    DESCRIPTION = "Loads a ControlNet from a GGUF file and keeps its weights packed."
    SEARCH_ALIASES = ("gguf", "controlnet loader", "control net", "t2i adapter")
    RETURN_TYPES = ("CONTROL_NET",)
    OUTPUT_TOOLTIPS = ("The ControlNet, for Apply ControlNet.",)
    FILE_INPUT, FOLDER_KEY, WATCH = "control_net_name", folders.CONTROLNET, is_changed.CONTROLNETS

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return super().INPUT_TYPES() | {"optional": {"matmul": _MATMUL}}

    def load(self, control_net_name: str, matmul: str = EXACT) -> tuple[Any]:
        return (controlnet_loader.load_controlnet(self._path(control_net_name), matmul),)


class LoadLoraGGUF(_FileLoader):
    TITLE = TITLES["LoadLoraGGUF"]
    DESCRIPTION = "Applies a LoRA from a GGUF file to a diffusion model, a text encoder or both."
    SEARCH_ALIASES = ("gguf", "lora loader", "apply lora", "adapter")
    RETURN_TYPES = ("MODEL", "CLIP")
    OUTPUT_TOOLTIPS = ("The model with the LoRA.", "The text encoder with the LoRA.")
    FILE_INPUT, FOLDER_KEY, WATCH = "lora_name", folders.LORA, is_changed.LORAS

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        strength = functools.partial(_input, "FLOAT", default=1.0, min=-100, max=100, step=0.01)
        required = super().INPUT_TYPES()["required"] | {
            "strength_model": strength("How strongly it changes the diffusion model."),
            "strength_clip": strength("How strongly it changes the text encoder."),
        }
        optional = {
            "model": _input("MODEL", "The diffusion model, from any loader."),
            "clip": _input("CLIP", "The text encoder. llama.cpp's LoRAs need one from a GGUF."),
        }
        return {"required": required, "optional": optional}

    def load(
        self,
        lora_name: str,
        strength_model: float = 1.0,
        strength_clip: float = 1.0,
        model: ModelPatcher | None = None,
        clip: CLIP | None = None,
    ) -> tuple[ModelPatcher | None, CLIP | None]:
        path = self._path(lora_name)
        return lora_loader.load_lora(path, model, clip, strength_model, strength_clip)


class CLIPCacheGGUF:
    TITLE = "CLIP Disk Cache (GGUF)"
    DESCRIPTION = "Keeps a text encoder's results on disk, so that a prompt is encoded only once."
    SEARCH_ALIASES = ("gguf", "cache conditioning", "cache prompt", "cache text encoder")
    CATEGORY = "model/conditioning"
    FUNCTION = "cache"
    RETURN_TYPES = ("CLIP",)
    OUTPUT_TOOLTIPS = ("The same text encoder. Each text-encode node after it uses the cache.",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        required = {
            "clip": _input("CLIP", "From one of the GGUF loaders, with or without LoRAs."),
            "max_size_gb": _input(
                "FLOAT",
                "Past this size of the folder, the least recently used encodings are removed. "
                "The default keeps a larger size that the folder was given.",
                default=DEFAULT_LIMIT / 10**9,
                min=0.01,
                max=100_000,
                step=0.01,
            ),
        }
        return {"required": required}

    @classmethod
    def IS_CHANGED(cls, max_size_gb: float | None = None, **inputs: Any) -> int:
        return caching.times_outgrown(max_size_gb)

    def cache(self, clip: CLIP, max_size_gb: float = DEFAULT_LIMIT / 10**9) -> tuple[CLIP]:
        return (caching.with_cache(clip, max_size_gb),)


class _ReportNode:
    """A node that reports on one GGUF file, and shows the text itself."""

    TITLE: str
    CATEGORY = "utilities"
    OUTPUT_NODE = True

    @classmethod
    def IS_CHANGED(cls, gguf_name: str | None = None, **inputs: Any) -> str:
        stamps = {
            key: is_changed.HEADERS.fingerprint(key, gguf_name, with_projector=True)
            for key in folders.keys_holding(gguf_name or "")
        }
        return str(stamps)

    def _files(self, gguf_name: str) -> list[tuple[str, list[str]]]:
        """Return each file of this name with the folders that it is in, text encoders first."""
        files: dict[str, tuple[str, list[str]]] = {}
        for key in folders.keys_holding(gguf_name):
            path = is_changed.HEADERS.resolve(key, gguf_name, with_projector=True)
            files.setdefault(os.path.realpath(path), (path, []))[1].append(folders.folder_of(key))
        return list(files.values())


class InspectGGUF(_ReportNode):
    TITLE = "Inspect GGUF"
    DESCRIPTION = "Says what a GGUF file is, whether it loads, and what else it needs."
    SEARCH_ALIASES = ("gguf info", "gguf metadata", "what is this file")
    FUNCTION = "inspect"
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("report",)
    OUTPUT_TOOLTIPS = ("The report that the node shows, as plain text.",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        tooltip = (
            "A GGUF file. Those in a wrong folder, such as models/checkpoints, are listed too."
        )
        return {"required": {"gguf_name": _input(folders.names_anywhere(), tooltip)}}

    def inspect(self, gguf_name: str) -> tuple[str]:
        reports = [inspection.report_on_file(*file) for file in self._files(gguf_name)]
        if len(reports) > 1:
            reports.insert(0, f"{len(reports)} files have this name.")
        return editor.shown(("\n\n".join(reports),))


class TokenizeGGUF(_ReportNode):
    TITLE = "Tokenize (GGUF)"
    DESCRIPTION = "Shows the tokens that a GGUF file's tokenizer makes of a prompt."
    SEARCH_ALIASES = ("gguf", "count tokens", "token ids")
    FUNCTION = "tokenize"
    RETURN_TYPES = ("STRING", "INT")
    RETURN_NAMES = ("tokens", "count")
    OUTPUT_TOOLTIPS = ("The count, then each id and its text.", "The number of tokens.")

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        names = sorted({*folders.gguf_names(folders.CLIP), *folders.gguf_names(folders.UNET)})
        required = {
            "gguf_name": _input(
                [*names, NONE], "The text encoder's GGUF file. With clip, none is needed."
            ),
            "text": _input("STRING", "The prompt.", multiline=True, dynamicPrompts=True),
        }
        optional = {
            "add_special": _input(
                "BOOLEAN", "Add the start and end tokens that the model expects.", default=True
            ),
            "clip": _input(
                "CLIP", "Count what this encoder really gets: its template, and no (word:1.2)."
            ),
        }
        return {"required": required, "optional": optional}

    @classmethod
    def VALIDATE_INPUTS(cls, gguf_name: str | None = None) -> bool:
        """Accept a file that is gone, since `clip` needs none. Without it, the run says so."""
        return True

    def tokenize(
        self, gguf_name: str, text: str, add_special: bool = True, clip: CLIP | None = None
    ) -> tuple[str, int]:
        if clip is not None and (report := token_counts.report_on_encoders(clip, text)):
            return editor.shown(report)
        if gguf_name == NONE:
            raise token_counts.no_tokenizer(self.TITLE, has_clip=clip is not None)
        path, _ = self._files(gguf_name)[0]
        return editor.shown(token_counts.report_on_file(path, text, add_special, clip is not None))


class CalibrateModelGGUF:
    TITLE = TITLES["CalibrateModelGGUF"]
    DESCRIPTION = "Learns which weights matter while you sample, so that a quant loses less."
    SEARCH_ALIASES = ("gguf", "imatrix", "importance matrix", "quantize")
    CATEGORY = "model/merging"
    FUNCTION = "calibrate"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The same model, for the sampler and for Save as GGUF.",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        label = _input(
            "STRING", "Runs add up while this stays. Change it to start again.", default=""
        )
        model = _input("MODEL", "The unquantized model, with the LoRAs that are to be saved.")
        return {"required": {"model": model}, "optional": {"label": label}}

    def calibrate(self, model: ModelPatcher, label: str = "") -> tuple[ModelPatcher]:
        return (calibration.calibrating(model, label),)


class _SaveNode:
    """A node that writes files to the output folder, and shows a line for each."""

    TITLE: str
    CATEGORY = "model/merging"
    FUNCTION = "save"
    OUTPUT_NODE = True
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("files",)
    OUTPUT_TOOLTIPS = ("A line for each file that was written, with its size.",)

    PREFIX = _input(
        "STRING",
        f"The start of each name, in the output folder. The GGUF loaders list {folders.SAVED}/. "
        "It may have a date, as %date:yyyy-MM-dd%.",
        default=f"{folders.SAVED}/ComfyUI",
    )
    AFTER = _input("LATENT", "A sampler's result, to save only once that has run.")

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> str:
        return f"{calibration.Gatherer.all_calls} model calls, {output_paths.losses()} losses"


class SaveImatrixGGUF(_SaveNode):
    TITLE = TITLES["SaveImatrixGGUF"]
    DESCRIPTION = "Saves what Calibrate Model (GGUF) has learnt, for lazygguf quantize --imatrix."
    SEARCH_ALIASES = ("gguf", "imatrix", "importance matrix")

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        model = _input("MODEL", "From Calibrate Model (GGUF).")
        required = {"model": model, "filename_prefix": cls.PREFIX}
        return {"required": required, "optional": {"after": cls.AFTER}}

    def save(self, model: ModelPatcher, filename_prefix: str, after: object = None) -> tuple[str]:
        return editor.shown((save_files.save_imatrix(model, filename_prefix),))


class SaveAsGGUF(_SaveNode):
    TITLE = TITLES["SaveAsGGUF"]
    DESCRIPTION = "Quantizes a model or a text encoder to GGUF, with its LoRAs and merges baked in."
    SEARCH_ALIASES = ("gguf", "quantize", "save model", "save clip", "convert to gguf")

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        required = {
            "type": _input(list(MIXES), "The quant, from largest to smallest.", default="Q4_K_M"),
            "filename_prefix": cls.PREFIX,
        }
        optional = {
            "model": _input("MODEL", "A diffusion model to save, calibrated or not."),
            "clip": _input("CLIP", "Text encoders to save, each as a file of its own."),
            "calibrate": _input(
                "BOOLEAN", "Slower, but a text encoder loses much less.", default=False
            ),
            "prompts": _input(
                "STRING", "To calibrate with, one on each line. Empty: built-in.", multiline=True
            ),
            "after": cls.AFTER,
        }
        return {"required": required, "optional": optional}

    def save(
        self,
        type: str,
        filename_prefix: str,
        model: ModelPatcher | None = None,
        clip: CLIP | None = None,
        calibrate: bool = False,
        prompts: str = "",
        after: object = None,
    ) -> tuple[str]:
        text = save_files.save(model, clip, type, filename_prefix, calibrate, prompts)
        return editor.shown((text,))


_Loader = UnetLoaderGGUF | _CLIPLoader | _FileLoader
_Node = _Loader | _ReportNode | _SaveNode | CLIPCacheGGUF | CalibrateModelGGUF
_NODES: tuple[type[_Node], ...] = (
    UnetLoaderGGUF,
    UnetLoaderGGUFAdvanced,
    CLIPLoaderGGUF,
    DualCLIPLoaderGGUF,
    TripleCLIPLoaderGGUF,
    QuadrupleCLIPLoaderGGUF,
    InspectGGUF,
    TokenizeGGUF,
    SaveAsGGUF,
    CLIPCacheGGUF,
    CalibrateModelGGUF,
    SaveImatrixGGUF,
    LoadVAEGGUF,
    LoadControlNetGGUF,
    LoadLoraGGUF,
)
NODE_CLASS_MAPPINGS = {node.__name__: node for node in _NODES}
NODE_DISPLAY_NAME_MAPPINGS = {node.__name__: node.TITLE for node in _NODES}
