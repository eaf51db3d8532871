"""Records a pure call as one operation: traced once, then looked up by all that it can reach."""
