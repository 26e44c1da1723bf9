"""`rescue` and `apply`: the search for the smallest repair, and its plan."""
