"""Block formats and the three backends that run them: torch, native CPU code and Triton."""
