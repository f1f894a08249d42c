"""The ids and titles of the nodes that messages and reports send a user to."""

UNET_LOADER = "UnetLoaderGGUF"
CLIP_LOADER, DUAL_CLIP_LOADER = "CLIPLoaderGGUF", "DualCLIPLoaderGGUF"
TRIPLE_CLIP_LOADER, QUADRUPLE_CLIP_LOADER = "TripleCLIPLoaderGGUF", "QuadrupleCLIPLoaderGGUF"
VAE_LOADER, CONTROLNET_LOADER, LORA_LOADER = "LoadVAEGGUF", "LoadControlNetGGUF", "LoadLoraGGUF"
SAVE_NODE, CALIBRATE_NODE, SAVE_IMATRIX_NODE = "SaveAsGGUF", "CalibrateModelGGUF", "SaveImatrixGGUF"
# What the editor calls each of those node ids. Messages use these.
TITLES = {
    UNET_LOADER: "Unet Loader (GGUF)",
    CLIP_LOADER: "CLIPLoader (GGUF)",
    DUAL_CLIP_LOADER: "DualCLIPLoader (GGUF)",
    TRIPLE_CLIP_LOADER: "TripleCLIPLoader (GGUF)",
    QUADRUPLE_CLIP_LOADER: "QuadrupleCLIPLoader (GGUF)",
    VAE_LOADER: "Load VAE (GGUF)",
    CONTROLNET_LOADER: "Load ControlNet (GGUF)",
    LORA_LOADER: "Load LoRA (GGUF)",
    SAVE_NODE: "Save as GGUF",
    CALIBRATE_NODE: "Calibrate Model (GGUF)",
    SAVE_IMATRIX_NODE: "Save Imatrix (GGUF)",
}
