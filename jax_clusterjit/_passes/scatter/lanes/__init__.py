"""A loop under ``vmap`` runs a block of lanes at a time, with the lanes innermost.

``vmap`` puts the lanes outermost. Each trip then touches a cache line for every lane, and XLA vectorises
along the short axis within one. A block stays in the cache for all the trips, and each operation on it is a
whole vector of lanes.
"""
