"""All that lazygguf relies on in ComfyUI, by feature, and each branch for an older release.

A feature is checked at its first use. If it fails, the code takes the plain path after one warning
(`works`, `attempt`), or refuses where there is none (`require`). So a feature without a plain path
lists only what it cannot do without. Each method that we override is listed, because ComfyUI
would pass over an override of one that it has renamed.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from ..quant.matmuls import EXACT
from .feature import OLDEST, RUNNING, Feature, Names, Release, Words

FEATURES: list[Feature] = []


def _feature(
    title: str, *needs: Names | Words, without: str | None = None, since: Release = OLDEST
) -> Feature:
    FEATURES.append(Feature(title, needs, without, since))
    return FEATURES[-1]


def _has(module: str, *names: str, since: Release = OLDEST) -> Names:
    return Names(module, names, since)


def _mentions(module: str, *words: str, since: Release = OLDEST) -> Words:
    return Words(module, words, since)


_OPS, _PATCHER, _MANAGEMENT = "comfy.ops", "comfy.model_patcher", "comfy.model_management"


def _patcher_has(*methods: str, since: Release = OLDEST) -> Names:
    return _has(_PATCHER, *(f"ModelPatcher.{method}" for method in methods), since=since)


# Loading.

NODES = _feature(
    "the nodes",
    _has(_OPS, "manual_cast.Linear", "manual_cast.Embedding", "CastWeightBiasOp"),
    _has(_PATCHER, "ModelPatcher"),
    _has("comfy.sd", "CLIP"),
    _has("comfy.sd1_clip", "SDClipModel"),
    _has("folder_paths", "folder_names_and_paths", "get_folder_paths", "get_filename_list"),
    _has("folder_paths", "get_full_path", "get_output_directory"),
)
PACKED_LAYERS = _feature(
    "packed weights",
    _has(_OPS, "cast_bias_weight(dtype, device, bias_dtype, offloadable)", "uncast_bias_weight"),
    _has(_OPS, "QuantizedTensor", "run_every_op"),
    _has(_OPS, "CastWeightBiasOp.weight_function", "CastWeightBiasOp.bias_function"),
    _has(_OPS, "manual_cast.Linear.forward_comfy_cast_weights"),
    _has(_OPS, "manual_cast.Embedding.forward_comfy_cast_weights"),
    _has(_MANAGEMENT, "InterruptProcessingException", "throw_exception_if_processing_interrupted"),
    _has("comfy.patcher_extension", "CallbacksMP.ON_LOAD", "CallbacksMP.ON_CLONE"),
    _has("comfy.utils", "get_attr"),
    _patcher_has("clone", "get_callbacks", "add_callback_with_key"),
    _patcher_has("is_dynamic", since=(0, 12)),
)
TEXT_ENCODERS = _feature(
    "loading a text encoder",
    _has("comfy.sd", "load_text_encoder_state_dicts(state_dicts, clip_type, model_options)"),
    _has("comfy.sd", "detect_te_model", "TEModel", "CLIPType.STABLE_DIFFUSION"),
    _has("comfy.sd", "CLIP.clone", "CLIP.encode_from_tokens"),
    _has("comfy.sd1_clip", "SDClipModel.process_tokens"),
    _has(_MANAGEMENT, "text_encoder_offload_device", "text_encoder_dtype", "should_use_bf16"),
)
SAFETENSORS = _feature(
    "loading a safetensors file",
    _has("comfy.utils", "load_torch_file(safe_load, return_metadata)"),
    _has("comfy.utils", "convert_old_quants(model_prefix, metadata)"),
)
DIFFUSION_MODELS = _feature(
    "loading a diffusion model",
    _has("comfy.sd", "load_diffusion_model_state_dict(model_options, metadata)"),
    _has("comfy.model_detection", "unet_prefix_from_state_dict", "detect_unet_config"),
)
VAES = _feature(
    "loading a VAE",
    _has("comfy.sd", "VAE(sd, metadata)", "VAE.model_size"),
    _mentions("comfy.sd", "first_stage_model", "vae_dtype"),
)
CONTROLNETS = _feature(
    "loading a ControlNet",
    _has("comfy.controlnet", "load_controlnet_state_dict(model_options)", "ControlNet"),
    _has("comfy.controlnet", "ControlBase", "ControlLora", "ControlNetSD35", "T2IAdapter"),
    _mentions("comfy.controlnet", "control_model_wrapped", "t2i_model", "manual_cast_dtype"),
    _mentions("comfy.controlnet", "custom_operations", "global_average_pooling", "double_y_emb"),
    _has(_MANAGEMENT, "unet_dtype"),
)
LORA_FILES = _feature(
    "loading a LoRA",
    _has("comfy.sd", "load_lora_for_models"),
    _has("comfy.lora", "load_lora(log_missing)", "model_lora_keys_unet", "model_lora_keys_clip"),
    _has("comfy.lora_convert", "convert_lora"),
)
DIFFUSERS_NAMES = _feature(
    "loading a model with diffusers' names",
    _has("comfy.model_detection", "convert_diffusers_mmdit"),
)
COMFY_QUANTS = _feature(
    "ComfyUI's own quant formats",
    _has(_OPS, "mixed_precision_ops(full_precision_mm)"),
    _has("comfy.quant_ops", "QUANT_ALGOS"),
)
# Without this, ComfyUI would pass over a weight's rotation in silence.
ROTATED_QUANTS = _feature("rotated int8 weights", _mentions(_OPS, "convrot"), since=(0, 27))
Z_IMAGE_TOWER = _feature(
    "Qwen3-VL's projector beside Z-Image",
    _has("comfy.sd", "TEModel.QWEN3VL_4B"),
    _has("comfy.text_encoders.qwen3vl", "Qwen3VLClipModel(layer_idx, model_type)", "tokenizer"),
    _has("comfy.text_encoders.llama", "Qwen3_4BConfig"),
    _mentions("comfy.sd1_clip", "_class"),
    since=(0, 26),
)

# Patches. `patching/self_check.py` also runs these against ComfyUI's own patcher.

PATCHES = _feature(
    "LoRAs and other patches",
    _patcher_has("load", "partially_unload", "unpatch_model", "patch_weight_to_device"),
    _has(_PATCHER, "LowVramPatch"),
    _has("comfy.lora", "calculate_weight(intermediate_dtype)"),
    _has("comfy.lora", "calculate_shape", since=(0, 14)),
    _has("comfy.float", "stochastic_rounding(seed)"),
    _has("comfy.weight_adapter", "WeightAdapterBase"),
    _has("comfy.utils", "set_attr", "set_attr_param"),
    _has(_MANAGEMENT, "cast_to(stream)", "sync_stream", "current_stream"),
    _has(_MANAGEMENT, "device_supports_non_blocking"),
)
HOOKS = _feature(
    "hook LoRAs",
    _patcher_has("patch_hooks", "unpatch_hooks", "patch_hook_weight_to_device"),
    _patcher_has("get_combined_hook_patches"),
)
LOW_RANK = _feature(
    "LoRAs without merging",
    _has("comfy.weight_adapter", "LoRAAdapter"),
    _has("comfy.lora", "load_lora"),
    without="each LoRA is merged whenever its layer runs, which is slower",
)

# Memory.

MEMORY_ACCOUNTING = _feature(
    "counting LoRAs in a model's size",
    _patcher_has("model_size", "loaded_size", "_load_list", "partially_load"),
    without="a LoRA's memory is not counted, and a change of LoRAs reloads the model",
)
PINNING = _feature(
    "pinning offloaded weights",
    _patcher_has("pin_weight_to_device"),
    _has(_MANAGEMENT, "pin_memory", "unpin_memory"),
    _has(_MANAGEMENT, "PINNED_MEMORY", "TOTAL_PINNED_MEMORY", "MAX_PINNED_MEMORY"),
    without="offloaded weights and LoRAs are not pinned, which is slower",
)
PACKED_CASTS = _feature(
    "packed weights through ComfyUI's cast",
    without="a weight with patches is sent a second time, which is slower",
)
LEGACY_PATCHER = _feature(
    "loading without dynamic VRAM",
    _has("comfy.sd", "load_diffusion_model_state_dict(disable_dynamic)"),
    _has("comfy.sd", "load_text_encoder_state_dicts(disable_dynamic)"),
    _patcher_has("clone(disable_dynamic, model_override)", "get_clone_model_override"),
    since=(0, 16),
)
DYNAMIC_VRAM = _feature(
    "dynamic VRAM",
    _has("comfy.memory_management", "aimdo_enabled"),
    _mentions(_PATCHER, "_v", "_lowvram_function", "_comfy_model_dtype", "cached_patcher_init"),
    _mentions(_OPS, "_v", "_v_signature", "_lowvram_function"),
    without="GGUF models load without dynamic VRAM",
    since=(0, 16),
)
KEPT_SIGNATURES = _feature(
    "keeping weights resident as LoRAs change",
    _mentions(_OPS, "_v_weight", "_v_signature"),
    _mentions(_PATCHER, "_v_signature"),
    without="a change of LoRAs sends the weights to the GPU again",
    since=(0, 16),
)
FILE_READS = _feature(
    "dynamic VRAM's reads from the file",
    _has("comfy.memory_management", "TensorFileSlice(file_ref, lock, offset, size)"),
    _has("comfy_aimdo.model_mmap", "ModelMMAP.get_file_handle"),
    _mentions("comfy.memory_management", "_comfy_tensor_file_slice"),
    without="dynamic VRAM copies weights out of the file's map, which takes more RAM",
    since=(0, 23),
)
ALLOCATION_GRAPH = _feature(
    "allocating outside the allocation graph",
    _has("comfy.model_prefetch", "pause_malloc_graph"),
    without="LoRAs may take more VRAM",
    since=(0, 42),
)
FAST_PATH_HINTS = _feature(
    "hints to ComfyUI's fast paths",
    _has(_OPS, "manual_cast.Embedding.host_rows"),
    _mentions(_OPS, "comfy_force_forward"),
    _mentions("comfy.storage", "_comfy_source_path"),
    without="ComfyUI may dequantize whole weights or hold more in RAM",
    since=(0, 42),
)

# Running an encoder.

# `text_encoders/skipping/proof.py` also compares each kind of skipping with the whole encode.
SKIPPING = _feature(
    "skipping padding and unread layers",
    _has("comfy.sd1_clip", "SDClipModel.forward"),
    _mentions("comfy.sd1_clip", "layer_idx", "layer_norm_hidden_state", "zero_out_masked"),
    _mentions("comfy.sd1_clip", "execution_device"),
    _has("comfy.text_encoders.t5", "T5Stack"),
    _has("comfy.text_encoders.llama", "Llama2_"),
    _has("comfy.sd", "CLIP.load_model"),
    _has(_MANAGEMENT, "loaded_models"),
    _has("folder_paths", "get_system_user_directory"),
    without="encoders compute their padding and all their layers, which is slower",
)
INT8 = _feature(
    "matmul in int8",
    _has(_MANAGEMENT, "in_training", since=(0, 14)),
    without="matmul is exact and not int8",
)
GENERATION = _feature(
    "generating text",
    _has("comfy.sd", "CLIP.generate"),
    _has("comfy.text_encoders.llama", "BaseGenerate.generate", "BaseGenerate.logits"),
    _mentions("comfy.text_encoders.llama", "lm_head"),
    since=(0, 15),
)
CAPTIONING = _feature(
    "generating text with Qwen2.5-VL",
    _has("comfy.text_encoders.qwen_vl", "qwen2vl_mrope_position_ids"),
    _has("comfy.text_encoders.llama", "BaseGenerate.generate(position_ids)"),
    _has("comfy.sd1_clip", "SDClipModel.generate"),
    _mentions("comfy_extras.nodes_textgen", "image", "skip_template"),
    since=(0, 26),
)
DISK_CACHE = _feature(
    "the disk cache",
    _has("comfy.sd", "CLIP.encode_from_tokens_scheduled(add_dict, show_pbar)"),
    _has("comfy.sd", "CLIP.load_sd", "CLIP.add_hooks_to_dict"),
    _mentions("comfy.sd", "use_clip_schedule", "tokenizer_options"),
    _mentions(_PATCHER, "forced_hooks", "injections", "weight_wrapper_patches", "object_patches"),
    _has("comfy.weight_adapter", "WeightAdapterBase"),
    _has(_MANAGEMENT, "intermediate_device"),
    _has("folder_paths", "get_system_user_directory"),
    without="nothing is cached",
)
LITERAL_PROMPTS = _feature(
    "reading captions without prompt syntax",
    _has("comfy.sd1_clip", "escape_important", "token_weights", "SDTokenizer"),
    _mentions("comfy.sd1_clip", "embedding_identifier"),
)

# Saving.

SAVING = _feature(
    "Save as GGUF",
    _has(_PATCHER, "get_key_weight", "ModelPatcher.use_ejected"),
    _patcher_has("get_attachment"),
    _mentions(_PATCHER, "hook_backup", "injections", "weight_wrapper_patches", "object_patches"),
    _mentions(_PATCHER, "cached_patcher_init", since=(0, 16)),
    _has("comfy.lora", "calculate_weight"),
    _has("comfy.utils", "set_attr"),
    _has("comfy.model_base", "BaseModel", "SDXL", "ModelType"),
    _has(_MANAGEMENT, "get_torch_device", "free_memory"),
    _has("folder_paths", "get_save_image_path"),
)
CALIBRATING = _feature(
    "calibrating a diffusion model",
    _has("comfy.patcher_extension", "WrappersMP.APPLY_MODEL"),
    _mentions("comfy.patcher_extension", "class_obj"),
    _mentions("comfy.model_base", "APPLY_MODEL"),
    _patcher_has("add_wrapper_with_key", "remove_wrappers_with_key", "set_attachments"),
)
DETECTION = _feature(
    "asking whether a diffusion model would be detected",
    _has("comfy.model_detection", "model_config_from_unet(metadata)"),
)
BYPASS_LORAS = _feature(
    "saving bypass LoRAs",
    _has("comfy.weight_adapter.bypass", "BypassInjectionManager"),
    without="a model with a bypass LoRA cannot be saved",
    since=(0, 11),
)

# What is only shown. No loader fails for one of these.

TYPE_MENUS = _feature(
    "ComfyUI's lists of CLIP types",
    _has("nodes", "NODE_CLASS_MAPPINGS"),
    without="the loaders list every type that ComfyUI knows",
)
MISPLACED_FILES = _feature(
    "listing files in wrong folders",
    _has("folder_paths", "recursive_search(excluded_dir_names)"),
    without="Inspect GGUF lists no files in wrong folders",
)
REMOVED_FOLDERS = _feature(
    "listing files after a folder was removed",
    _has("folder_paths", "filename_list_cache"),
    without="the menus need a restart after a folder of models was removed",
)
NODE_WARNINGS = _feature(
    "warnings on their nodes",
    _has("comfy_execution.utils", "get_executing_context"),
    _has("comfy_execution.progress", "get_progress_state", "ProgressRegistry.register_handler"),
    _has("comfy_execution.progress", "ProgressHandler.start_handler"),
    _has("comfy_execution.progress", "ProgressHandler.finish_handler"),
    _has("comfy_execution.graph", "DynamicPrompt.get_original_prompt"),
    _has("comfy_execution.graph", "DynamicPrompt.get_display_node_id"),
    _mentions("server", "prompt_queue", "get_history"),
    without="warnings reach only the log",
)
SHOWN_TEXT = _feature(
    "text in the V3 form",
    _has("comfy_api.latest", "io.NodeOutput(ui)"),
    without="the nodes that show text return it in the V1 form",
)
PROGRESS_BARS = _feature(
    "progress bars",
    _has("comfy.utils", "ProgressBar.update_absolute"),
    without="the nodes show no progress",
)
WRONG_ENCODER_ADVICE = _feature(
    "explaining a wrong text encoder",
    _has("comfy.patcher_extension", "WrappersMP.OUTER_SAMPLE"),
    _patcher_has("add_wrapper_with_key"),
    without="a wrong text encoder gives ComfyUI's own error",
)
DENSE_SAVE_WARNING = _feature(
    "warning of dense weights in the stock save nodes",
    _patcher_has("model_state_dict_for_saving"),
    without="the stock save nodes write dense weights without a warning",
    since=(0, 22),
)
REPORTS = _feature(
    "details in reports and the log",
    _has(_MANAGEMENT, "minimum_inference_memory"),
    _has("comfy.sd1_clip", "SDTokenizer"),
    without="Inspect GGUF, Tokenize (GGUF) and the log say less",
)
OTHER_PACKS = _feature(
    "noticing other packs",
    _has("nodes", "NODE_CLASS_MAPPINGS"),
    without="packs that look for ComfyUI-GGUF may not find lazygguf",
)


def require_loader(loader: Feature) -> None:
    """Refuse a load that cannot work, and warn of the features that have no first use of ours."""
    PACKED_LAYERS.require()
    loader.require()
    FAST_PATH_HINTS.works()
    DENSE_SAVE_WARNING.works()


# The branches for older releases.

HAS_CALCULATE_SHAPE = RUNNING >= (0, 14)
HAS_GEMMA4_K_EQ_V = RUNNING >= (0, 29)
QWEN3_READS_ITS_HEAD = RUNNING >= (0, 19)
_HAS_DYNAMIC_PATCHER = RUNNING >= (0, 12)
_HAS_TRAINING_FLAG = RUNNING >= (0, 14)
_HAS_PATCHER_INIT = RUNNING >= (0, 16)


def is_dynamic(patcher: Any) -> bool:
    return _HAS_DYNAMIC_PATCHER and patcher.is_dynamic()


def uses_dynamic_vram() -> bool:
    """Say whether dynamic VRAM is on, and a model of ours may use it."""
    return DYNAMIC_VRAM.works() and sys.modules["comfy.memory_management"].aimdo_enabled


def usable_matmul(matmul: str) -> str:
    return matmul if matmul == EXACT or INT8.works() else EXACT


def is_training() -> bool:
    """Say whether ComfyUI is training, which runs some of its passes without gradients.

    If the flag is gone, `usable_matmul` has made every layer exact, and the answer is of no use.
    """
    return _HAS_TRAINING_FLAG and vars(sys.modules[_MANAGEMENT]).get("in_training", True)


def patcher_init_of(patcher: Any) -> tuple[Any, ...] | None:
    """Return the function and the arguments by which ComfyUI can load a model again."""
    return (
        patcher.cached_patcher_init
        if _HAS_PATCHER_INIT
        else vars(patcher).get("cached_patcher_init")
    )


def outside_allocation_graph() -> contextlib.AbstractContextManager[object]:
    """Return a context whose allocations ComfyUI does not take for a part of the forward."""
    if not ALLOCATION_GRAPH.works():
        return contextlib.nullcontext()
    return sys.modules["comfy.model_prefetch"].pause_malloc_graph()
