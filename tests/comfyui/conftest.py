from support.browser import page  # noqa: F401
from support.comfyui_fixtures import as_in_a_workflow, encoders, flux, subject, unets  # noqa: F401
