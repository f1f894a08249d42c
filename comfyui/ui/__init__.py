"""What the nodes list in their menus and show in the editor."""
