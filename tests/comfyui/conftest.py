from support.browser import page, renderer  # noqa: F401
from support.comfyui_fixtures import (  # noqa: F401
    as_in_a_workflow,
    controlnets,
    encoders,
    flux,
    loras,
    subject,
    unets,
    vaes,
)
