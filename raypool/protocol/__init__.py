"""The records that cross process boundaries. None of them holds a torch object."""
