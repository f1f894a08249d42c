from support.comfyui_fixtures import as_in_a_workflow, encoders, unets  # noqa: F401
