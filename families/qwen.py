"""The two families that `comfyui/text_encoders/model_fixes.py` imports from this path."""

from .encoders.qwen import QWEN3, QWEN3_VL

__all__ = ["QWEN3", "QWEN3_VL"]
