from support.host_fixtures import as_in_a_workflow, encoders, unets  # noqa: F401
