"""The families' records. Every `Family` in a module of this folder is found without a list."""
