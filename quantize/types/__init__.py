"""Gives each tensor its type.

`mixes.py` has the values of `--type`. `rules.py` applies one, by what `llama_cpp_names.py` or
`original_names.py` knows of a tensor's role. `allotment.py` shares out the bytes of `--size`, by
what `sensitivity.py` measures.
"""
