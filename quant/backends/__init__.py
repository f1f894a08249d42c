"""The implementations of the block formats. `selection` ranks them and checks them."""
