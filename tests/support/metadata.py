"""Metadata as save nodes and trainers write it."""

PRIVATE = {
    "prompt": '{"6": {"text": "PRIVATE"}}',
    "workflow": '{"PRIVATE": 1}',
    "ss_dataset_dirs": "D:/PRIVATE/photos",
    "ss_tag_frequency": '{"PRIVATE": 3}',
    "modelspec.thumbnail": "data:image/png;PRIVATE",
    "modelspec.merged_from": "PRIVATE.safetensors",
    "general.dataset.0.name": "D:/PRIVATE",
    "quantize.imatrix.file": "/home/PRIVATE/imatrix.dat",
    "a key of tomorrow's trainer": "PRIVATE",
}
OWN = {"general.name": "a-name", "general.license": "mit", "modelspec.license": "a-licence"}
CONFIG = {"config": '{"transformer":{"eps":1e-05}}'}
