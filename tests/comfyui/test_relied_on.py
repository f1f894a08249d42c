"""An alarm for a new ComfyUI release: the private names in it that lazygguf relies on."""

import functools
import importlib
import inspect

import pytest

from support.versions import COMFYUI_VERSION, TESTED

# Each name, and the words that its source must still have.
RELIED_ON = {
    "comfy.ops:cast_bias_weight": [
        "offloadable",
        "bias_dtype",
        "weight_function",
        "weight.dtype != dtype",
    ],
    "comfy.ops:uncast_bias_weight": ["os, weight_a, bias_a = offload_stream"],
    "comfy.ops:run_every_op": [],
    "comfy.ops:QuantizedTensor": [
        "_qdata",
        "_layout_cls",
        "_params",
        "_copy_with",
        "non_tensor_fields",
    ],
    "comfy.ops:CastWeightBiasOp": ["weight_function", "bias_function", "comfy_cast_weights"],
    "comfy.ops:disable_weight_init.Linear.forward": ["forward_comfy_cast_weights"],
    "comfy.ops:disable_weight_init.Embedding.forward": ["forward_comfy_cast_weights"],
    "comfy.ops:mixed_precision_ops": ["full_precision_mm"],
    "comfy.quant_ops:QUANT_ALGOS": [],
    "comfy.float:stochastic_rounding": ["seed"],
    "comfy.lora:calculate_weight": [
        "intermediate_dtype",
        "strength_model = p[2]",
        "offset = p[3]",
        "function = p[4]",
    ],
    "comfy.weight_adapter:LoRAAdapter.load": [
        "(lora[A_name], lora[B_name], alpha, mid, dora_scale, reshape)"
    ],
    "comfy.model_patcher:LowVramPatch": [],
    "comfy.model_patcher:get_key_weight": ['"set_{}"', '"convert_{}"'],
    "comfy.model_patcher:ModelPatcher.load": ["CallbacksMP.ON_LOAD"],
    "comfy.model_patcher:ModelPatcher._load_list": ["module_mem, n, m, params"],
    "comfy.model_patcher:ModelPatcher.clone": ["self.__class__", "CallbacksMP.ON_CLONE"],
    "comfy.model_patcher:ModelPatcher.partially_load": [
        "current_weight_patches_uuid",
        "model_loaded_weight_memory",
        "model_lowvram",
    ],
    "comfy.model_patcher:ModelPatcher.patch_hooks": [
        "get_combined_hook_patches",
        "patch_hook_weight_to_device",
        "unpatch_hooks",
    ],
    "comfy.model_patcher:ModelPatcher.add_hook_patches": ["self.hook_patches[hook.hook_ref]"],
    "comfy.model_patcher:ModelPatcher.model_size": ["self.size"],
    "comfy.model_patcher:ModelPatcher.unpatch_model": [
        "self.backup",
        "bk.weight",
        "bk.inplace_update",
    ],
    "comfy.model_patcher:ModelPatcher.pin_weight_to_device": ["self.pinned.add(key)"],
    "comfy.model_management:pin_memory": ["TOTAL_PINNED_MEMORY", "MAX_PINNED_MEMORY"],
    "comfy.model_management:unpin_memory": ["data_ptr()", "nbytes"],
    "comfy.model_management:cast_to": ["stream"],
    "comfy.model_management:sync_stream": ["wait_stream"],
    "comfy.model_management:module_size": ["nbytes"],
    "comfy.model_detection:convert_diffusers_mmdit": [],
    "comfy.model_detection:unet_prefix_from_state_dict": [],
    "comfy.model_detection:detect_unet_config": ["metadata"],
    "comfy.sd:detect_te_model": ["TEModel"],
    "comfy.sd:CLIP.__init__": ['"initial_device"', '"load_device"', '"offload_device"', '"dtype"'],
    "comfy.sd:CLIP.encode_from_tokens": [
        "self.load_model(",
        "self.layer_idx",
        "self.add_hooks_to_dict(out)",
    ],
    "comfy.sd:CLIP.encode_from_tokens_scheduled": [
        "self.encode_from_tokens(tokens, return_pooled=return_pooled, return_dict=True)",
        "all_hooks is None or not self.use_clip_schedule",
        'add_dict["start_percent"]',
        'add_dict["end_percent"]',
    ],
    "comfy.sd:CLIP.clone": ["n.patcher", "n.cond_stage_model"],
    "comfy.sd1_clip:SDClipModel.process_tokens": ["preprocess_embed"],
    "comfy.sd1_clip:SDClipModel.forward": [
        "self.layer_idx",
        "isinstance(self.layer, list)",
        "self.layer_norm_hidden_state",
        "z = outputs[1].float()",
        "z *= attention_mask.unsqueeze(-1).float()",
    ],
    "comfy.model_management:loaded_models": ["m.model"],
    "comfy.text_encoders.t5:T5Stack.forward": ["enumerate(self.block)", "i == intermediate_output"],
    "comfy.text_encoders.llama:Llama2_.forward": [
        "enumerate(self.layers)",
        "i == intermediate_output",
        "(i + 1) in only_layers",
        "if self.norm is not None",
        "position_ids",
    ],
    "comfy.text_encoders.lt:LTXAVTEModel.encode_token_weights": [],
    "comfy.text_encoders.hunyuan_video:LLAMAModel": ['"vocab_size"'],
    "comfy.utils:convert_old_quants": ["comfy_quant"],
    "comfy.samplers:CFGGuider.sample": ["WrappersMP.OUTER_SAMPLE", "self.conds"],
    "comfy.sd1_clip:SDTokenizer": ["inv_vocab", "pad_token", "end_token", "embedding_size"],
    "comfy.sd1_clip:SDTokenizer.tokenize_with_weights": [
        "escape_important(text)",
        "token_weights(text",
        "self.embedding_identifier",
    ],
    "comfy.sd1_clip:SD1ClipModel.__init__": ['"{}_class"'],
    "comfy.model_patcher:ModelPatcher.patch_model": ["self.object_patches_backup[k] = old"],
    "comfy_api.latest._io:NodeOutput": ["self.args", "self.ui"],
    "comfy_execution.utils:get_executing_context": [],
    "comfy_execution.progress:ProgressRegistry": ["self.dynprompt"],
    "comfy_execution.graph:DynamicPrompt": ["has_node", "get_display_node_id"],
    "comfy_kitchen.tensor.base:BaseLayoutParams": ["_tensor_fields"],
}
SINCE_DYNAMIC_VRAM = {
    "comfy.weight_adapter.bypass:BypassInjectionManager.create_injections": [
        "for hook in self.hooks",
        "inject=inject_all",
    ],
    "comfy.model_patcher:ModelPatcherDynamic.load": [
        "_lowvram_function",
        "ON_LOAD",
        "restore_loaded_backups",
        "_v_signature",
        '"_v"',
        "force_cast=True",
    ],
    "comfy.model_patcher:ModelPatcher.clone": [
        "self.__class__",
        "CallbacksMP.ON_CLONE",
        "cached_patcher_init",
        "disable_dynamic",
        "get_clone_model_override",
    ],
    "comfy.ops:cast_modules_with_vbar": ["_v_signature"],
    "comfy.ops:resolve_cast_module_with_vbar": ["_v_weight"],
    "comfy.utils:load_torch_file": ["aimdo_enabled"],
    "comfy.memory_management:read_tensor_file_slice_into": ["_comfy_tensor_file_slice"],
    "comfy.memory_management:TensorFileSlice": ["file_ref", "offset", "size"],
    "comfy.model_management:archive_model_dtypes": ["_comfy_model_dtype"],
    "comfy.text_encoders.llama:BaseGenerate": ['"lm_head"', "should_use_bf16"],
}
FOR_CAPTIONING = {
    "comfy.text_encoders.qwen_vl:qwen2vl_mrope_position_ids": [],
    "comfy.text_encoders.llama:BaseGenerate.generate": ["position_ids", "config.stop_tokens"],
    "comfy.sd1_clip:SDClipModel.generate": ["process_tokens", "execution_device"],
    "comfy_extras.nodes_textgen:TextGenerate.execute": ["image=image", "skip_template="],
}
FOR_FAST_PATHS = {
    "comfy.ops:linear_input_act": ["comfy_force_forward"],
    "comfy.storage:state_dict_fast_disk": ["_comfy_source_path"],
}
# By the version, and not by what is there: a rename must fail here, not remove its own entry.
if COMFYUI_VERSION >= TESTED:
    RELIED_ON |= SINCE_DYNAMIC_VRAM | FOR_CAPTIONING
if COMFYUI_VERSION >= (0, 42):
    RELIED_ON |= FOR_FAST_PATHS


@pytest.mark.parametrize("name", RELIED_ON)
def test_comfyui_still_has(name):
    module, path = name.split(":")
    found = functools.reduce(
        lambda owner, part: getattr(owner, part, None),
        path.split("."),
        importlib.import_module(module),
    )
    assert found is not None, f"ComfyUI no longer has {name}"
    gone = [words for words in RELIED_ON[name] if words not in inspect.getsource(found)]
    assert not gone, f"ComfyUI's {name} no longer mentions {gone}, which lazygguf relies on"
