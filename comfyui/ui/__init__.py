"""What the nodes list in their menus and show in the editor.

`folders.py` has the menus, and `is_changed.py` notices a replaced file. `inspection.py` and
`token_counts.py` make the reports of two nodes, and `editor.py` sends text and warnings.
"""
