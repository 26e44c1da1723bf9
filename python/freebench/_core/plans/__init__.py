"""Plans, and how a model is made to follow one."""
